// The browser's tab, which says "ok" only when nothing needs a look.

import { toneOf } from "./notices.js";
import { tally } from "./standing.js";
import { printable } from "./text.js";
import { waiters } from "./waiting.js";

const TONES = ["emergency", "critical", "warning", "accent"]; // Worst first.
const NOTICE_WORDS = {
  gate: "gate closed",
  bypassed: "gate bypassed",
  failed: "load failed",
  hanging: "load hangs",
  no_gpu: "load on the CPU",
  reload: "reload refused",
};

function noticeWord({ kind, server }, notices) {
  if (kind !== "down") return NOTICE_WORDS[kind] ?? kind;
  const count = notices.filter((each) => each.kind === "down").length;
  return count > 1 ? `${count} servers down` : `${server} down`;
}

// Returns the tab's words and tone. The worst comes first, since a tab shows only the start of its title.
export function verdict({ status, notices }) {
  const standings = tally(status.gpus);
  const waiting = waiters(status.gpus).length;
  const troubles = [
    ...standings.filter((each) => each.isTrouble),
    ...notices.map((notice) => ({ word: noticeWord(notice, notices), tone: toneOf(notice) })),
  ];
  if (waiting) troubles.push({ word: `${waiting} waiting`, tone: "accent" });
  if (status.paused_until) troubles.push({ word: "paused", tone: "warning" });
  troubles.sort((one, other) => TONES.indexOf(one.tone) - TONES.indexOf(other.tone));

  const told = troubles.length ? troubles : [standings[0] ?? { word: "no GPU", tone: "neutral" }];
  return { words: [...new Set(told.map((each) => each.word))].join(", "), tone: told[0].tone };
}

export function showInTab({ words, tone }) {
  const colour = getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`);
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="-4 -4 8 8"><circle r="3" fill="${colour}"/></svg>`;
  document.title = `${printable(words)} · vrammon`;
  document.getElementById("icon").href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
}
