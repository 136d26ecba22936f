// A run's steps, waits and retries on one axis of time.

import { h } from "./dom.js";
import { badge, between, duration, failureText, runLink } from "./format.js";

/** @type {Record<string, string>} */
const VERBS = { sleep: "sleep", receive: "wait for", send: "signal", reply: "answer", start_child: "start", await_child: "await", value: "record" };
/** @type {Record<string, string>} */
const OPEN_WAITS = { asleep: "sleep", signal: "wait for", request: "wait for", callback: "wait for", child: "await" };

/** @typedef {{ from: string, to: string, status: string, title: string }} Bar */

/** @param {Step} step */
function isWait({ kind }) {
  return ["sleep", "receive", "await_child"].includes(kind);
}

/** Returns the status that gives the step its colour, and its label. @param {Step} step @returns {[string, string]} */
function stepStatus(step) {
  if (step.error?.kind === "timeout" && isWait(step)) return ["cancelled", "timed out"];
  if (step.error?.kind === "cancelled") return ["cancelled", "cancelled"];
  if (step.late === "skipped") return ["cancelled", "skipped"];
  if (step.state === "refused") return ["stalled", "not stored"];
  return [{ supplied: "queued", retrying: "waiting", polling: "waiting" }[step.state] ?? step.state, step.state];
}

/** @param {{ looks: number }} polling */
function looksText({ looks }) {
  return `${looks} ${looks === 1 ? "look" : "looks"} found nothing`;
}

/** @param {Step} step @param {string} end @returns {Bar[]} */
function bars(step, end) {
  const all = step.failed_attempts.flatMap(({ attempt, error, started_at, failed_at, retry_at }) => [
    { from: failed_at, to: Date.parse(retry_at) < Date.parse(end) ? retry_at : end, status: "backoff", title: "Backoff" },
    { from: started_at, to: failed_at, status: "failed", title: `Attempt ${attempt}: ${failureText(error)}` },
  ]);
  if (step.polling) {
    const { first_look_at, next_look_at } = step.polling;
    const until = step.recorded_at ?? end;
    const to = Date.parse(next_look_at) < Date.parse(until) ? next_look_at : until;
    all.unshift({ from: first_look_at, to, status: "waiting", title: looksText(step.polling) });
  }
  if (!step.recorded_at) return step.started_at ? [...all, { from: step.started_at, to: end, status: "running", title: "Running" }] : all;
  const [status, title] = stepStatus(step);
  return [...all, { from: step.started_at ?? step.recorded_at, to: step.recorded_at, status: isWait(step) ? "waiting" : status, title }];
}

/** @param {Step} step @param {Content} buttons */
function details(step, buttons) {
  const attempts = step.failed_attempts.map(({ attempt, error, build, started_at, failed_at }) =>
    h("li", {}, h("span.faint", {}, `Attempt ${attempt}, ${between(started_at, failed_at)}, build ${build}: `), failureText(error)),
  );
  return h(
    "div.details",
    {},
    h("p.faint", {}, "Key ", h("code", {}, step.key), step.build && `, build ${step.build}`, step.recorded_at && `, recorded at ${step.recorded_at}`),
    step.polling && h("p", {}, `${looksText(step.polling)}, the last at ${step.polling.last_look_at}`),
    step.last_heartbeat_at && h("p", {}, `Its last heartbeat was at ${step.last_heartbeat_at}`),
    step.late && h("p", {}, `An edit added this step to the run's past, where it ${step.late === "ran" ? "ran late" : "was skipped"}.`),
    attempts.length > 0 && h("ul", {}, attempts),
    step.error && h("p.error", {}, failureText(step.error)),
    step.child_id && h("p", {}, "Started ", runLink(step.child_id)),
    buttons,
  );
}

/**
 * @param {Story} story @param {Step[]} steps @param {Set<string>} open The keys of the steps whose details are shown.
 * @param {(step: Step) => Content} buttons
 */
export function timeline(story, steps, open, buttons) {
  const end = story.finished_at ?? (story.status === "stalled" && story.progressed_at ? story.progressed_at : story.read_at);
  const rows = steps.filter((step) => step.kind !== "deadline" || step.error).map((step) => ({ step, bars: bars(step, end) }));
  const waits = story.obstacles.filter(({ kind }) => kind in OPEN_WAITS);
  if (!rows.length && !waits.length) return h("p.empty", {}, "Nothing has been recorded yet.");

  // A branch's rows stay together, in the order in which the branches began.
  /** @param {{ bars: Bar[] }} row */
  const began = ({ bars }) => Math.min(...bars.map((bar) => Date.parse(bar.from)));
  /** @type {Map<string, number>} */
  const branchBegan = new Map();
  for (const row of rows) branchBegan.set(row.step.branch, Math.min(branchBegan.get(row.step.branch) ?? Infinity, began(row)));
  /** @param {(typeof rows)[number]} row */
  const place = (row) => (row.step.branch && branchBegan.get(row.step.branch)) || began(row);
  rows.sort((a, b) => place(a) - place(b) || (a.step.branch && b.step.branch ? a.step.branch.localeCompare(b.step.branch) : 0));

  const waitingSince = story.progressed_at ?? story.created_at;
  const start = rows.reduce((least, row) => Math.min(least, began(row)), Date.parse(waitingSince));
  const length = Math.max(Date.parse(end) - start, 1);
  /** @param {string} time */
  const percent = (time) => Math.min(Math.max((100 * (Date.parse(time) - start)) / length, 0), 99.6);
  /** @param {Bar[]} bars */
  const track = (bars) =>
    h("span.track", {}, bars.map(({ from, to, status, title }) =>
      h("span.bar", {
        "data-status": status,
        title: `${title} (${between(from, to)})`,
        style: `left: ${percent(from).toFixed(2)}%; width: ${(percent(to) - percent(from)).toFixed(2)}%`,
      }),
    ));
  /** @param {string} branch @param {string | undefined} verb @param {string} name */
  const label = (branch, verb, name) =>
    h("span.label", { title: name }, branch && h("span.branch", {}, branch), verb && h("span.faint", {}, verb + " "), name);

  const ticks = [0, 1, 2, 3, 4].map((quarter) => h("span", {}, quarter ? duration((length * quarter) / 4) : "0"));
  return h(
    "div.timeline",
    {},
    h("div.row.axis", { "aria-hidden": "true" }, h("span", {}), h("span", {}), h("span.ticks", {}, ticks), h("span", {})),
    rows.map(({ step, bars }) => {
      const tries = step.attempt ?? step.failed_attempts.at(-1)?.attempt ?? 1;
      const summary = h(
        "button.row",
        { type: "button", "data-do": "step", "data-step": step.key, "aria-expanded": String(open.has(step.key)) },
        label(step.branch, VERBS[step.kind], step.name),
        h("span", {}, badge(...stepStatus(step)), tries > 1 && h("span.faint", { title: `${tries} attempts` }, ` ×${tries}`)),
        track(bars),
        h("span.number.faint", {}, step.started_at && between(step.started_at, step.recorded_at ?? end)),
      );
      return h("div", { "data-key": step.key }, summary, open.has(step.key) && details(step, buttons(step)));
    }),
    waits.map(({ kind, subject }) =>
      h(
        "div.row",
        { "data-key": `@open ${kind} ${subject}` },
        label("", OPEN_WAITS[kind], (subject ?? "").replace(/^.*@child:/, "")),
        h("span", {}, badge("waiting")),
        track([{ from: waitingSince, to: end, status: "waiting", title: "Still waiting" }]),
        h("span.number.faint", {}, between(waitingSince, end)),
      ),
    ),
  );
}
