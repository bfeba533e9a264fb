// Views describe what should be there, and `patch` touches only what differs. So focus, selection
// and scrolling outlast an update. Strings only ever become text: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";
const DECEPTIVE = /[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const shown = new WeakMap();

/** Describes an element, as in `h("a.button", {href}, ...children)`. Null and false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = children[0]?.constructor === Object && !(children[0].tag && children[0].props);
  const { key = selector, ...props } = hasProps ? children.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, key: `${tag} ${key}`, props, children };
}

export function patch(parent, children) {
  const wanted = withKeys(children);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = shown.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let place = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(parent, child);
    const before = shown.get(node)?.props ?? {};
    shown.set(node, { key, props: child.props });
    if (child.tag) update(node, before, child);
    else if (node.data !== child.text) node.data = child.text;
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    child.props?.after?.(node);
  }
}

/** Returns the children by key. Those without one are told apart by selector and then by order. */
function withKeys(children) {
  const [keyed, counts] = [new Map(), new Map()];
  for (const given of [children].flat(Infinity)) {
    if (given == null || given === false || given === "") continue;
    const child = typeof given === "object" ? given : { key: "", text: plain(String(given)) };
    counts.set(child.key, (counts.get(child.key) ?? 0) + 1);
    keyed.set(`${counts.get(child.key)} ${child.key}`, child);
  }
  return keyed;
}

/** Escapes the control characters that could hide text or reverse its direction. */
function plain(text) {
  return text.replace(DECEPTIVE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

function create(parent, { tag }) {
  if (!tag) return document.createTextNode("");
  const isDrawn = tag === "svg" || parent.namespaceURI === SVG;
  return isDrawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(element, before, { props, children }) {
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") restyle(element, before.style, value);
    else if (name === "after" || value === before[name]) continue;
    else if (name === "value") setValue(element, value);
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  patch(element, children);
}

// Sets one property at a time, since the content security policy forbids the style attribute.
function restyle(element, before = {}, style = {}) {
  for (const name of Object.keys({ ...before, ...style })) {
    if (style[name] !== before[name]) element.style.setProperty(name, style[name] ?? "");
  }
}

function setValue(input, value) {
  if (input.value !== String(value ?? "")) input.value = value ?? "";
}
