// A list that shows only some of its rows until it is opened.

import { html } from "./dom.js";

function toggle({ currentTarget: button }) {
  button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") === "false");
}

// `rest` are those of the rows that are folded away, and `words` says what they are.
export function fold(className, rows, rest, words = `${rest.length} more`) {
  for (const row of rest) row.dataset.folded = "";
  const labels = [html("span", "when-closed", words), html("span", "when-open", "Show fewer")];
  const button = html("button", { type: "button", "aria-expanded": "false" }, labels);
  button.addEventListener("click", toggle);
  return html("div", "fold", html("ul", `rows ${className}`, rows), rest.length && button);
}
