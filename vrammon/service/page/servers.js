// The servers, with their addresses and their gates'.

import { details, html, name, panel } from "./dom.js";
import { stoppedServices } from "./models.js";

// A service counts as up while vrammon can ask whether it runs, so its own state is looked up.
function stateOf(server, status) {
  const isOwn = (each) => each.server === server.name;
  if (server.up === null) return { word: "no answer yet", tone: "neutral" };
  if (!server.up) return { word: "down", tone: "critical" };
  if (status.loading.some((load) => load.is_start && isOwn(load))) return { word: "starting", tone: "accent" };
  if (stoppedServices(status).some(isOwn)) return { word: "stopped", tone: "neutral" };
  return { word: "up", tone: "ok" };
}

function row(server, status) {
  const { word, tone } = stateOf(server, status);
  return html(
    "li",
    { "data-key": server.name },
    html("div", "what", html("p", "", name(server.name)), details(server.url, server.gate && `gate ${server.gate}`)),
    html("small", `figure ${tone}`, word),
  );
}

export function servers(status) {
  const rows = status.servers.map((server) => row(server, status));
  return rows.length && panel("servers", "Servers", html("ul", "rows", rows));
}
