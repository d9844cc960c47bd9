// Who holds a GPU's memory, as a bar and a list.

import { details, html, name } from "./dom.js";
import { fold } from "./fold.js";
import { MIB, secondsBetween, size, span } from "./text.js";

const MOST_SHOWN = 6; // as many as have a colour
const LABELLED_SHARE = 0.05; // a narrower segment has no room for its mark

const sum = (parts) => parts.reduce((total, part) => total + (part.bytes ?? 0), 0);
const isUnsized = (holder) => holder.bytes === null;

function total(holders) {
  if (holders.every(isUnsized)) return "size unknown";
  return (holders.some(isUnsized) ? "at least " : "") + size(sum(holders));
}

function origin(holder, now) {
  return [
    holder.server && holder.server !== holder.name && name(holder.server),
    holder.pid && ["pid ", html("span", "pid", `${holder.pid}`)],
    holder.user && ["user ", name(holder.user)],
    holder.started && `up ${span(secondsBetween(holder.started, now))}`,
    holder.unit && name(holder.unit),
    holder.pod ? `pod ${holder.pod}` : holder.container && `container ${holder.container}`,
  ];
}

function held(holder, place, now) {
  const [mark, look] = place < MOST_SHOWN ? [`${place + 1}`, `holder${place}`] : ["+", "others"];
  const key = holder.pid ?? `${holder.server} ${holder.name}`;
  return { key, name: holder.name, bytes: holder.bytes, mark, look, notes: origin(holder, now) };
}

// What no holder is known to have.
function remainder(gpu) {
  const part = (look, words, bytes, mark, ...notes) => ({ key: look, look, name: words, bytes, mark, notes });
  const unowned = gpu.unowned - gpu.driver;
  const nobody = gpu.holders.some(isUnsized) ? "those of unknown size, or no known process" : "no known process";
  const left = Math.max(0, gpu.available - gpu.reserved);
  return [
    gpu.driver >= MIB && part("driver", "driver", gpu.driver),
    unowned >= MIB && part("unowned", nobody, unowned, "?"),
    gpu.reserved && part("reserved", "reserved", gpu.reserved, "R", "for launches and loads"),
    gpu.available !== null && part("free", gpu.reserved ? "available beyond that" : "available", left),
  ].filter(Boolean);
}

function bar(parts) {
  const whole = sum(parts);
  const segment = ({ look, name, bytes, mark }) =>
    html(
      "span",
      { class: look, style: `flex-grow: ${(1000 * bytes) / whole}`, title: `${name}: ${size(bytes)}` },
      bytes / whole > LABELLED_SHARE && mark,
    );
  return html("div", { class: "stack", "aria-hidden": "true" }, parts.filter((part) => part.bytes).map(segment));
}

function row(part) {
  return html(
    "li",
    { "data-key": part.key },
    html("span", `key ${part.look}`, part.mark),
    html("p", "what", name(part.name), " ", details(...part.notes)),
    html("span", "figure", size(part.bytes)),
  );
}

export function holders(gpu, now) {
  const [parts, rest] = [gpu.holders.map((holder, place) => held(holder, place, now)), remainder(gpu)];
  if (!parts.length && !rest.length) return null;
  const [rows, more] = [parts.map(row), parts.slice(MOST_SHOWN)];
  const others = { name: `${more.length} more`, bytes: sum(more), mark: "+", look: "others" };
  const isWhole = gpu.available !== null && gpu.unowned !== null; // else the known parts would fill the bar
  return html(
    "div",
    { class: "holders", "data-key": "holders" },
    html("h3", "", "Who holds it"),
    isWhole && bar([...parts.slice(0, MOST_SHOWN), others, ...rest]),
    fold("", rows, rows.slice(MOST_SHOWN), `${others.name}, ${total(more)}`),
    html("ul", "rows", rest.map(row)),
  );
}
