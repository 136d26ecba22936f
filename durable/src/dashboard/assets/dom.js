// Making elements. Text only ever becomes a text node, so nothing that is stored can become markup.

const SVG = new Set(["svg", "rect", "path", "line", "title"]);

/**
 * @param {string} tag The tag's name and any classes, as in `a.quiet`.
 * @param {Record<string, string | number | boolean | null | undefined>} attributes
 * @param {Content[]} content
 * @returns {HTMLElement | SVGElement}
 */
export function h(tag, attributes = {}, ...content) {
  const [name, ...classes] = tag.split(".");
  const element = SVG.has(name) ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (value !== false && value != null) set(element, key, value === true ? "" : String(value));
  }
  for (const node of nodes(content)) element.append(node);
  return element;
}

/**
 * Sets an attribute. The Content Security Policy forbids `style` attributes, so a style is set through the CSSOM.
 * @param {Element} element @param {string} name @param {string} value
 */
export function set(element, name, value) {
  if (name === "style" && element instanceof HTMLElement) element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** @param {Content} content @returns {Node[]} */
export function nodes(content) {
  if (Array.isArray(content)) return content.flatMap(nodes);
  if (content === false || content == null) return [];
  return [content instanceof Node ? content : document.createTextNode(String(content))];
}

/** @param {string} selector @returns {HTMLElement} */
export function one(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** @param {string} heading @param {Content[]} content */
export function card(heading, ...content) {
  return h("section.card", { "data-key": heading }, h("h2", {}, heading), content);
}

/** A button that `main.js` handles by its `do`. @param {string} label @param {Params} data @param {string} kind */
export function button(label, data, kind = "") {
  const attributes = Object.entries(data).map(([key, it]) => ["data-" + key, it]);
  // It stays focusable when it is disabled, so that the keyboard can reach the reason too.
  const refusal = data.refusal && { "aria-disabled": "true", title: `Not possible: ${data.refusal}` };
  return h("button" + kind, { type: "button", ...Object.fromEntries(attributes), ...(refusal || {}) }, label);
}

/** @param {string} title @param {Content[]} beside */
export function heading(title, ...beside) {
  return h("div.heading", {}, h("h1", {}, title), beside);
}

/**
 * Builds a table. A `>` before a heading aligns that column to the right, as for numbers.
 * @template T
 * @param {string[]} headings @param {T[]} items @param {(item: T) => string} key @param {(item: T) => Content[]} cells
 * @param {string} empty
 */
export function table(headings, items, key, cells, empty = "") {
  if (!items.length) return h("p.empty", {}, empty);
  /** @param {number} column */
  const kind = (column) => (headings[column].startsWith(">") ? ".number" : "");
  const head = h("tr", {}, headings.map((text, column) => h("th" + kind(column), { scope: "col" }, text.replace(">", ""))));
  const rows = items.map((item) => h("tr", { "data-key": key(item) }, cells(item).map((cell, at) => h("td" + kind(at), {}, cell))));
  return h("div.scrolls", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, rows)));
}
