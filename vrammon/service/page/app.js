// Asks the daemon every two seconds, and draws its answer.

import { chart } from "./chart.js";
import { html, percent, size } from "./dom.js";

const POLL_MS = 2000;
const PATIENCE_MS = 4000;
const MOST_HOLDERS = 6;
const MOST_RECEIPTS = 10;
const LIMITS = { vram: "VRAM", gtt: "the GTT size", host: "free host RAM" };
const SIGNS = { ok: "✓", warning: "▲", critical: "■", emergency: "✖", unknown: "?" }; // a level never rests on colour
const OUTCOMES = { no_effect: "freed nothing", failed: "failed", dry_run: "dry run" };

const byId = (id) => document.getElementById(id);
const sum = (holders) => holders.reduce((total, holder) => total + (holder.bytes ?? 0), 0);

function headline(gpu) {
  if (gpu.pressure === null) return html("p", "headline", html("strong", "", "Unknown"), ` because ${gpu.cause}`);
  const limit = gpu.limit ? `, limited by ${LIMITS[gpu.limit]}` : "";
  return html("p", "headline", html("strong", "", size(gpu.available)), ` available${limit}`);
}

function counters(gpu) {
  const pool = (name, { used, size: total }) => `${name} ${size(used)} of ${size(total)}`;
  const parts = [
    gpu.pressure !== null && `pressure ${percent(gpu.pressure)}`,
    gpu.vram && pool(gpu.unified ? "carve-out" : "VRAM", gpu.vram),
    gpu.gtt && gpu.unified && pool("GTT", gpu.gtt),
    gpu.combined !== null && `combined ${percent(gpu.combined)}`,
  ];
  return html("p", "quiet", parts.filter(Boolean).join(" · "));
}

function holders(gpu) {
  const rest = gpu.holders.slice(MOST_HOLDERS);
  const origin = (holder) => [holder.server, holder.pid && `pid ${holder.pid}`, holder.unit, holder.container];
  const parts = [
    ...gpu.holders.slice(0, MOST_HOLDERS).map((holder, place) => ({
      ...holder,
      mark: `${place + 1}`,
      look: `holder${place}`,
      origin: origin(holder).filter(Boolean).join(", "),
    })),
    rest.length && { name: `${rest.length} more`, bytes: sum(rest), mark: "+", look: "others" },
    gpu.unowned >= 2 ** 20 && { name: "no known process", bytes: gpu.unowned, mark: "?", look: "unowned" },
    gpu.available !== null && { name: "available", bytes: gpu.available, mark: "", look: "free" },
  ].filter(Boolean);
  if (!parts.length) return null;
  const segments = parts.map((part) => {
    const segment = html("span", part.look, part.bytes / sum(parts) > 0.04 && part.mark);
    segment.style.flexGrow = (1000 * (part.bytes ?? 0)) / sum(parts);
    segment.title = `${part.name}: ${size(part.bytes)}`;
    return segment;
  });
  const rows = parts.map((part) =>
    html(
      "li",
      "",
      html("span", `key ${part.look}`, part.mark),
      html("span", "name", `${part.name} `, part.origin && html("small", "", part.origin)),
      html("span", "figure", size(part.bytes)),
    ),
  );
  return html("div", "", html("h3", "", "Who holds it"), html("div", "stack", segments), html("ul", "rows holders", rows));
}

function models(title, verdicts) {
  const rows = verdicts.map((model) =>
    html(
      "li",
      "",
      html("span", model.next ? "fate next" : "fate", model.next ? "next to go" : "stays"),
      html(
        "span",
        "name",
        `${model.name} `,
        html("small", "", model.server),
        html("span", "reason", (model.next ? "for now, " : "") + model.reason),
      ),
      html("span", "figure", size(model.bytes)),
    ),
  );
  const list = rows.length ? html("ul", "rows models", rows) : html("p", "quiet", "No listed model is here, so none can go.");
  return html("div", "", html("h3", "", title), list);
}

function gpuCard(gpu, { status, receipts, trend, interval }) {
  const level = (gpu.state === "active" ? gpu.level : gpu.state) + (gpu.contended ? ", contended" : "");
  const facts = [gpu.id, gpu.gfx, gpu.unified && "unified memory"].filter(Boolean).join(" · ");
  const evictions = receipts
    .filter((receipt) => receipt.gpu === gpu.id)
    .map(({ time, model }) => ({ model, age: (Date.parse(status.time) - Date.parse(time)) / 1000 }));
  const width = byId("gpus").clientWidth - 34;
  return html(
    "section",
    "gpu",
    html(
      "div",
      "title",
      html("h2", "", gpu.name + (status.simulated ? " (simulated) " : " "), html("small", "", facts)),
      html("span", `level ${gpu.level}`, `${SIGNS[gpu.level]} ${level}`),
    ),
    headline(gpu),
    counters(gpu),
    chart({ gpu, points: trend[gpu.id] ?? [], evictions, interval, width }),
    html("div", "columns", holders(gpu), models("What goes, and why the rest stay", gpu.models)),
  );
}

function outcome({ outcome, freed_bytes: freed }) {
  if (outcome === "no_effect" && freed === null) return "effect unknown";
  return OUTCOMES[outcome] ?? `freed ${size(freed)}`;
}

function receiptList(receipts) {
  const rows = receipts
    .slice(-MOST_RECEIPTS)
    .reverse()
    .map((receipt) =>
      html(
        "li",
        "",
        html(
          "span",
          "name",
          `${receipt.model} `,
          html("small", "", `${receipt.server}, ${receipt.gpu}, ${new Date(receipt.time).toLocaleString()}`),
          html("span", "reason", receipt.reason + (receipt.expected_bytes ? `; ${size(receipt.expected_bytes)} expected` : "")),
        ),
        html("span", "figure", outcome(receipt)),
      ),
    );
  const list = rows.length ? html("ul", "rows receipts", rows) : html("p", "quiet", "None so far.");
  return html("section", "", html("h3", "", "Recent evictions (▼ in the chart)"), list);
}

function draw(data) {
  const { status } = data;
  const notices = [
    status.simulated && "This machine is simulated. The daemon and its decisions are real.",
    status.dry_run && "This is a dry run: evictions are reported, but nothing is unloaded.",
    !status.gpus.length && "No GPU found. “vrammon doctor” says why, and “vrammon demo” shows a simulated one.",
    ...status.servers.map((server) => server.up === false && `Server ${server.name} is down: ${server.cause}.`),
  ];
  const names = status.servers.map((server) => server.name).join(", ");
  byId("servers").textContent = names ? `Servers: ${names}` : "No servers are configured, so it only watches.";
  byId("notices").replaceChildren(...notices.filter(Boolean).map((words) => html("p", "notice", words)));
  byId("gpus").replaceChildren(...status.gpus.map((gpu) => gpuCard(gpu, data)));
  const unplaced = status.unplaced.length ? [html("section", "", models("Other models", status.unplaced))] : [];
  byId("rest").replaceChildren(...unplaced, receiptList(data.receipts));
}

let answeredAt = null;

async function poll() {
  let data = null;
  try {
    const reply = await fetch("page/data.json", { signal: AbortSignal.timeout(PATIENCE_MS) });
    data = await reply.json();
    answeredAt = new Date();
  } catch {
    const since = answeredAt ? ` What is below is from ${answeredAt.toLocaleTimeString()}, and is out of date.` : "";
    byId("offline").textContent = `The daemon is not answering.${since}`;
  }
  setTimeout(poll, POLL_MS);
  byId("offline").hidden = data !== null;
  document.body.classList.toggle("stale", data === null);
  if (data) draw(data);
}

poll();
