// How a GPU is named, and the one word for how it stands.

import { html } from "./dom.js";

const VENDORS = { amd: "AMD", nvidia: "NVIDIA", intel: "Intel" };

// Worst first. Each has a sign, so that none rests on colour.
const STANDINGS = {
  emergency: { sign: "✖", tone: "emergency" },
  critical: { sign: "■", tone: "critical" },
  warning: { sign: "▲", tone: "warning" },
  lost: { sign: "⊘", tone: "critical" },
  unreadable: { sign: "?", tone: "warning" },
  unknown: { sign: "?", tone: "warning" },
  ok: { sign: "✓", tone: "ok" },
  asleep: { sign: "☾", tone: "neutral" },
};

export function standingOf(gpu) {
  const word = gpu.lost ? "lost" : gpu.state === "active" ? gpu.level : gpu.state;
  const rank = Object.keys(STANDINGS).indexOf(word);
  return { word, ...STANDINGS[word], rank, isTrouble: word !== "ok" && word !== "asleep" };
}

// Each standing that some GPU has, worst first, with how many have it.
export function tally(gpus) {
  const standings = gpus.map(standingOf);
  const groups = Object.keys(STANDINGS).map((word) => standings.filter((each) => each.word === word));
  return groups.filter((group) => group.length).map((group) => ({ ...group[0], count: group.length }));
}

export const badge = ({ tone, sign, word, count }) =>
  html("span", `level ${tone}`, [sign, count, word].filter(Boolean).join(" "));

function deviceOf({ ordinals, vendor }, namesVendor) {
  if (!ordinals?.length) return null;
  const numbers = ordinals.length > 1 ? `devices ${ordinals[0]}-${ordinals.at(-1)}` : `device ${ordinals[0]}`;
  return namesVendor ? `${VENDORS[vendor]} ${numbers}` : numbers;
}

// Gives each GPU its `device`. Each vendor numbers its own from 0, so the vendor is named where there are several.
export function withLabels(gpus) {
  const namesVendor = new Set(gpus.map((gpu) => gpu.vendor)).size > 1;
  return gpus.map((gpu) => ({ ...gpu, device: deviceOf(gpu, namesVendor) }));
}

export const anchor = (gpu) => `gpu-${gpu.id}`;

// Says which of the GPUs have these ids. With a single GPU there is nothing to say.
export function placeOf(ids, gpus) {
  if (ids.length > 1) return `on ${ids.length} GPUs`;
  const gpu = gpus.find((each) => each.id === ids[0]);
  if (!gpu) return ids[0];
  return gpus.length > 1 && html("a", { href: `#${anchor(gpu)}`, title: gpu.name }, gpu.device ?? gpu.id);
}
