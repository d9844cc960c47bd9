// What is amiss or unusual beside the GPUs' memory, and what to do about it.

import { html, name, prose } from "./dom.js";
import { clock } from "./text.js";

function notice(tone, key, headline, ...explanation) {
  const attributes = { class: `notice ${tone}`, "data-key": key };
  return html("p", attributes, html("strong", "", headline), " ", explanation);
}

const plain = (tone, headline, explanation) => notice(tone, headline, headline, prose(explanation));

function ofServer(server, remedyIfDown) {
  const [who, where] = [name(server.name), server.url && [" at ", html("code", "", server.url)]];
  const afterFailure = server.gate
    ? "Send its clients through its gate, or see `vrammon doctor`."
    : "A gate would make room first: see `vrammon doctor`.";
  return [
    server.up === false &&
      notice(
        "critical",
        `down ${server.name}`,
        ["Server ", who, " is down", where, ":"],
        `${server.cause}. `,
        "vrammon cannot see what it has loaded. ",
        prose(remedyIfDown),
      ),
    server.gate_cause &&
      notice(
        "critical",
        `gate ${server.name}`,
        ["The gate of ", who, server.gate ? " is partly closed:" : " is closed:"],
        `${server.gate_cause}. `,
        "Clients that use it cannot reach the server. Stop whatever has that address, or give the gate another.",
      ),
    server.failed_loads.length &&
      notice(
        "warning",
        `failed ${server.name}`,
        [server.failed_loads.map((model, place) => [place && ", ", name(model)]), " failed to load on ", who, "."],
        prose(afterFailure),
      ),
  ];
}

export function notices({ status, server_down_remedy: remedy }) {
  const hasGpus = status.gpus.length > 0;
  return html(
    "div",
    { id: "notices" },
    !hasGpus &&
      plain("warning", "No GPU found.", "`vrammon doctor` says why, and `vrammon demo` shows a simulated one."),
    status.servers.map((server) => ofServer(server, remedy)),
    status.paused_until &&
      plain(
        "warning",
        `Paused until ${clock(status.paused_until)}.`,
        "Gates make no room, and nothing is evicted unasked unless it is an emergency or host RAM runs out. " +
          "`vrammon resume` ends the pause.",
      ),
    status.dry_run && plain("neutral", "This is a dry run.", "Evictions are reported, but nothing is unloaded."),
    hasGpus &&
      !status.servers.length &&
      plain("neutral", "No servers are configured,", "so vrammon only watches. `vrammon setup` finds them."),
  );
}

export function demo({ status, caption }) {
  const label = html("small", "", "This machine is simulated. The daemon and its decisions are real.");
  return status.simulated && html("div", { id: "demo" }, html("p", { id: "caption", role: "status" }, caption), label);
}

// `last` is the latest answer, if there has been one.
export function offline(last) {
  const since = last ? `What is below is from ${clock(last.status.time)}` : "";
  if (last?.status.simulated) {
    const again = "`vrammon demo --keep` or `make demo ARGS=--keep` keeps it running, at a new address.";
    return plain("neutral", "The demo has ended.", `${since}. ${again}`);
  }
  return plain("critical", "The daemon is not answering.", since && `${since}, and is out of date.`);
}
