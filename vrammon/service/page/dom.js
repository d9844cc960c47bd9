// Builds nodes. Strings only ever become text nodes, so a model's name cannot become markup.

import { printable } from "./text.js";

const SVG = "http://www.w3.org/2000/svg";

export function setAttribute(node, name, value) {
  if (name === "style")
    node.style.cssText = value; // the Content-Security-Policy refuses it as an attribute
  else node.setAttribute(name, value);
}

// `attributes` may be just the class. Children may be nested in arrays, and those that are falsy are left out.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value || value === 0) setAttribute(node, name, printable(`${value}`));
  }
  const present = children.flat(Infinity).filter(Boolean);
  node.append(...present.map((child) => (typeof child === "string" ? printable(child) : child)));
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

// A name in a right-to-left script keeps its place in the row.
export const name = (text) => html("bdi", "", text);

// For vrammon's own sentences, which put commands in backticks. Never for one with a name in it.
export const prose = (text) => text.split("`").map((part, place) => (place % 2 ? html("code", "", part) : part));

// Each part is a node of its own, so that a selected one outlasts a change in the next.
export function details(...parts) {
  const nodes = parts.filter(Boolean).map((part) => html("span", "", part));
  return (
    nodes.length &&
    html(
      "small",
      "details",
      nodes.map((node, place) => [place && " · ", node]),
    )
  );
}

export const panel = (id, title, ...children) => html("section", { id }, html("h2", "", title), children);
