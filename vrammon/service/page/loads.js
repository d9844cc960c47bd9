// The loads that are under way, and how the recent ones ended.

import { details, html, name, panel } from "./dom.js";
import { fold } from "./fold.js";
import { placeOf } from "./standing.js";
import { clock, secondsBetween, size, span } from "./text.js";

const MOST_SHOWN = 3;
const NOTABLE_WAIT_S = 1; // A load's message mentions a wait from this length on.

const OUTCOMES = {
  whole: { word: "whole", tone: "ok" },
  spilled: { word: "spilled", tone: "warning" },
  cpu: { word: "on the CPU", tone: "warning" },
  failed: { word: "failed", tone: "critical" },
  unknown: { word: "result unknown", tone: "neutral" },
};

function underWay(load, status) {
  return html(
    "li",
    { "data-key": `${load.server} ${load.model}` },
    html(
      "div",
      "what",
      html("p", "", html("b", "", name(load.model)), load.is_start ? " is starting" : " is loading"),
      details(
        load.server !== load.model && name(load.server),
        load.bytes && `needs ${size(load.bytes)}`,
        `for ${span(secondsBetween(load.since, status.time))}`,
        placeOf(load.gpus, status.gpus),
      ),
    ),
  );
}

export function loading(status) {
  const rows = status.loading.map((load) => underWay(load, status));
  return rows.length && panel("loading", "Loading now", html("ul", "rows", rows));
}

function ended(load, status) {
  const { word, tone } = OUTCOMES[load.outcome] ?? OUTCOMES.unknown;
  const hasWaited = load.reason && load.waited_s >= NOTABLE_WAIT_S;
  return html(
    "li",
    { class: `load ${load.outcome}`, "data-key": `${load.time} ${load.server} ${load.model}` },
    html(
      "div",
      "what",
      html("p", "message", load.message),
      hasWaited && html("p", "reason", load.reason.replace(/^Waiting/, "It waited")),
      details(
        html("b", tone, word),
        html("time", { datetime: load.time }, clock(load.time)),
        load.load_s !== null && `loaded in ${load.load_s < 1 ? "under 1 s" : span(load.load_s)}`,
        load.client && `for ${load.client}`,
        placeOf([load.gpu], status.gpus),
      ),
    ),
  );
}

// `loads` has the oldest first.
export function recentLoads(loads, status) {
  const rows = loads.map((load) => ended(load, status)).reverse();
  return rows.length && panel("loads", "Recent loads", fold("loads", rows, rows.slice(MOST_SHOWN)));
}
