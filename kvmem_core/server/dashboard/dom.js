// Building and updating the page. Agent ids and reasons come from callers, so they only ever
// become text nodes.

export const find = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export function withData(node, data) {
  Object.assign(node.dataset, data);
  return node;
}

// Isolated, so that a right-to-left name does not reorder what stands around it.
export const name = (text) => element("bdi", "", text);

// Makes `children` the content of `parent`. It keeps the nodes that are there, matched by their
// data-key or else by position, since replacing or moving one would end a selection in it.
export function update(parent, ...children) {
  const keyOf = (node, index) => node.dataset?.key ?? `${index} ${node.nodeName}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const nodes = [...element("div", "", ...children).childNodes].map((wanted, index) => {
    const node = old.get(keyOf(wanted, index));
    old.delete(keyOf(wanted, index));
    return node ? patched(node, wanted) : wanted;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    const ahead = next?.compareDocumentPosition(node) === Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || (ahead && inUse(node))) next = node.nextSibling; // the others move
    else parent.insertBefore(node, next);
  }
}

function patched(node, wanted) {
  if (node.isEqualNode(wanted)) return node;
  if (node instanceof Text) {
    node.data = wanted.data;
    return node;
  }
  for (const property of ["className", "title", "disabled"]) node[property] = wanted[property];
  node.style.width = wanted.style.width;
  update(withData(node, wanted.dataset), ...wanted.childNodes);
  return node;
}

function inUse(node) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
  return selected || node.contains(document.activeElement);
}
