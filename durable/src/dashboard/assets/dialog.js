// The one dialog, and what all its forms have in common: focus, the keyboard, double clicks, and keeping what was typed.

import { messageOf } from "./api.js";
import { h, one } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ (one("dialog"));
/** What was typed in the forms that were closed without being sent. @type {Map<string, Values>} */
const drafts = new Map();
/** When the dialog last opened or closed. */
let changedAt = -Infinity;

/** @param {string} title @param {Content[]} content */
export function show(title, ...content) {
  const body = h("div", {}, h("h2", { id: "dialog-title" }, title), content);
  dialog.replaceChildren(body);
  if (!dialog.open) dialog.showModal();
  changedAt = performance.now();
  const fields = /** @type {HTMLInputElement[]} */ ([...body.querySelectorAll("input:not([type=checkbox]), textarea, pre, button")]);
  (fields.find((field) => field.required && !field.value) ?? fields.find((field) => field.matches("textarea")) ?? fields[0])?.focus();
  return body;
}

export function close() {
  dialog.close();
  changedAt = performance.now();
}

/** Whether this element is still in the open dialog. @param {Element} element */
export function isShown(element) {
  return dialog.open && dialog.contains(element);
}

/** @param {Content[]} more */
export function buttonRow(...more) {
  return h("p.buttons", {}, h("button", { type: "button", "data-do": "close" }, "Close"), more);
}

/** @param {string} text */
export function toast(text) {
  const said = h("span", {}, text);
  one("#toast").replaceChildren(said);
  setTimeout(() => said.remove(), 4000 + 40 * text.length);
}

/** @param {string} label @param {string} name @param {Record<string, string | number | boolean | undefined>} attributes */
export function input(label, name, attributes = {}) {
  return h("label", {}, label, h("input", { name, autocomplete: "off", ...attributes }));
}

/** @param {string} label @param {string} value */
export function jsonInput(label, value) {
  return h("label", {}, label, h("textarea", { name: "json", required: true, rows: 4, spellcheck: "false" }, value));
}

/** @param {string} label @param {string} name */
export function checkbox(label, name) {
  return h("label.choice", {}, h("input", { type: "checkbox", name }), label);
}

/** The fields that are filled in. A checkbox gives true. @param {HTMLFormElement} form @returns {Values} */
export function valuesOf(form) {
  const fields = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name]")]);
  const values = fields.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]);
  return Object.fromEntries(values.filter(([, value]) => value));
}

/**
 * Shows a form, and calls `send` when it is submitted. If that throws, the form stays as it is, with the message. If it returns a
 * function, that is called once the dialog has closed. Otherwise the form stays open.
 * @param {{ title: string, verb: string, content: Content, isDanger?: boolean }} look
 * @param {(values: Values) => Promise<(() => void) | void>} send
 */
export function ask({ title, verb, content, isDanger }, send) {
  const problem = h("p.error", { role: "alert" });
  const go = h(isDanger ? "button.primary.danger" : "button.primary", {}, verb);
  const form = /** @type {HTMLFormElement} */ (h("form", {}, content, input("Why (for the record)", "reason"), problem, buttonRow(go)));
  const name = JSON.stringify([title, valuesOf(form)]);
  for (const [field, value] of Object.entries(drafts.get(name) ?? {})) {
    if (typeof value === "string") /** @type {HTMLInputElement} */ (form.querySelector(`[name=${field}]`)).value = value;
  }
  /** @param {unknown} error */
  const report = (error) => void (isShown(form) ? (problem.textContent = messageOf(error)) : error && toast(`${title}: ${messageOf(error)}`));
  form.addEventListener("input", () => drafts.set(name, valuesOf(form)));
  form.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (go.ariaDisabled) return;
    go.ariaDisabled = "true";
    report("");
    try {
      const afterwards = await send(valuesOf(form));
      if (afterwards) {
        drafts.delete(name);
        if (isShown(form)) close();
        afterwards();
      }
    } catch (error) {
      report(error);
    }
    go.ariaDisabled = null;
  });
  show(title, form);
  return { form, go, report };
}

// The second click of a double click would land on whatever the first has put under the pointer, and a held key would do the same.
for (const type of /** @type {const} */ (["mousedown", "click"])) {
  addEventListener(type, (event) => {
    const isOnButton = event.target instanceof Element && event.target.closest("button:not(.row)");
    if (event.detail < 2 || !(isOnButton || performance.now() - changedAt < 500)) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  }, { capture: true });
}
addEventListener("keydown", (event) => event.key === "Enter" && event.repeat && !(event.target instanceof HTMLTextAreaElement) && event.preventDefault());
// The browser gives the focus back to the button that opened the dialog, unless that has gone meanwhile.
dialog.addEventListener("close", () => document.activeElement === document.body && one("main").focus({ preventScroll: true }));
