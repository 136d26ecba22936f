// The dialogs for one run, queue, schedule or workflow, and those that show a value.

import { address, change, href, isUnanswered, messageOf, request } from "./api.js";
import { ask, buttonRow, checkbox, input, isShown, jsonInput, show, toast, valuesOf } from "./dialog.js";
import { h, one } from "./dom.js";
import { capitalised, indent } from "./format.js";
import { Preview } from "./preview.js";

const LONGEST_SHOWN = 200_000;

/** What each action does to a run. @type {Record<string, string>} */
export const EFFECTS = {
  resume: "A worker makes a pass over it now. A sleep or a backoff still runs to its end.",
  retry: "What has failed is tried again. Every step that succeeded keeps its result.",
  supply: "The value is recorded as the step's result, and the run goes on without running that step.",
  fork: "A new run repeats the step and those that depend on it, with new idempotency keys. If this run is unfinished, it is terminated.",
  signal: "The signal is kept until the workflow receives it.",
  request: "The request is kept until the workflow accepts it, and its answer is shown here.",
  complete: "The workflow gets this as the callback's result, as if its token had been used.",
  pause: "Steps that are under way finish, and no more begin until it is unpaused. Its children go on.",
  unpause: "It goes on from where it stopped.",
  interrupt: "The attempt is cut short and made again. A tx step is rolled back, and an at-most-once step fails.",
  tag: "The tag is set or, if you leave its value empty, removed.",
  cancel: "Its waits end with a cancellation, steps under way finish, and its compensations run.",
  terminate: "It stops at once, with its children. Nothing is compensated, and this cannot be undone.",
  delete: "It is terminated if need be, and deleted with all its data. This cannot be undone.",
};

/** @type {Record<string, string>} */
const FLEET_EFFECTS = {
  "queue pause": "Runs that are under way go on, and no more begin until it is unpaused.",
  "queue unpause": "Its runs begin again.",
  "workflow pause": "Each of its runs stops before its next step, and so do those that are started later.",
  "workflow unpause": "Its runs go on, apart from those that were paused one by one.",
  "schedule pause": "It starts no more runs until it is unpaused.",
  "schedule unpause": "It goes on with its next tick from now.",
  "schedule trigger": "An extra run starts now.",
  "schedule backfill": "A run starts for each tick in this range that has none. The times are in your own zone.",
  "schedule delete": "Its runs go on. A worker that declares the schedule brings it back when it launches.",
};

/** @param {string} action */
export function isDangerous(action) {
  return ["terminate", "delete"].includes(action);
}

/** The fields that an action on runs needs. @param {DOMStringMap} data @returns {Content} */
export function fieldsFor({ action = "", id, step, name }) {
  const required = true;
  return {
    supply: [
      input("Step key", "key", { value: step, required }),
      jsonInput("Value, as JSON", ""),
      checkbox("The run has yet to reach this step", "ahead"),
    ],
    fork: [
      input("From the step with this key", "key", { value: step, required }),
      id !== undefined && input("Id of the new run (optional)", "new_id"),
      checkbox("Even if compensated", "even_if_compensated"),
    ],
    signal: [input("Signal", "name", { value: name, required }), jsonInput("Payload, as JSON", "null")],
    request: [input("Request", "name", { value: name, required }), jsonInput("Payload, as JSON", "null")],
    complete: [jsonInput("Payload, as JSON", "null"), input("Or fail it, with this message", "failure")],
    interrupt: input("Step key (empty for all that are running)", "key", { value: step }),
    tag: [input("Key", "name", { required }), input("Value", "value")],
  }[action];
}

/** @param {Values} values @param {Settings} settings */
export function checkSize({ json }, { size_limit }) {
  const bytes = typeof json === "string" ? new Blob([json]).size : 0;
  if (bytes > size_limit) throw new Error(`The JSON has ${bytes} bytes, and the limit is ${size_limit}`);
}

/** @param {string} title @param {Answer} answer */
function announce(title, { is_repeat }) {
  toast(`${title}: ${is_repeat ? "it had been done already" : "done"}`);
}

/** @type {Handler} */
export function actOnRun(data, { settings, refresh }) {
  const { action = "", id = "", step } = data;
  const [verb, path] = [capitalised(action), ["request", "complete"].includes(action) ? action : "run"];
  const title = `${verb} ${id}`;
  const preview = ["retry", "supply", "fork"].includes(action) ? new Preview() : null;
  const given = { action, id, key: action === "complete" ? step : undefined };
  const content = [h("p", {}, EFFECTS[action]), fieldsFor(data), preview?.element];
  const { form, go, report } = ask({ title, verb, content, isDanger: isDangerous(action) }, async (values) => {
    const body = { ...given, ...values };
    checkSize(values, settings);
    const mayGo = await preview?.update(body).catch((error) => {
      // The dry run may be refused because the earlier try did get through.
      if (!isUnanswered(path, body)) throw error;
    });
    if (mayGo === false) throw new Error(`Check what will run again, and press ${verb} once more.`);
    if (!isShown(form)) return;
    const answer = await change(path, body);
    const wasShown = isShown(form);
    return () => {
      if (answer.answer === undefined) announce(title, answer);
      else if (wasShown) show("Answer", shown(answer.answer), buttonRow());
      else toast(`${title}: the answer is ${answer.answer.slice(0, 100)}`);
      if (answer.fork_id && wasShown) location.hash = href("run", { id: answer.fork_id });
      else refresh();
    };
  });
  const updatePreview = () => preview?.update({ ...given, ...valuesOf(form) }).then(() => report(""), (error) => isShown(form) && report(error));
  form.addEventListener("change", (event) => /** @type {Element} */ (event.target).matches("[name=key], [type=checkbox]") && !go.ariaDisabled && updatePreview());
  updatePreview();
}

/** @type {Handler} */
export function operate({ action = "", kind = "", name = "" }, { refresh }) {
  const verb = capitalised(action);
  const title = `${verb} the ${kind} ${name}`;
  const time = { type: "datetime-local", required: true };
  const content = [h("p", {}, FLEET_EFFECTS[`${kind} ${action}`]), action === "backfill" && [input("From", "since", time), input("Before", "before", time)]];
  ask({ title, verb, content, isDanger: isDangerous(action) }, async (values) => {
    const [since, before] = [values.since, values.before].map((it) => it && new Date(String(it)).toISOString());
    const answer = await change(kind, { ...values, action, name, since, before });
    return () => (announce(title, answer), refresh());
  });
}

/** @type {Handler} */
export function start({ name = "" }, { settings }) {
  const content = [jsonInput("Input, as a JSON object keyed by parameter name", "{}"), input("Id (optional)", "new_id"), input("Queue (optional)", "queue")];
  const title = `Start a run of ${name}`;
  ask({ title, verb: "Start", content }, async (values) => {
    checkSize(values, settings);
    const answer = await change("start", { ...values, action: "start", name });
    return () => (announce(title, answer), (location.hash = href("run", { id: answer.started })));
  });
}

/** @param {string} json */
function shown(json) {
  return [
    h("pre", { tabindex: 0 }, indent(json.slice(0, LONGEST_SHOWN))),
    json.length > LONGEST_SHOWN && h("p.faint", {}, "This is only the beginning."),
  ];
}

/** @type {Handler} */
export async function showPayload({ id, step, past, message, answer, topic, result }) {
  const url = address("payload", { id, step, past, message, answer, topic, result });
  const title = step ? `Value of ${step}` : topic ? `Latest of ${topic}` : message ? "Payload" : answer ? "Answer" : result ? "Result" : "Input";
  const loading = show(title, h("p.faint", {}, "Loading…"), buttonRow());
  const content = await request(url).then(
    (json) => [shown(json), buttonRow(h("a.button", { href: url, download: "payload.json" }, "Download"))],
    (error) => [h("p.error", {}, messageOf(error)), buttonRow()],
  );
  if (isShown(loading)) show(title, content);
}

export function showKeys() {
  const pages = [...one("header nav").querySelectorAll("a")].map((link) => [link.ariaKeyShortcuts, link.textContent]);
  const others = { "/": "Find a run", "j, k": "Next and previous row", Enter: "Open the row", t: "Switch the theme", "Ctrl+Enter": "Send a form", Esc: "Close a dialog" };
  const keys = [...Object.entries(others), ...pages].map(([key, what]) => [h("dt", {}, h("kbd", {}, key)), h("dd", {}, what)]);
  show("Keyboard", h("dl.keys", {}, keys), buttonRow());
}
