// Every GPU at a glance: in the header, and as a tile that leads to its card.

import { html, name } from "./dom.js";
import { anchor, badge, standingOf, tally } from "./standing.js";
import { percent, size } from "./text.js";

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
      style: `--rank: ${standing.rank}`,
      "data-key": gpu.id,
    },
    html("span", "line", html("b", "", gpu.device ?? gpu.id), badge(standing)),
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
