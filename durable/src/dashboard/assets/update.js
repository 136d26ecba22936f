// Bringing the page up to date by changing only what differs, so that focus, selection and typing survive.

import { nodes, set } from "./dom.js";

/** The fields that the user has changed, and has not submitted since. @type {WeakSet<EventTarget>} */
const edited = new WeakSet();
addEventListener("input", ({ target }) => target && edited.add(target));
addEventListener("submit", ({ target }) => [.../** @type {HTMLFormElement} */ (target).elements].forEach((field) => edited.delete(field)));

/** Nodes are reused only for others with the same identity. @param {Node} node */
function identity(node) {
  if (!(node instanceof Element)) return node.nodeName;
  return `${node.nodeName} ${node.getAttribute("data-key") ?? node.getAttribute("name") ?? (node.matches("button") ? "" : (node.classList[0] ?? ""))}`;
}

/** @param {Node} old @param {Node} fresh @param {Element | null} anchor @returns {boolean} */
function patch(old, fresh, anchor) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return false;
  }
  const differs = ["value", "checked"].some((name) => old.getAttribute(name) !== fresh.getAttribute(name));
  if (differs && old instanceof HTMLInputElement && fresh instanceof HTMLInputElement && !edited.has(old)) {
    [old.value, old.checked] = [fresh.value, fresh.checked];
  }
  const choice = fresh instanceof HTMLSelectElement ? fresh.value : null;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) set(old, name, value);
  const isHeld = update(old, [...fresh.childNodes], anchor);
  if (old instanceof HTMLSelectElement && choice !== null && !edited.has(old) && document.activeElement !== old) old.value = choice;
  return isHeld;
}

/**
 * Gives `parent` this content. If there is an `anchor`, nothing comes or goes before that element, or in any table. What should have
 * gone is faded instead. Returns whether anything was held back in that way.
 * @param {Element} parent @param {Content} content @param {Element | null} anchor
 */
export function update(parent, content, anchor = null) {
  const old = [...parent.childNodes];
  const unused = Map.groupBy(old, identity);
  const wanted = nodes(content).map((fresh) => ({ fresh, node: unused.get(identity(fresh))?.shift() }));
  const isTable = anchor !== null && parent.matches("tbody");
  const fixed = isTable ? old : old.slice(0, old.findIndex((node) => node.contains(anchor)) + 1);
  const isFixed = new Set(fixed);

  let isHeld = false;
  for (const { fresh, node } of wanted) if (node && patch(node, fresh, anchor)) isHeld = true;
  for (const node of [...unused.values()].flat()) {
    if (!isFixed.has(node)) node.remove();
    else if (node instanceof Element) node.classList.add("gone");
    isHeld ||= isFixed.has(node);
  }
  const lastFixed = isTable ? Infinity : wanted.findLastIndex(({ node }) => node && isFixed.has(node));
  let next = fixed.length ? fixed[fixed.length - 1].nextSibling : parent.firstChild;
  for (const [place, { fresh, node }] of wanted.entries()) {
    if (node && isFixed.has(node)) continue;
    if (!node && place < lastFixed) isHeld = true;
    else if (node && node === next) next = node.nextSibling;
    else parent.insertBefore(node ?? fresh, next);
  }
  return isHeld;
}
