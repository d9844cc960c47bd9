// Brings the page up to date by changing only what differs, so that the selection, the focus and the scroll stay.

import { setAttribute } from "./dom.js";

const SET_BY_THE_READER = "aria-expanded";

// A node is the same one as before if its tag, its key or first class, and its place among such nodes are.
function byIdentity(nodes) {
  const seen = new Map();
  return new Map(
    [...nodes].map((node) => {
      const kind = `${node.nodeName} ${node.dataset?.key ?? (node.id || node.classList?.[0])}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${seen.get(kind)} ${kind}`, node];
    }),
  );
}

function isInUse(node) {
  const selection = getSelection();
  return node.contains(document.activeElement) || (!selection.isCollapsed && selection.containsNode(node, true));
}

function update(node, fresh) {
  if (node.isEqualNode(fresh)) return node;
  if (node.nodeType === Node.TEXT_NODE) return Object.assign(node, { data: fresh.data });
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === node.getAttribute(name) || name === SET_BY_THE_READER) continue;
    if (value === null) node.removeAttribute(name);
    else if (name !== "data-folded" || !isInUse(node)) setAttribute(node, name, value);
  }
  patch(node, fresh.childNodes);
  return node;
}

export function patch(parent, children) {
  const [before, after] = [byIdentity(parent.childNodes), byIdentity(children)];
  for (const [identity, node] of before) if (!after.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, fresh] of after) {
    const node = before.has(identity) ? update(before.get(identity), fresh) : fresh;
    // A node that is moved loses the selection and the focus, so the others move around one that is in use.
    if (node === next || (node.parentNode === parent && isInUse(node) && follows(node, next))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const follows = (node, other) => other?.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;
