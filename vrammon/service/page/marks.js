// What kind of thing an event is, and its mark. The list and the chart show the same one.

import { svg } from "./dom.js";

const TRIANGLE = "M-5.5,-4.5h11L0,5.5Z";
const DOT = "M-2.5,0a2.5,2.5 0 1 0 5,0a2.5,2.5 0 1 0 -5,0Z";
const ALERT = "M0,-5.5v6.5M0,5v0.1";

// By a receipt's outcome, else by the event's name. Only a success is a filled triangle.
const KINDS = {
  freed: { word: "unloaded", tone: "ok", shape: TRIANGLE, isFilled: true },
  short: { word: "short", tone: "warning", shape: `${TRIANGLE}M-2.5,1h5` },
  no_effect: { word: "freed nothing", tone: "warning", shape: TRIANGLE },
  failed: { word: "failed", tone: "critical", shape: "M-4.5,-4.5l9,9m0,-9l-9,9" },
  dry_run: { word: "dry run", tone: "neutral", shape: "M0,-5.5L5.5,0L0,5.5L-5.5,0Z" },
  restored: { word: "restored", tone: "accent", shape: "M0,5.5v-11m-4.5,4.5L0,-5.5L4.5,-1" },
  spilled: { word: "spilled", tone: "warning", shape: ALERT },
  wait_expired: { word: "wait expired", tone: "warning", shape: ALERT },
  load_failed: { word: "load failed", tone: "critical", shape: ALERT },
  server_down: { word: "server down", tone: "critical", shape: ALERT },
  server_up: { word: "server up", tone: "ok", shape: "M-5,0.5L-1.5,4L5,-4" },
  daemon_started: { word: "started", tone: "neutral", shape: "M-3.5,-5L5,0L-3.5,5Z" },
  gpu_lost: { word: "GPU lost", tone: "critical", shape: ALERT },
};

export const isLevelChange = (event) => event.event === event.level;

export function kindOf(event) {
  const id = event.short ? "short" : (event.outcome ?? event.event);
  if (isLevelChange(event))
    return { id, word: id, tone: id === "unknown" ? "neutral" : id, shape: DOT, isFilled: true };
  const kind = { id, word: id, tone: "neutral", shape: ALERT, ...KINDS[id] };
  return id === "no_effect" && event.freed_bytes === null ? { ...kind, word: "effect unknown" } : kind;
}

export const shapeOf = (kind) => svg("path", { class: kind.isFilled ? "shape filled" : "shape", d: kind.shape });

export const icon = (kind) =>
  svg("svg", { class: `icon ${kind.tone}`, viewBox: "-8 -8 16 16", "aria-hidden": "true" }, shapeOf(kind));
