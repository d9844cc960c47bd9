// What becomes of each model, and why.

import { details, html, name, panel } from "./dom.js";
import { fold } from "./fold.js";
import { size } from "./text.js";

const MOST_SHOWN = 6;

function fate(model, isShort) {
  if (model.state !== "resident") return [model.state, model.state === "stopped" ? "neutral" : "accent"];
  if (!model.next) return ["stays", "neutral"];
  return isShort ? ["next to be evicted", "warning"] : ["first in line", "neutral"];
}

function onCpu({ on_cpu: bytes, bytes: whole, spilled }) {
  if (spilled)
    return html("p", "reason warning", `${size(bytes)} spilled to the CPU for want of room, and is slow there`);
  return bytes && bytes !== whole && html("p", "reason", `${size(bytes)} is on the CPU`);
}

function row(model, isShort) {
  const [word, tone] = fate(model, isShort);
  return html(
    "li",
    { "data-key": `${model.server} ${model.name}` },
    html(
      "div",
      "what",
      html("p", "", name(model.name), " ", details(model.server !== model.name && name(model.server))),
      html("p", "reason", html("b", `fate ${tone}`, word), " ", (model.next ? "for now, " : "") + model.reason),
      onCpu(model),
    ),
    html("span", "figure", model.state === "stopped" && model.bytes && "needs ", size(model.bytes)),
  );
}

function list(verdicts, isShort) {
  const rows = verdicts.map((model) => row(model, isShort));
  const isOrdinary = (model) => model.state === "resident" && !model.spilled;
  return fold(
    "models",
    rows,
    rows.filter((_, place) => place >= MOST_SHOWN && isOrdinary(verdicts[place])),
  );
}

export function modelsOn(gpu) {
  const isShort = gpu.contended || gpu.level === "critical" || gpu.level === "emergency";
  const none = gpu.pressure !== null && html("p", "quiet", "No listed model is here, so none can be evicted.");
  const content = gpu.models.length ? list(gpu.models, isShort) : none;
  const heading = html("h3", "", "What is evicted first, and why the rest stay");
  return content && html("div", { "data-key": "models" }, heading, content);
}

// Returns the entries of `unplaced` that are services which do not run. A vLLM that sleeps is stopped, but still runs.
export function stoppedServices({ unplaced, servers }) {
  const services = servers.filter(({ kind }) => kind === "service" || kind === "command").map((each) => each.name);
  return unplaced.filter((model) => model.state === "stopped" && services.includes(model.server));
}

export function otherModels(status) {
  const stopped = stoppedServices(status);
  const others = status.unplaced.filter((model) => !stopped.includes(model));
  return [
    stopped.length && panel("stopped", "Stopped services", list(stopped, false)),
    others.length && panel("other-models", "Other models", list(others, false)),
  ];
}
