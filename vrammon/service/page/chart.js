// One GPU's pressure over time, with its thresholds and evictions.

import { percent, svg } from "./dom.js";

const HEIGHT = 170;
const MARGIN = { left: 38, right: 8, top: 16, bottom: 22 };
const SPANS_S = [60, 120, 300, 600, 1200, 1800]; // a young daemon's chart is not mostly empty
const LABEL_HEIGHT = 12;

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
  return seconds % 60 ? `${seconds} s ago` : `${seconds / 60} min ago`;
}

export function chart({ gpu, points, evictions, interval, width }) {
  const span = SPANS_S.find((seconds) => seconds >= (points[0]?.[0] ?? 0)) ?? SPANS_S.at(-1);
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const x = (age) => right - ((right - left) * age) / span;
  const y = (ratio) => MARGIN.top + (HEIGHT - MARGIN.top - MARGIN.bottom) * (1 - ratio);
  const level = (ratio, name) => svg("line", { class: name, x1: left, x2: right, y1: y(ratio), y2: y(ratio) });
  const text = (words, at, height, anchor) => svg("text", { x: at, y: height, "text-anchor": anchor }, words);

  const grid = [0, 0.5, 1].flatMap((ratio) => [level(ratio, "grid"), text(percent(ratio), left - 5, y(ratio) + 4, "end")]);
  const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([age, anchor]) =>
    text(ago(age), x(age), HEIGHT - 5, anchor),
  );
  const curves = runs(points, interval + 6).flatMap((run) => {
    const line = `M${[run[0], ...run].map(([age, pressure]) => `${x(age).toFixed(1)},${y(pressure).toFixed(1)}`).join("L")}`;
    const area = `${line}V${y(0)}H${x(run[0][0]).toFixed(1)}Z`;
    return [svg("path", { class: "area", d: area }), svg("path", { class: "curve", d: line })];
  });
  let lastLabel = -Infinity;
  const thresholds = Object.entries(gpu.thresholds)
    .sort((one, other) => other[1] - one[1])
    .flatMap(([name, ratio]) => {
      const crowded = y(ratio) - lastLabel < 2 * LABEL_HEIGHT; // then the label goes under its line
      lastLabel = crowded ? Math.max(y(ratio), lastLabel) + LABEL_HEIGHT : y(ratio) - 3;
      return [level(ratio, `threshold ${name}`), text(`${name} ${percent(ratio)}`, left + 4, lastLabel, "start")];
    });
  const marks = evictions
    .filter(({ age }) => age >= 0 && age <= span)
    .map(({ age, model }) =>
      svg("path", { class: "eviction", d: `M${x(age)},${y(0)}V12l-5,-9h10l-5,9` }, svg("title", {}, `Eviction: ${model}`)),
    );
  const label = `Pressure since ${ago(span)}, with ${marks.length} evictions marked`;
  const frame = { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label };
  return svg("svg", frame, grid, times, curves, thresholds, marks);
}
