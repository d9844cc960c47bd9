// Keeps asking the daemon, and lays out its answer.

import { card } from "./card.js";
import { html } from "./dom.js";
import { otherModels } from "./models.js";
import { demo, notices, offline } from "./notices.js";
import { overview, summary, verdict } from "./overview.js";
import { patch } from "./patch.js";
import { servers } from "./servers.js";
import { latestFirst, timeline } from "./timeline.js";
import { waiting } from "./waiting.js";

const POLL_MS = 2000;
const DEMO_POLL_MS = 500; // its scenes are short
const PATIENCE_MS = 4000;

const byId = (id) => document.getElementById(id);
const show = (id, ...children) => patch(byId(id), children.filter(Boolean));

function showInTab({ words, tone }) {
  const colour = getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`);
  const dot = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="-4 -4 8 8"><circle r="3" fill="${colour}"/></svg>`;
  document.title = `${words} · vrammon`;
  byId("icon").href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
}

function draw(data) {
  const { status } = data;
  const events = latestFirst(data);
  show("header", html("h1", "", "vrammon"), summary(status.gpus));
  show(
    "main",
    demo(data),
    overview(status.gpus),
    notices(data),
    html("div", { id: "news" }, waiting(status), timeline(events, data)),
    html(
      "div",
      { id: "gpus" },
      status.gpus.map((gpu) => card(gpu, events, data)),
    ),
    html("div", { id: "rest" }, otherModels(status), servers(status)),
  );
}

async function ask() {
  try {
    const reply = await fetch("page/data.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return await reply.json();
  } catch {
    return null;
  }
}

let last = null;

async function poll() {
  const [data, isFirst] = [await ask(), !last];
  last = data ?? last;
  setTimeout(poll, data?.status.simulated ? DEMO_POLL_MS : POLL_MS);
  document.body.classList.toggle("stale", !data);
  show("offline", !data && offline(last));
  showInTab(data ? verdict(data.status.gpus) : { words: "not answering", tone: "neutral" });
  if (data) draw(data);
  if (data && isFirst) byId(location.hash.slice(1))?.scrollIntoView(); // the browser looked before it was drawn
}

poll();
