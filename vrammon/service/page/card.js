// All about one GPU. Each term of art has its meaning beside it.

import { chart } from "./chart.js";
import { details, html, name, prose } from "./dom.js";
import { holders } from "./holders.js";
import { modelsOn } from "./models.js";
import { anchor, badge, standingOf } from "./standing.js";
import { percent, share, size } from "./text.js";

function headline(gpu) {
  const say = (figure, words) => html("p", "headline", html("strong", "", figure), " ", html("span", "", words));
  if (gpu.lost) return say("Gone", `because ${gpu.cause}`);
  if (gpu.pressure === null) return say("Unknown", `because ${gpu.cause}`);
  const limits = { vram: gpu.unified ? "the carve-out" : "VRAM", gtt: "the GTT size", host: "free host RAM" };
  return say(size(gpu.available), `available${gpu.limit ? `, limited by ${limits[gpu.limit]}` : ""}`);
}

function contention(gpu) {
  const meaning = "memory is short and something else wants it, so idle models may be evicted.";
  return gpu.contended && html("p", "contended", html("b", standingOf(gpu).tone, "Contended:"), ` ${meaning}`);
}

function facts(gpu) {
  const fact = (term, figure, meaning) =>
    html("div", { "data-key": term }, html("dt", "", term), html("dd", "figure", figure), html("dd", "quiet", meaning));
  // A pool of size 0 is one that the GPU does not have.
  const pool = (term, counters, meaning) => counters && counters.size !== 0 && fact(term, share(counters), meaning);
  const worksInGtt = gpu.limit === "gtt" || gpu.limit === "host";
  const shown = [
    gpu.pressure !== null && fact("Pressure", percent(gpu.pressure), "how full its usable memory is"),
    gpu.unified
      ? pool("Carve-out", gpu.vram, `RAM that the firmware sets aside${worksInGtt ? "; full is normal" : " for it"}`)
      : pool("VRAM", gpu.vram, "the card's own memory"),
    gpu.unified && pool("GTT", gpu.gtt, "host RAM lent to the GPU, up to that ceiling"),
    gpu.combined !== null &&
      gpu.vram?.size &&
      fact("Combined", percent(gpu.combined), "the carve-out and GTT together"),
  ].filter(Boolean);
  return shown.length && html("dl", "facts", shown);
}

export function card(gpu, events, data) {
  const { simulated, time } = data.status;
  const columns = [holders(gpu, time), modelsOn(gpu)].filter(Boolean);
  return html(
    "section",
    { class: "gpu", id: anchor(gpu) },
    html(
      "div",
      "title",
      html(
        "h2",
        "",
        name(gpu.name),
        simulated && " (simulated)",
        " ",
        details(gpu.device, gpu.id, gpu.gfx, gpu.unified && "unified memory"),
      ),
      badge(standingOf(gpu)),
    ),
    headline(gpu),
    gpu.remedy && html("p", "remedy", prose(gpu.remedy)),
    contention(gpu),
    facts(gpu),
    chart(gpu, events, data),
    columns.length && html("div", "columns", columns),
  );
}
