// Keeps asking the daemon, and lays out its answer.

import { card } from "./card.js";
import { html } from "./dom.js";
import { loading, recentLoads } from "./loads.js";
import { otherModels } from "./models.js";
import { demo, notices, offline } from "./notices.js";
import { overview, summary } from "./overview.js";
import { patch } from "./patch.js";
import { servers } from "./servers.js";
import { withLabels } from "./standing.js";
import { showInTab, verdict } from "./tab.js";
import { latestFirst, timeline } from "./timeline.js";
import { waiting } from "./waiting.js";

const POLL_MS = 2000;
const DEMO_POLL_MS = 500; // its scenes are short
const PATIENCE_MS = 4000;

const byId = (id) => document.getElementById(id);
const show = (id, ...children) => patch(byId(id), children.filter(Boolean));

function draw(data) {
  const status = { ...data.status, gpus: withLabels(data.status.gpus) };
  const events = latestFirst(data);
  const loads = recentLoads(data.loads, status);
  const hasOneGpu = status.gpus.length === 1; // A wide window then has room for the loads under the card.
  show("header", html("h1", "", "vrammon"), summary(status.gpus));
  show(
    "main",
    demo(data),
    overview(status.gpus),
    notices(data),
    html("div", { id: "news" }, waiting(status), loading(status), timeline(events, status, data.older)),
    html(
      "div",
      { id: "gpus" },
      status.gpus.map((gpu) => card(gpu, events, data)),
      hasOneGpu && loads,
    ),
    html("div", { id: "rest" }, !hasOneGpu && loads, otherModels(status), servers(status)),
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
  const data = await ask();
  const isFirst = !last;
  last = data ?? last;
  setTimeout(poll, data?.status.simulated ? DEMO_POLL_MS : POLL_MS);
  document.body.classList.toggle("stale", !data);
  show("offline", !data && offline(last));
  showInTab(data ? verdict(data) : { words: "not answering", tone: "neutral" });
  if (data) draw(data);
  if (data && isFirst) byId(location.hash.slice(1))?.scrollIntoView(); // the browser looked before it was drawn
}

poll();
