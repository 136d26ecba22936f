// One run's page.

import { get, href } from "./api.js";
import { card, h, table } from "./dom.js";
import { badge, between, failureText, relative, runLink } from "./format.js";
import { timeline } from "./timeline.js";

/** The keys of the steps whose details are shown. @type {Set<string>} */
export const openSteps = new Set();

/** @param {string} label @param {Record<string, string | number | null | undefined>} data @param {string} kind */
export function button(label, data, kind = "") {
  return h("button" + kind, { type: "button", ...Object.fromEntries(Object.entries(data).map(([key, it]) => ["data-" + key, it])) }, label);
}

/** @param {Story} story */
function actions({ id, status, finished_at, worker, obstacles, steps }) {
  /** @param {string} kind */
  const subject = (kind) => obstacles.find((obstacle) => obstacle.kind === kind)?.subject;
  const refused = steps.find((step) => step.state === "refused")?.key;
  const isCompensated = steps.some((step) => step.key.includes("@undo:"));
  const failedUndo = finished_at && steps.find((step) => step.key.includes("@undo:") && step.state === "failed")?.key;
  const stuck = failedUndo || (subject("failed") ?? subject("backoff") ?? subject("polling") ?? refused);
  /** @param {string} label @param {string} kind @param {Params} given */
  const act = (label, kind = "", given = {}) => button(label, { do: "act", action: label.toLowerCase(), id, ...given }, kind);
  return [
    ((status === "failed" && !isCompensated) || failedUndo) && act("Retry", ".primary"),
    !finished_at && !worker && act("Resume", status === "stalled" && !refused ? ".primary" : ""),
    !finished_at && act("Signal", subject("signal") ? ".primary" : "", { name: subject("signal") }),
    !finished_at && act("Request", subject("request") ? ".primary" : "", { name: subject("request") }),
    (!finished_at || status === "failed" || failedUndo) && act("Supply", refused ? ".primary" : "", { step: stuck }),
    act("Fork", "", { step: isCompensated ? null : stuck }),
    !finished_at && [act("Cancel"), act("Terminate", ".danger")],
    act("Delete", ".danger"),
  ];
}

/** @param {Story} story */
function facts(story) {
  const { id, workflow, queue, finished_at } = story;
  const now = Date.parse(story.read_at);
  const tags = Object.entries(story.tags).map((pair) => pair.join("=")).map((tag) => h("div", {}, h("a", { href: href("runs", { tag }) }, tag)));
  /** @type {[string, Content][]} */
  const all = [
    ["Workflow", h("a", { href: href("runs", { workflow }) }, workflow)],
    ["Queue", h("a", { href: href("runs", { queue }) }, queue)],
    ["Tags", tags.length ? tags : null],
    ["Limit key", story.limit_key],
    ["Priority", story.priority || null],
    ["Parent", story.parent_id && runLink(story.parent_id)],
    ["Schedule", story.schedule],
    ["Worker", story.worker && h("a.id", { href: href("workers") }, story.worker)],
    ["Created", relative(story.created_at, now)],
    finished_at ? ["Took", between(story.created_at, finished_at)] : ["Last progress", relative(story.progressed_at, now)],
    ["Run id", h("code", {}, story.run_id)],
    ["Payloads", [button("Input", { do: "payload", id }, ".link"), finished_at && button("Result", { do: "payload", id, result: 1 }, ".link")]],
  ];
  return h("dl.card.facts", {}, all.map(([name, value]) => value != null && h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/** @param {Story} story */
function statusNotice({ status, obstacles, error }) {
  const reasons = obstacles.map(({ kind, subject, explanation }) =>
    h("p", {}, explanation, ["child", "parent"].includes(kind) && subject && [" ", h("a", { href: href("run", { id: subject }) }, "Open it")]),
  );
  if (reasons.length) return h("div.notice", { "data-key": "why", "data-status": status }, h("h2", {}, "Why it is not running"), reasons);
  return error && h("p.notice", { "data-status": status }, failureText(error));
}

/** @param {Story} story */
function messages({ id, messages, read_at }) {
  return table(["Name", "State", ">Sent", ">Payload"], messages, (message) => String(message.id), (message) => [
    message.name,
    message.rejection
      ? [badge("failed", "rejected"), " ", message.rejection]
      : Date.parse(message.sent_at) > Date.parse(read_at)
        ? badge("waiting", "deadline")
        : badge(message.received ? "completed" : "queued", message.received ? "received" : "unread"),
    relative(message.sent_at, Date.parse(read_at)),
    !message.name.startsWith("@") && button("Show", { do: "payload", id, message: message.id }, ".link"),
  ]);
}

/** @type {Page} */
export async function run(params, { allows_actions }) {
  const id = params.get("id") ?? "";
  /** @type {Story} */
  const story = await get("run", { id });
  const before = params.get("before");
  /** @type {{ steps: Step[], earlier: number | null }} */
  const { steps, earlier } = before ? await get("steps", { id, before }) : story;
  const shown = before ? { ...story, obstacles: [], finished_at: steps.at(-1)?.recorded_at ?? null } : story;

  /** @param {Step} step */
  const stepButtons = ({ key, state }) =>
    h(
      "p.buttons",
      {},
      !["retrying", "polling", "running", "refused"].includes(state) && button("Show the value", { do: "payload", id, step: key }),
      allows_actions && button("Fork from here", { do: "act", action: "fork", id, step: key }),
    );
  const pages = h(
    "nav.pages",
    { "aria-label": "More steps" },
    earlier && h("a.button", { href: href("run", { id, before: earlier }) }, "Earlier steps"),
    before && h("a.button", { href: href("run", { id }) }, "Latest steps"),
  );
  const children = table(["Run", "Workflow", "Status"], story.children, (child) => child.id, (child) => [
    runLink(child.id, child.id.slice(story.run_id.length + 1)), child.workflow, badge(child.status),
  ]);
  const log = table(["Action", "By", "Why", ">When"], story.actions, (it) => it.acted_at, (it) => [
    [it.action, it.subject && [it.related_id ? " from " : " ", h("code", {}, it.subject)], it.related_id && [it.action === "fork" ? " as " : " of ", runLink(it.related_id)]],
    it.operator,
    it.reason,
    relative(it.acted_at, Date.parse(story.read_at)),
  ]);
  const allChildren = h("nav.pages", {}, h("a.button", { href: href("runs", { prefix: story.run_id + "/" }) }, "All children"));
  const content = [
    h("div.heading", {}, h("h1", {}, h("span.id", {}, id), badge(story.status)), allows_actions && h("div.buttons", {}, actions(story))),
    statusNotice(story),
    facts(story),
    card("Timeline", timeline(shown, steps, openSteps, stepButtons), pages),
    h(
      "div.halves",
      { "data-key": "more" },
      story.messages.length > 0 && card("Messages", messages(story)),
      story.children.length > 0 && card("Children", children, story.children.length >= 100 && allChildren),
      story.actions.length > 0 && card("Actions", log),
    ),
  ];
  return { title: id, content };
}
