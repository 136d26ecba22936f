// The pages of workflows, queues, schedules, workers, running steps, and the checkup.

import { get, href } from "./api.js";
import { button, card, h, heading, table } from "./dom.js";
import { badge, duration, relative, runLink } from "./format.js";
import { countLink } from "./overview.js";

const UNFINISHED = /** @type {const} */ (["queued", "running", "waiting", "stalled"]);

/** @param {string} title @param {Content} list @param {Content} more */
function page(title, list, more = null) {
  return { title, content: [heading(title), h("section.card", {}, list), more] };
}

/** @param {Pausable} subject */
function state({ paused }) {
  return paused ? badge("waiting", "paused") : badge("completed", "active");
}

/** @param {Pausable} subject */
function lastAction({ last_action: it }) {
  return it && h("span.faint", {}, `${it.action} by ${it.operator}, `, relative(it.acted_at), it.reason && `: ${it.reason}`);
}

/** @param {string} kind @param {Pausable} subject */
function pauseButton(kind, { name, paused }) {
  return button(paused ? "Unpause" : "Pause", { do: "operate", kind, name, action: paused ? "unpause" : "pause" });
}

/** @type {Page} */
export async function workflows(_, { allows_actions }) {
  /** @type {WorkflowInfo[]} */
  const workflows = await get("workflows");
  const headings = ["Workflow", "State", "Last action", ">Workers", ">Queued", ">Running", ">Waiting", ">Stalled", ">Oldest due", ">"];
  return page("Workflows", table(headings, workflows, (it) => it.name, (it) => [
    h("a", { href: href("runs", { workflow: it.name }) }, it.name),
    [state(it), it.unserved > 0 && [" ", badge("stalled", `${it.unserved} unserved`)]],
    lastAction(it),
    it.workers,
    ...UNFINISHED.map((status) => countLink(it[status], { workflow: it.name, status })),
    it.oldest_due_seconds > 0 ? duration(it.oldest_due_seconds * 1000) : h("span.faint", {}, "–"),
    allows_actions && [button("Start a run", { do: "start", name: it.name }), " ", pauseButton("workflow", it)],
  ], "No worker is running, and every run has finished."));
}

/** @type {Page} */
export async function queues(_, { allows_actions }) {
  /** @type {{ queues: { queue: QueueInfo, limits: string }[], rate_limits: { name: string, limits: string }[] }} */
  const { queues, rate_limits } = await get("queues");
  const headings = ["Queue", "State", "Last action", "Limits", ">Queued", ">Running", ">Waiting", ">Stalled", ">"];
  const list = table(headings, queues, ({ queue }) => queue.name, ({ queue, limits }) => [
    h("a", { href: href("runs", { queue: queue.name }) }, queue.name),
    state(queue),
    lastAction(queue),
    limits || h("span.faint", {}, "none"),
    ...UNFINISHED.map((status) => countLink(queue[status], { queue: queue.name, status })),
    allows_actions && pauseButton("queue", queue),
  ], "No queue has limits or unfinished runs.");
  const rates = table(["Name", "Limits"], rate_limits, (it) => "rate limit " + it.name, (it) => [it.name, it.limits]);
  return page("Queues", list, rate_limits.length > 0 && card("Rate limits for steps", rates));
}

/** @type {Page} */
export async function schedules(_, { allows_actions }) {
  /** @type {ScheduleInfo[]} */
  const schedules = await get("schedules");
  const headings = ["Schedule", "State", "Last action", "Timing", "Workflow", "Missed ticks", "Overlap", ">Next", ">"];
  return page("Schedules", table(headings, schedules, (it) => it.name, (it) => {
    /** @param {string} label @param {string} action @param {string} kind */
    const act = (label, action, kind = "") => button(label, { do: "operate", kind: "schedule", name: it.name, action }, kind);
    return [
      it.name,
      state(it),
      lastAction(it),
      [h("code", {}, it.timing), " ", it.zone],
      h("a", { href: href("runs", { workflow: it.workflow }) }, it.workflow),
      it.missed,
      it.overlap,
      relative(it.next_at),
      allows_actions && [act("Run now", "trigger"), " ", pauseButton("schedule", it), " ", act("Backfill", "backfill"), " ", act("Delete", "delete", ".danger")],
    ];
  }, "No schedule has been declared."));
}

/** @type {Page} */
export async function workers() {
  /** @type {WorkerInfo[]} */
  const workers = await get("workers");
  const headings = ["Worker", "State", "Process", "Build", "Queues", "Workflows", ">Running", ">Started"];
  return page("Workers", table(headings, workers, (it) => it.id, (it) => [
    h("code", {}, it.id),
    it.is_live ? badge("completed", "live") : badge("failed", "lapsed"),
    `${it.pid} on ${it.host}`,
    h("code", {}, it.build),
    it.queues?.join(", ") ?? h("span.faint", {}, "all"),
    it.workflows.join(", "),
    `${it.running} of ${it.concurrency}`,
    relative(it.started_at),
  ], "No worker is running."));
}

/** @type {Page} */
export async function running(_, { allows_actions }) {
  /** @type {RunningStep[]} */
  const steps = await get("running");
  const headings = ["Run", "Workflow", "Step", "Worker", ">Attempt", ">Running for", ">"];
  return page("Running", table(headings, steps, (it) => `${it.workflow_id} ${it.key}`, (it) => [
    runLink(it.workflow_id),
    it.workflow,
    h("code", {}, it.key),
    h("a.id", { href: href("workers") }, it.worker),
    it.attempt,
    duration(it.seconds * 1000),
    it.interrupted ? badge("waiting", "interrupted") : allows_actions && button("Interrupt", { do: "act", action: "interrupt", id: it.workflow_id, step: it.key }),
  ], "No step has been running for over a second."));
}

/** @type {Page} */
export async function checkup() {
  /** @type {{ name: string, verdict: string, detail: string }[]} */
  const checks = await get("checkup");
  return page("Checkup", table(["Check", "Verdict", "Detail"], checks, (it) => it.name, (it) => [
    it.name, badge({ ok: "completed", warning: "waiting" }[it.verdict] ?? "failed", it.verdict), it.detail,
  ]));
}
