// The dialogs: actions, payloads and the list of keys.

import { address, href, post, request } from "./api.js";
import { h, one } from "./dom.js";
import { indent } from "./format.js";
import { Preview } from "./preview.js";

const LONGEST_SHOWN = 200_000;

/** @type {Record<string, string>} */
const EFFECTS = {
  resume: "A worker makes a pass over it now. A sleep or a backoff still runs to its end.",
  retry: "What has failed is tried again. Every step that succeeded keeps its result.",
  supply: "The value is recorded as the step's result, and the run goes on without running that step.",
  fork: "A new run repeats the step and those that depend on it, with new idempotency keys. If this run is unfinished, it is terminated.",
  signal: "The signal is kept until the workflow receives it.",
  request: "The request is kept until the workflow accepts it, and its answer is shown here.",
  cancel: "Its waits end with a cancellation, steps under way finish, and its compensations run.",
  terminate: "It stops at once, with its children. Nothing is compensated, and this cannot be undone.",
  delete: "It is terminated if need be, and deleted with all its data. This cannot be undone.",
  pause: "Runs that are under way go on, and no more begin until it is unpaused.",
  unpause: "Runs begin again.",
  trigger: "An extra run starts now.",
};

const dialog = /** @type {HTMLDialogElement} */ (one("dialog"));

/** @param {string} title @param {Content[]} content */
function show(title, ...content) {
  dialog.replaceChildren(h("div", {}, h("h2", { id: "dialog-title" }, title), content));
  if (!dialog.open) dialog.showModal();
}

/** @param {Content[]} more */
function buttonRow(...more) {
  return h("p.buttons", {}, h("button", { type: "button", "data-do": "close" }, "Close"), more);
}

/** @param {string} text */
function toast(text) {
  const said = h("span", {}, text);
  one("#toast").replaceChildren(said);
  setTimeout(() => said.remove(), 4000);
}

/**
 * Asks the user to confirm an action, and then sends it. The dialog stays open if the server refuses.
 * @param {string} path @param {Params & { action: string }} body @param {string} subject @param {Content} fields
 * @param {() => void} refresh
 */
function confirmAction(path, body, subject, fields, refresh) {
  const verb = body.action[0].toUpperCase() + body.action.slice(1);
  const problem = h("p.error", { role: "alert" });
  const go = h(["terminate", "delete"].includes(body.action) ? "button.primary.danger" : "button.primary", {}, verb);
  const preview = ["retry", "supply", "fork"].includes(body.action) ? new Preview() : null;
  const form = /** @type {HTMLFormElement} */ (h("form", {}, h("p", {}, EFFECTS[body.action]), fields, preview?.element, problem, buttonRow(go)));
  const filledIn = () => {
    const typed = [...new FormData(form)].filter(([, value]) => value !== "");
    return { ...body, ...Object.fromEntries(typed.map(([name, value]) => [name, name === "even_if_compensated" || String(value)])) };
  };
  /** @param {unknown} error */
  const report = (error) => void (problem.textContent = error instanceof Error ? error.message : String(error));
  const updatePreview = () => preview?.update(filledIn()).then(() => report(""), report);
  form.addEventListener("change", (event) => /** @type {Element} */ (event.target).matches("[name=key], [type=checkbox]") && !go.ariaDisabled && updatePreview());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (go.ariaDisabled) return;
    go.ariaDisabled = "true";
    try {
      if (preview && !(await preview.update(filledIn()))) throw new Error(`Check what will run again, and press ${verb} once more.`);
      const { fork_id, answer } = await post(path, filledIn());
      if (answer !== undefined) return showAnswer(answer, refresh);
      dialog.close();
      toast(`${verb} ${subject}: done`);
      if (fork_id) location.hash = href("run", { id: fork_id });
      else refresh();
    } catch (error) {
      report(error);
    }
    go.ariaDisabled = null;
  });
  show(`${verb} ${subject}`, form);
  updatePreview();
}

/** @param {string | null} answer @param {() => void} refresh */
function showAnswer(answer, refresh) {
  const none = "There is no answer yet. The request stays with the run, so do not send it again.";
  show("Answer", answer === null ? h("p", {}, none) : h("pre", { tabindex: 0 }, indent(answer.slice(0, LONGEST_SHOWN))), buttonRow());
  refresh();
}

/** @param {DOMStringMap} data @param {() => void} refresh */
export function actOnRun({ action = "", id = "", step, name }, refresh) {
  /** @param {string} label @param {string} name @param {string | undefined} value @param {boolean} required */
  const input = (label, name, value, required = true) => h("label", {}, label, h("input", { name, value, required, autocomplete: "off" }));
  /** @param {string} label @param {string} value */
  const json = (label, value) => h("label", {}, label, h("textarea", { name: "json", required: true, rows: 4, spellcheck: "false" }, value));
  const fields = {
    supply: [input("Step key", "key", step), json("Value, as JSON", "")],
    fork: [
      input("From the step with this key", "key", step),
      input("Id of the new run (optional)", "new_id", "", false),
      h("label.choice", {}, h("input", { type: "checkbox", name: "even_if_compensated" }), "Even if compensated"),
    ],
    signal: [input("Signal", "name", name), json("Payload, as JSON", "null")],
    request: [input("Request", "name", name), json("Payload, as JSON", "null")],
  }[action];
  confirmAction(action === "request" ? action : "run", { action, id }, id, [fields, input("Why (recorded on the run)", "reason", "", false)], refresh);
}

/** @param {DOMStringMap} data @param {() => void} refresh */
export function operate({ action = "", kind = "", name }, refresh) {
  confirmAction(kind, { action, name }, `the ${kind} ${name}`, null, refresh);
}

/** @param {DOMStringMap} data */
export async function showPayload({ id, step, message, result }) {
  const url = address("payload", { id, step, message, result });
  const title = step ? `Value of ${step}` : message ? "Payload" : result ? "Result" : "Input";
  try {
    const json = await request(url);
    show(
      title,
      h("pre", { tabindex: 0 }, indent(json.slice(0, LONGEST_SHOWN))),
      json.length > LONGEST_SHOWN && h("p.faint", {}, "This is only the beginning. Download it for the rest."),
      buttonRow(h("a.button", { href: url, download: "payload.json" }, "Download")),
    );
  } catch (error) {
    show(title, h("p.error", {}, error instanceof Error ? error.message : String(error)), buttonRow());
  }
}

export function showKeys() {
  const keys = { "/": "Find a run", "1 to 5": "Go to a page", "j, k": "Next and previous row", Enter: "Open the row", t: "Switch the theme", Esc: "Close a dialog" };
  show("Keyboard", h("dl.keys", {}, Object.entries(keys).map(([key, what]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, what)])), buttonRow());
}
