// One GPU's pressure over time, with its thresholds and events. Places are percentages, so it fits any width.

import { html, svg } from "./dom.js";
import { icon, isLevelChange, kindOf, shapeOf } from "./marks.js";
import { percent, secondsBetween } from "./text.js";

const SPANS_S = [30, 60, 120, 300, 600, 1200, 1800]; // a young daemon's chart is not mostly empty
const LATE_S = 6; // a reading that is later than its interval by this much leaves a gap
const MARK_HEIGHT = -11; // above the plot, where no curve is

// Runs of known points. Unknown readings and times when nobody looked are gaps, never zeros.
function runs(points, longestStep) {
  const found = [[]];
  let previous = Infinity;
  for (const [age, pressure] of points) {
    if (pressure === null || previous - age > longestStep) found.push([]);
    if (pressure !== null) found.at(-1).push([age, pressure]);
    previous = age;
  }
  return found.filter((run) => run.length);
}

function ago(seconds) {
  if (!seconds) return "now";
  return seconds < 60 ? `${seconds} s ago` : `${seconds / 60} min ago`;
}

const y = (ratio) => (100 * (1 - ratio)).toFixed(2);
const across = (ratio, name) => svg("line", { class: name, x2: "100%", y1: `${y(ratio)}%`, y2: `${y(ratio)}%` });
const label = (words, place, anchor) => svg("text", { ...place, "text-anchor": anchor }, words);

function curve(run, x) {
  const line = `M${[run[0], ...run].map(([age, pressure]) => `${x(age)},${y(pressure)}`).join("L")}`;
  return [svg("path", { class: "area", d: `${line}V100H${x(run[0][0])}Z` }), svg("path", { class: "curve", d: line })];
}

function mark({ kind, age, message }, x) {
  return svg(
    "svg",
    { class: `mark ${kind.id} ${kind.tone}`, x: `${x(age)}%` },
    svg("title", {}, message),
    svg("line", { y2: "100%" }),
    svg("svg", { y: MARK_HEIGHT }, shapeOf(kind)),
  );
}

function legend(thresholds, marks) {
  const kinds = new Map(marks.map(({ kind }) => [kind.word, kind]));
  const sample = (name) => svg("svg", { class: "icon wide", "aria-hidden": "true" }, across(0.5, `threshold ${name}`));
  return html(
    "figcaption",
    "legend",
    thresholds.map(([name, ratio]) => html("span", "", sample(name), `${name} ${percent(ratio)}`)),
    [...kinds].map(([word, kind]) => html("span", "", icon(kind), word)),
  );
}

export function chart(gpu, events, { status, trend, interval }) {
  const points = trend[gpu.id] ?? [];
  const known = runs(points, interval + LATE_S);
  if (!known.length) return null;
  const span = SPANS_S.find((seconds) => seconds >= points[0][0]) ?? SPANS_S.at(-1);
  const x = (age) => (100 * (1 - age / span)).toFixed(2);
  const marks = events
    .filter((event) => event.gpu === gpu.id && !isLevelChange(event))
    .map((event) => ({ kind: kindOf(event), age: secondsBetween(event.time, status.time), message: event.message }))
    .filter(({ age }) => age >= 0 && age <= span)
    .reverse();
  const thresholds = Object.entries(gpu.thresholds);
  const plot = svg(
    "svg",
    { class: "chart", role: "img", "aria-label": `Pressure since ${ago(span)}. Events marked: ${marks.length}` },
    [0, 0.5, 1].map((ratio) => [
      across(ratio, "grid"),
      label(percent(ratio), { x: -6, y: `${y(ratio)}%`, dy: 4 }, "end"),
    ]),
    Object.entries({ start: span, middle: span / 2, end: 0 }).map(([anchor, age]) =>
      label(ago(age), { x: `${x(age)}%`, y: "100%", dy: 16 }, anchor),
    ),
    svg(
      "svg",
      { class: "curves", viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      known.map((run) => curve(run, x)),
    ),
    thresholds.map(([name, ratio]) => across(ratio, `threshold ${name}`)),
    marks.map((each) => mark(each, x)),
  );
  return html("figure", "", plot, legend(thresholds, marks));
}
