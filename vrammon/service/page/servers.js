// The servers, with their addresses and their gates'.

import { details, html, name, panel } from "./dom.js";

function row(server) {
  const [word, tone] = server.up
    ? ["up", "ok"]
    : server.up === null
      ? ["no answer yet", "neutral"]
      : ["down", "critical"];
  return html(
    "li",
    { "data-key": server.name },
    html("div", "what", html("p", "", name(server.name)), details(server.url, server.gate && `gate ${server.gate}`)),
    html("small", `figure ${tone}`, word),
  );
}

export const servers = (status) =>
  status.servers.length && panel("servers", "Servers", html("ul", "rows", status.servers.map(row)));
