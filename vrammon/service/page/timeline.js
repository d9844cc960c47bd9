// What happened, latest first, in the daemon's own words.

import { details, html, name, panel, prose } from "./dom.js";
import { fold } from "./fold.js";
import { icon, isLevelChange, kindOf } from "./marks.js";
import { linkTo } from "./standing.js";
import { clock } from "./text.js";

const MOST_SHOWN = 5;
const MOST_LEVEL_CHANGES_SHOWN = 2; // a level that flaps must not push the receipts out of sight

// Of two at the same moment, the receipt is the later: the level's change was its cause.
export const latestFirst = ({ events, receipts }) =>
  [...events, ...receipts].sort((one, other) => Date.parse(one.time) - Date.parse(other.time)).reverse();

function row(event, gpus) {
  const kind = kindOf(event);
  const gpu = gpus.find((each) => each.id === event.gpu);
  const where = gpu ? gpus.length > 1 && linkTo(gpu) : event.gpu;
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
        where,
        event.server && name(event.server),
      ),
    ),
  );
}

export function timeline(events, { status, older }) {
  if (!events.length) return panel("timeline", "What happened", html("p", "quiet", "Nothing so far."));
  const surplus = new Set(events.filter(isLevelChange).slice(MOST_LEVEL_CHANGES_SHOWN));
  const shown = new Set(events.filter((event) => !surplus.has(event)).slice(0, MOST_SHOWN));
  const rows = events.map((event) => row(event, status.gpus));
  if (older) rows.push(html("li", "quiet", html("p", "", prose(`\`vrammon history --all\` has ${older} older ones.`))));
  const rest = rows.filter((_, place) => !shown.has(events[place]));
  return panel("timeline", "What happened", fold("events", rows, rest, `Show all ${events.length}`));
}
