// Builds elements. Text only ever becomes text nodes, and the page's policy forbids parsing any as HTML.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Only what differs is touched, so that a selection, the focus and a click under way outlast an update.
function patch(old, wanted) {
  const children = [...wanted.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, at) => {
    const current = old.childNodes[at];
    if (!current) old.append(child);
    else if (current.isEqualNode(child)) return;
    else if (current.nodeName !== child.nodeName || !child.attributes) current.replaceWith(child);
    else {
      for (const name of current.getAttributeNames()) if (!child.hasAttribute(name)) current.removeAttribute(name);
      for (const { name, value } of child.attributes) current.setAttribute(name, value);
      patch(current, child);
    }
  });
}

export const show = (id, ...children) => patch(document.getElementById(id), h("div", {}, children));
