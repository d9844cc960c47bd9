// Every GPU at a glance: in the tab, in the header, and as a tile that leads to its card.

import { html, name } from "./dom.js";
import { anchor, badge, device, standingOf, tally } from "./standing.js";
import { percent, size } from "./text.js";

// The words and the tone of the browser's tab.
export function verdict(gpus) {
  const standings = tally(gpus);
  const troubles = standings.filter((each) => each.isTrouble);
  const told = troubles.length ? troubles : standings.slice(0, 1);
  return { words: told.map((each) => each.word).join(", ") || "no GPU", tone: told[0]?.tone ?? "neutral" };
}

export const summary = (gpus) => gpus.length > 1 && html("p", "summary", tally(gpus).map(badge));

function tile(gpu) {
  const standing = standingOf(gpu);
  const isKnown = gpu.pressure !== null;
  const flags = [
    gpu.waiting.length && `${gpu.waiting.length} waiting`,
    gpu.models.some((model) => model.spilled) && "a model spilled",
  ].filter(Boolean);
  return html(
    "a",
    {
      class: `tile ${standing.tone}${standing.isTrouble ? " trouble" : ""}`,
      href: `#${anchor(gpu)}`,
      "data-key": gpu.id,
    },
    html("span", "line", html("b", "", device(gpu) ?? gpu.id), badge(standing)),
    html("span", { class: "product", title: gpu.name }, name(gpu.name)),
    html(
      "span",
      isKnown ? "meter" : "meter blank",
      isKnown && html("span", { style: `width: ${100 * gpu.pressure}%` }),
    ),
    isKnown
      ? html(
          "span",
          "line figures",
          html("b", "", percent(gpu.pressure)),
          html("span", "", `${size(gpu.available)} left`),
        )
      : html("span", "line figures", "memory unknown"),
    flags.length && html("span", "flags", flags.join(", ")),
  );
}

export const overview = (gpus) => gpus.length && html("nav", { id: "overview", "aria-label": "GPUs" }, gpus.map(tile));
