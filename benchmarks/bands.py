"""Recorded bands: families made by GNU Radio, bursts, hoppers, sites, and speed beside GNU Radio.

Usage: python benchmarks/bands.py [families] [torchsig] [bursts] [sites] [speed] [--trials N]
GNU Radio runs under $GNURADIO_PYTHON, by default /usr/bin/python3. What needs it is skipped without it,
and so is `torchsig` without that package.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import types
from pathlib import Path

import numpy as np

import cfamc
from cfamc.analysis.findings import Finding, Segment
from cfamc.dsp.phasors import phasor
from cfamc.formats import write_recording
from cfamc.signals.channels import white_noise
from cfamc.signals.constellations import CONSTELLATIONS, draw_symbols, unit_power
from cfamc.signals.waveforms import shape_pulses

LINEAR = ["BPSK", "QPSK", "8PSK", "16PSK", "16QAM", "64QAM", "pi/2-BPSK", "pi/4-QPSK", "4PAM"]
OTHERS = ["OOK", "OQPSK", "2FSK", "4FSK", "MSK", "AM", "FM", "chirp", "tone", "OFDM"]
HELD_OUT = ["8FSK", "DSSS"]
GAUSSIAN = ["SSB of noise", "OFDM without a prefix"]  # Like any noise in a band, so reported apart.
rng = np.random.default_rng(4)


def gnuradio(*arguments: object) -> str | None:
    python = os.environ.get("GNURADIO_PYTHON", "/usr/bin/python3")
    if (
        not Path(python).exists()
        or subprocess.run([python, "-c", "import gnuradio"], capture_output=True).returncode
    ):
        print("Skipped: GNU Radio is not installed.")
        return None
    command = [python, Path(__file__).with_name("gnuradio_flowgraphs.py"), *arguments]
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout


def on_air(iq: np.ndarray, snr_db: float, width: float, cycles: float) -> np.ndarray:
    """A unit-power signal, with that SNR in a band of that `width`."""
    noise = white_noise(rng, iq.shape) * np.sqrt(10 ** (-snr_db / 10) / width)
    return (iq * phasor(cycles * np.arange(len(iq)) + rng.random()) + noise).astype(np.complex64)


def occupied(iq: np.ndarray) -> float:
    """The width that holds 99% of the power, but a twentieth of the sample rate at least."""
    running = np.fft.fftshift(abs(np.fft.fft(iq)) ** 2).cumsum()
    return max(np.ptp(running.searchsorted(running[-1] * np.array([0.005, 0.995]))) / len(iq), 0.05)


def pulses(name: str, count: int, period: int) -> np.ndarray:
    symbols = np.pad(draw_symbols(rng, CONSTELLATIONS[name], count), 4)
    return shape_pulses(symbols, period, 0.35)


def families(trials: int, folder: Path) -> None:
    if gnuradio("transmit", folder / "sent.npz", trials, *LINEAR, *OTHERS, *HELD_OUT) is not None:
        with np.load(folder / "sent.npz") as sent:
            score("GNU Radio", [(key.split()[0], int(key.split()[2]), sent[key]) for key in sent])


def torchsig(trials: int, folder: Path) -> None:
    # Only TorchSig's spectrogram needs torchaudio, which has no build for the newest PyTorch.
    sys.modules.setdefault("torchaudio", types.ModuleType("torchaudio"))
    try:
        from torchsig.signals.builders import am, chirpss, constellation, fm, fsk, lfm, ofdm, tone
    except ImportError:
        print("Skipped: TorchSig is not installed.")
        return
    samples = 20_000

    def keyed(name: str) -> tuple[float, np.ndarray]:
        return 10, constellation.constellation_modulator(
            name, "srrc", 0.1, 1, samples, rng.uniform(0.1, 0.5), rng
        )

    def shifted(order: int, *kinds: str) -> tuple[float, np.ndarray]:
        return 0, fsk.fsk_modulator(order, rng.choice(kinds), 0.1, 1, samples * order // 2, rng)

    def multicarrier(prefix: float) -> tuple[float, np.ndarray]:
        size = int(rng.choice([64, 128, 256]))
        return 0, ofdm.ofdm_modulator(size, 0.1, 1, samples, rng, int(prefix * size))

    theirs = {"32QAM": "32qam_cross", "4PAM": "4ask"}
    names = ["BPSK", "QPSK", "8PSK", "16PSK", "16QAM", "32QAM", "64QAM", "4PAM", "OOK"]
    makers = {name: lambda name=name: keyed(theirs.get(name, name.lower())) for name in names} | {
        "2FSK": lambda: shifted(2, "fsk", "gfsk"),
        "4FSK": lambda: shifted(4, "fsk", "gfsk", "msk", "gmsk"),
        "MSK": lambda: shifted(2, "msk", "gmsk"),
        "8FSK": lambda: shifted(8, "fsk"),
        "AM": lambda: (0, am.am_modulator(rng.choice(["dsb", "dsb-sc"]), 0.1, 1, samples, rng)),
        "SSB of noise": lambda: (0, am.am_modulator(rng.choice(["lsb", "usb"]), 0.1, 1, samples, rng)),
        "FM": lambda: (0, fm.fm_modulator(0.1, 1, samples, rng)),
        "chirp": lambda: (
            0,
            chirpss.chirpss_modulator(0.1, 1, samples, rng)
            if rng.random() < 0.5
            else lfm.lfm_modulator(rng.choice(["data", "radar"]), 0.1, 1, samples, rng),
        ),
        "tone": lambda: (0, tone.tone_modulator(samples)),
        "OFDM": lambda: multicarrier(rng.uniform(1 / 32, 1 / 2)),
        "OFDM without a prefix": lambda: multicarrier(0),
    }
    score("TorchSig", [(name, *make()) for name, make in makers.items() for _ in range(trials)])


def score(maker: str, sent: list[tuple[str, float, np.ndarray]]) -> None:
    """`sent` holds each signal's label, its samples a symbol or 0, and its samples."""
    names, outcomes = np.array([name for name, _, _ in sent]), []
    is_taught = ~np.isin(names, HELD_OUT + GAUSSIAN)
    for snr_db in (20, 10):
        found = [
            cfamc.analyze(on_air(unit_power(iq), snr_db, occupied(iq), rng.uniform(-0.15, 0.15)))
            for _, _, iq in sent
        ]
        labels, confidence = (
            np.array([getattr(each[0], key) for each in found]) for key in ("label", "confidence")
        )
        # An OFDM carrier is labelled by its subcarriers' constellation.
        labels = np.where([each[0].waveform in ("CP-OFDM", "DFT-s-OFDM") for each in found], "OFDM", labels)
        right = labels == np.where(is_taught, names, "unknown")
        errors = [
            abs((each[0].samples_per_symbol or 0) / period - 1)
            for each, (_, period, _), is_right in zip(found, sent, right, strict=True)
            if period and is_right
        ]
        is_named = is_taught & ~np.isin(labels, ["unknown", "noise"])
        outcomes += zip(confidence[is_named], right[is_named], strict=True)
        print(
            f"{maker}, {snr_db} dB: {right[is_taught].mean():.1%} of {is_taught.sum()} right, "
            f"{np.sum(is_named & ~right & (confidence >= 0.9))} wrong at 0.9 or more, "
            f"{np.mean([len(each) == 1 for each in found]):.1%} one finding, "
            f"{np.mean(np.less(errors, 0.01)):.1%} of rates within 1%"
        )
        for name in dict.fromkeys(names):
            if len(wrong := labels[(names == name) & ~right]) or name in HELD_OUT + GAUSSIAN:
                outcome = "unknown" if name in HELD_OUT + GAUSSIAN else "right"
                print(f"  {name}: {right[names == name].mean():.0%} {outcome}", *sorted(set(wrong)))
    confidence, right = np.array(outcomes).T
    error = abs(np.bincount((confidence * 10).astype(int).clip(0, 9), confidence - right)).sum() / len(right)
    print(f"{maker}: calibration error {error:.3f}")


def label_at(findings: list[Finding], sample: int) -> Segment:
    return next(each for each in findings[0].segments if each.start <= sample < each.start + each.count)


def in_turn(users: list[tuple[str, int]], count: int, bursts: int, gap: int) -> tuple[np.ndarray, list]:
    """The samples, and each burst's middle sample, label and samples a symbol."""
    parts, truth = [], []
    for name, period in (users * bursts)[:bursts]:
        iq = pulses(name, count, period) * phasor(
            rng.random() + rng.normal(0, 3e-4) * np.arange((count + 8) * period)
        )
        truth.append((sum(map(len, parts)) + gap + len(iq) // 2, name, period))
        parts.append(np.pad(iq, (gap, 0)))
    return np.concatenate(parts), truth


def bursts(trials: int, folder: Path) -> None:
    three = [("BPSK", 8), ("QPSK", 8), ("16QAM", 8)]
    for title, users, count, gap in [
        ("three modulations in turn, 200 symbols", three, 200, 800),
        ("the same with gaps of 20 symbols", three, 200, 100),
        ("two rates in turn, 200 symbols", [("QPSK", 8), ("QPSK", 12)], 200, 800),
        ("three modulations in turn, 100 symbols", three, 100, 800),
    ]:
        iq, truth = in_turn(users, count, 6 * trials, gap)
        found = cfamc.analyze(on_air(iq, 22, 1 / 8, 0.1), sample_rate=1)
        segments = [(label_at(found, middle), name, period) for middle, name, period in truth]
        right = [
            each.label == name and abs(each.symbol_rate_hz * period - 1) < 0.01
            for each, name, period in segments
        ]
        print(f"{title}: {np.mean(right):.1%} of {len(right)} bursts right, {len(found)} finding")
    for gap, count in ((2000, 300), (0, 300), (0, 100)):
        channels = np.concatenate([rng.permutation(20) for _ in range(3)])
        hops = [
            pulses("QPSK", count, 48) * phasor((k - 9.5) * 1.2 * 1.35 / 48 * np.arange((count + 8) * 48))
            for k in channels
        ]
        found = cfamc.analyze(on_air(np.concatenate([np.pad(hop, (gap, 0)) for hop in hops]), 22, 1 / 48, 0))
        named = sum(each.label == "QPSK" for each in found[0].segments)
        print(
            f"60 hops of {count} symbols on 20 channels, gaps of {gap} samples: "
            f"{len(found)} finding, {named} QPSK segments"
        )


def annotated_right(path: Path, truth: list, late: int) -> list[bool]:
    """Whether each annotation covers the middle of one burst, which has its label."""
    return [
        [
            name
            for at, name, _ in truth
            if 0 <= at - late - each["core:sample_start"] < each["core:sample_count"]
        ]
        == [each["core:label"]]
        for each in json.loads(path.read_text())["annotations"]
    ]


def sites(trials: int, folder: Path) -> None:
    right, combined, placed = np.zeros(2), 0, []
    for trial in range(trials):
        iq, truth = in_turn([("QPSK", 4), ("16QAM", 4), ("64QAM", 4)], 500, 18, 1000)
        lates = {
            folder / f"a{trial}.sigmf-meta": 0,
            folder / f"b{trial}.sigmf-meta": rng.integers(len(iq) // 2),
        }
        for (path, late), snr_db, cycles in zip(lates.items(), (17, 16), (0.1, 0.101), strict=True):
            heard = on_air(iq[late:], snr_db, 1 / 4, cycles)
            write_recording(path, [heard[None]], rus=1, samples=len(heard), sample_rate_hz=1e6)
        alone, fused = cfamc.analyze(min(lates)), cfamc.analyze(list(lates), fuse=True, annotate=True)
        right += [
            np.mean([label_at(each, at).label == name for at, name, _ in truth]) for each in (alone, fused)
        ]
        combined += len(fused) == 1 and fused[0].note is None
        placed += [each for path, late in lates.items() for each in annotated_right(path, truth, late)]
    print(f"bursts right: better site {right[0] / trials:.1%}, with a late one {right[1] / trials:.1%}")
    print(f"combined in {combined} of {trials}; {np.mean(placed):.1%} of {len(placed)} annotations right")


def speed(trials: int, folder: Path) -> None:
    offsets, samples = (np.arange(10) - 4.5) * 0.08, 40 << 15
    block = sum(pulses("QPSK", (1 << 15) - 8, 40) * phasor(each * np.arange(samples)) for each in offsets)
    path = folder / "band.cf32"
    for blocks in (8, 100):
        with path.open("wb") as file:
            for _ in range(blocks):
                on_air(block, 20, 1 / 40, 0).tofile(file)
        tracemalloc.start()
        cfamc.analyze(path)
        most_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        started_s = time.process_time()
        labels = [each.label for each in cfamc.analyze(path)]
        ours_s = time.process_time() - started_s
        print(
            f"ten carriers in {path.stat().st_size >> 20} MiB: "
            f"{blocks * samples / ours_s / 1e6:.1f} MS/s of CPU, "
            f"{labels.count('QPSK')} named QPSK, at most {most_bytes >> 20} MiB allocated"
        )
        if theirs_s := gnuradio("receive", path, 40, *offsets):
            print(f"  {float(theirs_s) / ours_s:.2f} times the rate of GNU Radio")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (families, torchsig, bursts, sites, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=jobs)
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            jobs[name](options.trials, Path(scratch))
