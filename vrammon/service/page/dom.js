// Builds nodes. Strings only ever become text nodes, so a model's name cannot become markup.

const SVG = "http://www.w3.org/2000/svg";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const html = (tag, className, ...children) =>
  fill(document.createElement(tag), className ? { class: className } : {}, children);

export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

export function size(bytes) {
  if (bytes === null) return "unknown";
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.floor(bytes / 2 ** 20)} MiB`;
}

export const percent = (ratio) => `${Math.round(ratio * 100)}%`;
