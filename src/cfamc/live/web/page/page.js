// Shows the overview of a DU or an RU, with the report's code for charts and tables.
"use strict";

const REFRESH_MS = 250, HISTORY_S = 60, POINT_S = 0.3, QUIET_S = 1, OLD_PICTURE_S = 2;
const STATES = { running: "up", drained: "finishing", done: "finished", left: "left", lost: "lost" };
const DROPS = { at_ru: "at the RU", iq_missed: "IQ missed" };
const REFUSALS = {
  refused: "RUs refused", handshake: "connections with a wrong key", malformed: "malformed messages",
};
const CONSTELLATION_AXIS = { low: -1.8, high: 1.8 };
const GAP = "samples lost or skipped", GAP_COLOUR = "#5b3a46";
const sections = new Map();
let lastOverview = null;

const shown = (value, format) => (value == null ? "–" : format(value));
const percent = (share) => shown(share, (x) => `${(100 * x).toFixed(x < 0.1 ? 1 : 0)}%`);
const decibels = (level) => shown(level, (x) => `${x.toFixed(1)} dB`);
const whole = (count) => Math.round(count).toLocaleString();

function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${(count / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[3600, "h"], [60, "min"]].find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** A bar of confidence for each look, under a strip that has one box, and so one name, for each stretch. */
function historyChart({ history, patience_s }, now_s) {
  const bars = [], stretches = [];
  history.forEach(([time_s, label, confidence], k) => {
    const before_s = history[k - 1]?.[0], follows = time_s - before_s <= patience_s;
    const left = (follows ? before_s : time_s - POINT_S) - now_s, right = time_s - now_s;
    if (right <= -HISTORY_S) return;
    bars.push([left, right, 0, 100 * confidence, label]);
    if (follows && stretches.at(-1)?.[4] === label) stretches.at(-1)[1] = right;
    else stretches.push([left, right, 103, 111, label]);
  });
  const x = { title: "seconds from now", low: -HISTORY_S, high: 0 };
  return { title: "Label and confidence", x, y: { title: "%", low: 0, high: 111 }, boxes: stretches, bars };
}

/** In words, and whether that is good or bad. While the overview is old, nothing is known to be well. */
function healthOf(ru, isCurrent) {
  if (ru.state === "lost" || ru.state === "left") return [`${ru.state} ${duration(ru.silent_s)} ago`, "bad"];
  if (ru.state === "done") return [STATES.done, ""];
  if (!isCurrent) return ["not known", ""];
  if (ru.silent_s > QUIET_S) return ["quiet", "bad"];
  if (ru.is_starved) return [`no frames for ${duration(ru.frame_age_s)}`, "bad"];
  if (ru.is_late && ru.state === "running") return ["late", "bad"];
  if (ru.behind_s) return [`${duration(ru.behind_s)} behind`, "bad"];
  return [STATES[ru.state], ru.state === "running" ? "good" : ""];
}

function ruRow(ru, isCurrent) {
  const drops = Object.entries(ru.dropped).filter(([, count]) => count);
  return {
    "RU": [ru.name],
    "Health": [healthOf(ru, isCurrent)[0]],
    "Sends": [ru.send],
    "Vote": [ru.label ?? "–"],
    "Confidence": [percent(ru.confidence), 0],
    "SNR": [decibels(ru.snr_db), 0],
    "Frames": [whole(ru.frames), 0],
    "Dropped": [drops.map(([cause, count]) => `${whole(count)} ${DROPS[cause] ?? cause}`).join(", ") || "0", 0],
    "Fronthaul": [bytes(ru.fronthaul_bytes), 0],
  };
}

function hertz(value) {
  const rounded = Number(value.toPrecision(3));  // First, since 999.9 k becomes 1.00 M.
  const power = Math.min(Math.floor(Math.log10(Math.max(rounded, 1)) / 3), 3);
  return `${(rounded / 1000 ** power).toPrecision(3)} ${["", "k", "M", "G"][power]}`;
}

/** `silent_s` goes by the source's own time, which stands still while the stream or the overview is stale. */
function signalRow(signal, { is_stale, behind_s }, isCurrent) {
  const { name, label, confidence, snr_db, rus, frequency, bandwidth_hz, symbol_rate_hz, silent_s } = signal;
  const ago_s = silent_s + behind_s;
  const heard = is_stale || !isCurrent ? "not known" : ago_s < QUIET_S ? "now" : `${duration(ago_s)} ago`;
  return {
    "Signal": [name],
    "Modulation": [label],
    "Confidence": [percent(confidence), 0],
    "Frequency": frequency && [frequency, 0],
    "Bandwidth": bandwidth_hz && [`${hertz(bandwidth_hz)}Hz`, 0],
    "Symbol rate": symbol_rate_hz && [`${hertz(symbol_rate_hz)}Bd`, 0],
    "SNR": [decibels(snr_db), 0],
    "RUs": [whole(rus), 0],
    "Heard": silent_s != null && [heard],
  };
}

/** For a stream that has no one label. */
function severalInWords({ shares, signals, map }) {
  const labels = new Set(signals.filter(({ silent_s }) => !(silent_s >= QUIET_S)).map(({ label }) => label));
  return shares ?? ([...labels].join(", ") || (map || signals.length ? "none on the air" : null));
}

function showFigures(part, stream, { now_s }) {
  const { latest, segment, frames_per_s } = stream, pooled = segment ?? latest, several = severalInWords(stream);
  const age_s = now_s - stream.constellation_s, isOld = age_s > Math.max(OLD_PICTURE_S, stream.patience_s);
  for (const [selector, text] of Object.entries({
    "h2": stream.name,
    ".label": several ?? pooled?.label ?? "–",
    ".pooled": segment ? `over ${whole(segment.frames)} frame${segment.frames === 1 ? "" : "s"}` : "",
    ".confidence": percent(pooled?.confidence),
    ".latest": latest ? `${latest.label} ${percent(latest.confidence)}` : "–",
    ".snr": decibels(latest?.snr_db),
    ".rate": frames_per_s && frames_per_s < 10 ? frames_per_s.toPrecision(2) : whole(frames_per_s),
    ".fronthaul": `${bytes(stream.bytes_per_s)}/s`,
    ".share": percent(stream.share_of_bfp9),
    ".skipped": whole(stream.skipped_slots),
    ".dropped": whole(stream.dropped_at_ru?.[1] ?? 0),
    ".owner": stream.constellation_of && `of ${stream.constellation_of}`,
    ".age": !stream.constellation.length ? "(no IQ has come)" : isOld ? `(${duration(age_s)} old)` : "",
  })) setText(part(selector), text);
  part(".label").classList.toggle("several", Boolean(several));
  part(".of-one-signal").hidden = Boolean(several);
  part("div:has(> .skipped)").hidden = !stream.skipped_slots;
  part("div:has(> .dropped)").hidden = !stream.dropped_at_ru?.[1];
  part("dl").classList.toggle("stale", stream.is_stale);
}

async function showPlots(part, stream, { now_s, colours }) {
  const chart = stream.map ?? historyChart(stream, now_s), values = stream.constellation;
  setText(part("figcaption"), chart.title || "The latest slots");
  const image = chart.waterfall && Object.assign(new Image(), { src: chart.waterfall.shades });
  if (image) await image.decode();
  part(".plots").classList.toggle("band", Boolean(image));
  const gaps = stream.gaps.map(([left, right]) => [left, right, chart.y.low, chart.y.high, GAP]);
  drawChart(part(".history"), { bars: gaps, ...chart }, { ...colours, [GAP]: GAP_COLOUR }, { image });
  showLegend(part(".legend"), [...legendOf([chart], colours), ...(gaps.length ? [[GAP, GAP_COLOUR]] : [])]);
  const points = Array.from({ length: values.length / 2 }, (_, k) => values.slice(2 * k, 2 * k + 2));
  drawSketch(part(".constellation"), { points, x: CONSTELLATION_AXIS, y: CONSTELLATION_AXIS });
}

function showStream(stream, overview, isCurrent) {
  if (!sections.has(stream.name)) {
    const section = document.getElementById("stream").content.firstElementChild.cloneNode(true);
    for (const each of section.querySelectorAll(".of-a-du")) each.hidden = overview.role !== "DU";
    sections.set(stream.name, document.getElementById("streams").appendChild(section));
  }
  const section = sections.get(stream.name), part = (selector) => section.querySelector(selector);
  showEach(part(".remarks"), "p", stream.remarks, setText);
  showFigures(part, stream, overview);
  showPlots(part, stream, overview);
  showTable(part(".signals"), stream.signals.map((each) => signalRow(each, stream, isCurrent)));
  part(".signals").hidden = !stream.signals.length;
  showTable(part(".rus"), stream.rus.map((ru) => ruRow(ru, isCurrent)));
  stream.rus.forEach((ru, k) => (part(".rus tbody").rows[k].cells[1].className = healthOf(ru, isCurrent)[1]));
}

function showOverview(overview, isCurrent) {
  for (const [name, section] of sections) {
    if (!overview.streams.some((stream) => stream.name === name)) {
      section.remove();
      sections.delete(name);
    }
  }
  for (const stream of overview.streams) showStream(stream, overview, isCurrent);
  const refusals = Object.entries(REFUSALS).filter(([cause]) => overview.rejected[cause]);
  const counts = refusals.map(([cause, words]) => `${words}: ${whole(overview.rejected[cause])}`);
  setText(document.getElementById("refused"), `Turned away so far, with the reasons in the log. ${counts.join("; ")}.`);
  document.getElementById("refused").hidden = !counts.length;
  document.getElementById("streams").classList.toggle("stale", !isCurrent);
}

/** Fetches the overview, and returns what is wrong with it, if anything is. */
async function fetchOverview() {
  const role = lastOverview?.role ?? "service";
  try {
    const response = await fetch(`state${location.search}`, { signal: AbortSignal.timeout(3000) });
    if (response.status === 401) return `The ${role} refuses this page's token; open the page with its present one.`;
    lastOverview = await response.json();
  } catch {
    return `The ${role} does not answer; trying again.`;
  }
  const { stalled_s } = lastOverview;
  return stalled_s && `The ${lastOverview.role} has stalled: its loop last turned ${duration(stalled_s)} ago.`;
}

function summary({ role, is_starting, streams, remarks }) {
  if (is_starting) return `The ${role} is starting. A first run compiles its kernels, which takes a minute or two.`;
  return remarks.join(" ") || `${streams.length} stream${streams.length === 1 ? "" : "s"}`;
}

async function refresh() {
  const fault = await fetchOverview(), status = document.getElementById("status");
  setTimeout(refresh, REFRESH_MS);
  setText(status, fault || summary(lastOverview));
  status.classList.toggle("bad", Boolean(fault));
  if (lastOverview) showOverview(lastOverview, !fault);
}

refresh();
