// What happened, latest first, in the daemon's own words.

import { details, html, name, panel, prose } from "./dom.js";
import { fold } from "./fold.js";
import { icon, isLevelChange, kindOf } from "./marks.js";
import { placeOf } from "./standing.js";
import { clock } from "./text.js";

const MOST_SHOWN = 5;
const RECEIPTS_ALWAYS_SHOWN = 2;
// A level that flaps, a server that comes and goes, or a run of restarts must not push the rest out of sight.
const REPEATERS = [
  { most: 2, matches: isLevelChange },
  { most: 2, matches: ({ event }) => event === "server_down" || event === "server_up" },
  { most: 1, matches: ({ event }) => event === "daemon_started" },
];

// Of two at the same moment, the receipt is the later: the level's change was its cause.
export const latestFirst = ({ events, receipts }) =>
  [...events, ...receipts].sort((one, other) => Date.parse(one.time) - Date.parse(other.time)).reverse();

function row(event, gpus) {
  const kind = kindOf(event);
  return html(
    "li",
    { class: `event ${isLevelChange(event) ? "minor" : kind.id}`, "data-key": `${event.time} ${event.gpu} ${kind.id}` },
    icon(kind),
    html(
      "div",
      "what",
      html("p", "message", event.message),
      details(
        !isLevelChange(event) && html("b", kind.tone, kind.word),
        html("time", { datetime: event.time }, clock(event.time)),
        placeOf([event.gpu], gpus),
        event.server && name(event.server),
      ),
    ),
  );
}

// Returns the events that are shown before the list is opened.
function foremost(events) {
  const surplus = new Set(REPEATERS.flatMap(({ most, matches }) => events.filter(matches).slice(most)));
  const latest = events.filter((event) => !surplus.has(event)).slice(0, MOST_SHOWN);
  const receipts = events.filter((event) => event.outcome).slice(0, RECEIPTS_ALWAYS_SHOWN);
  return new Set([...latest, ...receipts]);
}

export function timeline(events, status, older) {
  if (!events.length) return panel("timeline", "What happened", html("p", "quiet", "Nothing so far."));
  const shown = foremost(events);
  const rows = events.map((event) => row(event, status.gpus));
  if (older) rows.push(html("li", "quiet", html("p", "", prose(`\`vrammon history --all\` has ${older} older ones.`))));
  const rest = rows.filter((_, place) => !shown.has(events[place]));
  return panel("timeline", "What happened", fold("events", rows, rest, `Show all ${events.length}`));
}
