// What is amiss or unusual beside the GPUs' memory, and what to do about it.

import { html, prose } from "./dom.js";
import { clock } from "./text.js";

function notice(tone, key, headline, ...explanation) {
  const attributes = { class: `notice ${tone}`, "data-key": key };
  return html("p", attributes, html("strong", "", headline), " ", explanation);
}

const plain = (tone, headline, explanation) => notice(tone, headline, headline, prose(explanation));

export const toneOf = ({ kind }) => (kind === "down" || kind === "gate" ? "critical" : "warning");

// A problem holds names, so its backticks stay as they are. What follows its first colon is the cause.
function worded(told) {
  const [headline] = told.problem.match(/^.*?(:(?= )|$)/s);
  const cause = told.problem.slice(headline.length).trim();
  return notice(toneOf(told), `${told.kind} ${told.server}`, headline, cause && `${cause} `, prose(told.remedy));
}

export function notices({ status, notices: told }) {
  const hasGpus = status.gpus.length > 0;
  return html(
    "div",
    { id: "notices" },
    !hasGpus &&
      plain("warning", "No GPU found.", "`vrammon doctor` says why, and `vrammon demo` shows a simulated one."),
    ["critical", "warning"].map((tone) => told.filter((each) => toneOf(each) === tone).map(worded)),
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
