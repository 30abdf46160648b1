// The live panels. A figure that is unknown or has no samples is said to be so, and never drawn as zero.

import { add, duration, json } from "./api.js";

const EVERY_MS = 1000, WINDOW_MS = 60_000, POINTS = 120, SVG = "http://www.w3.org/2000/svg";

const percent = (share) => `${(100 * share).toFixed(0)}%`;
const count = (value) => value.toLocaleString("en");
const time = (seconds) => duration(1000 * seconds);

// A counter falls when its replica restarts or leaves, and such a step is left out.
function rise(samples, read) {
  const values = samples.map(read);
  if (values.at(-1) === undefined) return undefined;
  return values.reduce((sum, value, index) => sum + (value > values[index - 1] ? value - values[index - 1] : 0), 0);
}

function ratio(samples, part, whole) {
  const all = rise(samples, whole);
  return all === undefined ? undefined : all === 0 ? null : rise(samples, part) / all;
}

const level = (name) => (samples) => samples.at(-1)[name];
const total = (name) => (samples) => rise(samples, (each) => each[name]);
const share = (part, whole) => (samples) => ratio(samples, (each) => each[part], (each) => each[whole]);
const mean = (name) => (samples) => ratio(samples, (each) => each[name]?.sum, (each) => each[name]?.count);
const drafts = (samples) => samples.at(-1).draft_acceptance ?? share("accepted_tokens", "draft_tokens")(samples);

const PANELS = [
  ["Running", level("running"), count],
  ["Waiting", level("waiting"), count],
  ["KV use", level("kv_usage"), percent, 1],
  ["First token", mean("ttft"), time],
  ["Time a token", mean("tpot"), time],
  ["Cache hits", share("cache_hits", "cache_queries"), percent, 1],
  ["Draft acceptance", drafts, percent, 1],
  ["Errors", total("errors"), count],
  ["Cancellations", total("aborted"), count],
];

class Panel {
  points = [];

  constructor(parent, [title, read, spell, top]) {
    Object.assign(this, { title, read, spell, top });
    const panel = add(parent, "div", "panel");
    add(panel, "h2", "", title);
    this.value = add(panel, "div", "value none", "Unknown");
    const svg = panel.appendChild(document.createElementNS(SVG, "svg"));
    for (const [name, value] of [["viewBox", `0 0 ${POINTS} 1`], ["preserveAspectRatio", "none"], ["aria-hidden", "true"]]) {
      svg.setAttribute(name, value);
    }
    this.line = svg.appendChild(document.createElementNS(SVG, "path"));
  }

  show(value, nothing) {
    this.points = [...this.points, value].slice(-POINTS);
    const top = this.top ?? Math.max(...this.points.map((each) => each ?? 0), 1e-9), left = POINTS - this.points.length;
    const step = (each, x) => (each == null ? "" : `${this.points[x - 1] == null ? "M" : "L"}${left + x + 1} ${1 - each / top}h0`);
    this.line.setAttribute("d", this.points.map(step).join(""));
    this.value.textContent = value == null ? nothing : this.spell(value);
    this.value.className = `value ${value == null ? "none" : value && this.title === "Errors" ? "bad" : ""}`;
  }
}

export async function watch(parent, note) {
  const panels = PANELS.map((each) => new Panel(parent, each));
  for (let samples = []; ; await new Promise((resume) => setTimeout(resume, EVERY_MS))) {
    if (document.hidden) continue;
    try {
      const now = Date.now(), sample = { ...(await json("page/stats")), now };
      samples = [...samples.filter((each) => now - each.now <= WINDOW_MS), sample];
      for (const panel of panels) {
        const value = panel.read(samples);
        panel.show(value, value === null ? "None lately" : "Not reported");
      }
      note.textContent = `Times are means. They, the shares and the counts cover the last ${Math.round((now - samples[0].now) / 1000)} s.`;
    } catch (error) {
      for (const panel of panels) panel.show(null, "Unknown");
      note.textContent = error.status === 401 ? "The figures need a credential." : `No figures: ${error.message}`;
    }
  }
}
