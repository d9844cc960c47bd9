// Who waits for memory, at a gate or in the queue, and for what.

import { details, html, name, panel } from "./dom.js";
import { fold } from "./fold.js";
import { placeOf } from "./standing.js";
import { secondsBetween, size, span } from "./text.js";

const MOST_SHOWN = 3;

// Oldest first. One that could use several GPUs is listed under each of them, but waits once.
export function waiters(gpus) {
  const found = [];
  for (const gpu of gpus) {
    for (const waiter of gpu.waiting) {
      const same = found.find(
        (each) => each.who === waiter.who && each.since === waiter.since && !each.gpus.includes(gpu.id),
      );
      if (same) same.gpus.push(gpu.id);
      else found.push({ ...waiter, gpus: [gpu.id] });
    }
  }
  return found.sort((one, other) => Date.parse(one.since) - Date.parse(other.since));
}

function gateOf(waiter, servers) {
  const address = servers.find((server) => server.name === waiter.server)?.gate;
  return html("p", "reason", "at the gate of ", name(waiter.server), address && ` (${address})`);
}

function row(waiter, status) {
  return html(
    "li",
    { "data-key": `${waiter.since} ${waiter.who}` },
    html(
      "div",
      "what",
      html("p", "", html("b", "", name(waiter.who)), waiter.bytes && ` needs ${size(waiter.bytes)}`),
      html("p", "reason", waiter.reason),
      waiter.server && gateOf(waiter, status.servers),
      details(
        waiter.priority && `priority ${waiter.priority}`,
        `has waited ${span(secondsBetween(waiter.since, status.time))}`,
        waiter.until && `waits at most ${span(secondsBetween(status.time, waiter.until))} more`,
        placeOf(waiter.gpus, status.gpus),
      ),
    ),
  );
}

export function waiting(status) {
  const rows = waiters(status.gpus).map((waiter) => row(waiter, status));
  return rows.length && panel("waiting", "Waiting", fold("waiters", rows, rows.slice(MOST_SHOWN)));
}
