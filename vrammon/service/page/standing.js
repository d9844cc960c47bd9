// How a GPU is named, and the one word for how it stands.

import { html } from "./dom.js";

// Worst first. Each has a sign, so that none rests on colour.
const STANDINGS = {
  emergency: { sign: "✖", tone: "emergency" },
  critical: { sign: "■", tone: "critical" },
  warning: { sign: "▲", tone: "warning" },
  gone: { sign: "⊘", tone: "critical" },
  unreadable: { sign: "?", tone: "warning" },
  unknown: { sign: "?", tone: "warning" },
  ok: { sign: "✓", tone: "ok" },
  asleep: { sign: "☾", tone: "neutral" },
};

export function standingOf(gpu) {
  const word = gpu.lost ? "gone" : gpu.state === "active" ? gpu.level : gpu.state;
  return { word, ...STANDINGS[word], isTrouble: word !== "ok" && word !== "asleep" };
}

// Each standing that some GPU has, worst first, with how many have it.
export function tally(gpus) {
  const standings = gpus.map(standingOf);
  const groups = Object.keys(STANDINGS).map((word) => standings.filter((each) => each.word === word));
  return groups.filter((group) => group.length).map((group) => ({ ...group[0], count: group.length }));
}

export const badge = ({ tone, sign, word, count }) =>
  html("span", `level ${tone}`, [sign, count, word].filter(Boolean).join(" "));

export function device({ ordinals }) {
  if (!ordinals?.length) return null;
  return ordinals.length > 1 ? `devices ${ordinals[0]}-${ordinals.at(-1)}` : `device ${ordinals[0]}`;
}

export const anchor = (gpu) => `gpu-${gpu.id}`;

export const linkTo = (gpu) => html("a", { href: `#${anchor(gpu)}`, title: gpu.name }, device(gpu) ?? gpu.id);
