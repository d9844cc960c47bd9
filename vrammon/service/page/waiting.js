// Who waits for memory, at a gate or in the queue, and for what.

import { details, html, name, panel } from "./dom.js";
import { fold } from "./fold.js";
import { linkTo } from "./standing.js";
import { secondsBetween, size, span } from "./text.js";

const MOST_SHOWN = 3;

// Oldest first. One that could use several GPUs is listed under each of them, but waits once.
function waiters(gpus) {
  const found = [];
  for (const gpu of gpus) {
    for (const waiter of gpu.waiting) {
      const same = found.find(
        (each) => each.who === waiter.who && each.since === waiter.since && !each.gpus.includes(gpu),
      );
      if (same) same.gpus.push(gpu);
      else found.push({ ...waiter, gpus: [gpu] });
    }
  }
  return found.sort((one, other) => Date.parse(one.since) - Date.parse(other.since));
}

function row(waiter, status) {
  const where =
    waiter.gpus.length > 1 ? `on ${waiter.gpus.length} GPUs` : status.gpus.length > 1 && linkTo(waiter.gpus[0]);
  return html(
    "li",
    { "data-key": `${waiter.since} ${waiter.who}` },
    html(
      "div",
      "what",
      html("p", "", html("b", "", name(waiter.who)), waiter.bytes && ` needs ${size(waiter.bytes)}`),
      html("p", "reason", waiter.reason),
      details(`has waited ${span(secondsBetween(waiter.since, status.time))}`, where),
    ),
  );
}

export function waiting(status) {
  const rows = waiters(status.gpus).map((waiter) => row(waiter, status));
  return rows.length && panel("waiting", "Waiting for memory", fold("waiters", rows, rows.slice(MOST_SHOWN)));
}
