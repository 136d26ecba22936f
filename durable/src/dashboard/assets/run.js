// One run's page.

import { Refused, address, get, href, post } from "./api.js";
import { button, card, h, table } from "./dom.js";
import { badge, between, failureText, relative, runBadges, runLink } from "./format.js";
import { timeline } from "./timeline.js";

/** The keys of the steps whose details are shown. @type {Set<string>} */
export const openSteps = new Set();

/** The last dry run of a retry, which is too costly to make at every refresh. */
let retryCheck = { of: "", expiresAt: 0, refusal: /** @type {string | undefined} */ (undefined), done: Promise.resolve() };

/** Why a run that has ended cannot be retried, if that is known within a moment. @param {Story} story */
async function retryRefusal({ id, finished_at, refusals }) {
  if (refusals.retry) return refusals.retry;
  const of = `${finished_at} ${id}`;
  if (retryCheck.of !== of || retryCheck.expiresAt < Date.now()) {
    const [began, check] = [Date.now(), { of, expiresAt: Infinity, refusal: retryCheck.of === of ? retryCheck.refusal : undefined, done: Promise.resolve() }];
    check.done = post("run", { action: "retry", id, dry_run: true })
      .then(() => undefined, (error) => (error instanceof Refused && error.status === 409 ? error.message : undefined))
      .then((refusal) => void Object.assign(check, { refusal, expiresAt: Date.now() + Math.max(10_000, 20 * (Date.now() - began)) }));
    retryCheck = check;
    await Promise.race([check.done, new Promise((resolve) => setTimeout(resolve, 500))]);
  }
  return retryCheck.refusal;
}

/** @param {Story} story */
async function actions(story) {
  const { id, status, finished_at, paused, obstacles, steps, stuck_at: [stuck] } = story;
  const retry = finished_at ? await retryRefusal(story) : undefined;
  /** @type {Record<string, string | undefined>} */
  const refusals = { ...story.refusals, ...(retry && { retry, supply: retry }), fork: steps.length ? undefined : "it has recorded no step" };
  /** @param {string} kind */
  const subject = (kind) => obstacles.find((obstacle) => obstacle.kind === kind)?.subject;
  const isUnstored = steps.some((step) => step.state === "refused");
  /** @param {string} label @param {boolean} isLikely @param {Params} given */
  const act = (label, isLikely = false, given = {}) => {
    const action = label.toLowerCase();
    const kind = refusals[action] ? "" : isLikely ? ".primary" : ["terminate", "delete"].includes(action) ? ".danger" : "";
    return button(label, { key: "act " + action.replace("unpause", "pause"), do: "act", action, id, refusal: refusals[action], ...given }, kind);
  };
  return [
    finished_at ? act("Retry", true) : act("Resume", status === "stalled" && !isUnstored),
    !finished_at && [
      paused ? act("Unpause", true) : act("Pause"),
      act("Interrupt"),
      act("Signal", Boolean(subject("signal")), { name: subject("signal") }),
      act("Request", Boolean(subject("request")), { name: subject("request") }),
    ],
    act("Supply", isUnstored, { step: stuck }),
    act("Fork", false, { step: retry || stuck?.includes("@undo:") ? null : stuck }),
    act("Tag"),
    !finished_at && [act("Cancel"), act("Terminate")],
    act("Delete"),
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
    ["Stalled", story.status === "stalled" ? relative(story.stopped_at, now) : null],
    ["Run id", h("code", {}, story.run_id)],
    ["Payloads", [button("Input", { do: "payload", id }, ".link"), finished_at && button("Result", { do: "payload", id, result: 1 }, ".link")]],
    ["History", h("a", { href: address("export", { id }), download: "history.json" }, "Export")],
  ];
  return h("dl.card.facts", {}, all.map(([name, value]) => value != null && h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value))));
}

/** @param {Story} story @param {boolean} allowsActions */
function statusNotice({ id, status, obstacles, error }, allowsActions) {
  const reasons = obstacles.map(({ kind, subject, key, explanation }) =>
    h(
      "p",
      {},
      explanation,
      ["child", "parent"].includes(kind) && subject && [" ", h("a", { href: href("run", { id: subject }) }, "Open it")],
      ["failed", "backoff", "polling"].includes(kind) && subject && [" ", h("a", { href: href("run", { id, step: subject }) }, "Find the step")],
      kind === "callback" && allowsActions && [" ", button("Complete it", { do: "act", action: "complete", id, step: key }, ".link")],
    ),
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
        : message.answered_at
          ? badge("completed", "answered")
          : badge(message.received ? "completed" : "queued", message.received ? "received" : "unread"),
    relative(message.sent_at, Date.parse(read_at)),
    [
      !["@cancel", "@terminate"].includes(message.name) && button("Show", { do: "payload", id, message: message.id }, ".link"),
      message.answered_at && button("Answer", { do: "payload", id, answer: message.id }, ".link"),
    ],
  ]);
}

/** @param {string} id @param {{ step?: string, failed?: string, past?: string }} search */
function stepSearch(id, { step, failed, past }) {
  return h(
    "form.search",
    { "data-page": "run", role: "search" },
    h("input", { type: "search", name: "step", value: step, placeholder: "Find a step by its key", "aria-label": "Find a step by its key", autocomplete: "off" }),
    h(
      "nav.choice",
      { "aria-label": "Steps" },
      h("a", { href: href("run", { id }), "aria-current": !step && !failed && !past && "true" }, past ? "Current steps" : "All steps"),
      h("a", { href: href("run", { id, past, failed: 1 }), "aria-current": Boolean(failed) && "true" }, "Failures"),
    ),
    Object.entries({ id, failed, past }).map(([name, value]) => h("input", { type: "hidden", name, value })),
  );
}

/** @type {Page} */
export async function run(params, { allows_actions }) {
  const { id = "", before, step, failed, past } = Object.fromEntries(params);
  const search = { id, step, failed, past };
  /** @type {Story} */
  const story = await get("run", { id });
  const isPart = Boolean(before || step || failed || past);
  /** @type {{ steps: Step[], earlier: number | null }} */
  const { steps, earlier } = isPart ? await get("steps", { ...search, before }) : story;
  const shown = isPart ? { ...story, obstacles: [], progressed_at: null, created_at: story.read_at, finished_at: steps.at(-1)?.recorded_at ?? story.finished_at } : story;

  /** @param {Step} step */
  const stepButtons = ({ key, state, started_at }) =>
    h(
      "p.buttons",
      {},
      !["retrying", "polling", "running", "refused"].includes(state) && button("Show the value", { do: "payload", id, step: key, past }),
      allows_actions && state === "running" && started_at && button("Interrupt this attempt", { do: "act", action: "interrupt", id, step: key }),
      allows_actions && state !== "running" && !past && button("Fork from here", { do: "act", action: "fork", id, step: key }),
    );
  const pages = h(
    "nav.pages",
    { "aria-label": "More steps" },
    earlier && h("a.button", { href: href("run", { ...search, before: earlier }) }, "Earlier steps"),
    before && h("a.button", { href: href("run", search) }, "Latest steps"),
  );
  const progress = table(["Topic", "From", ">Published", ">Value"], story.progress, (it) => it.topic, (it) => [
    it.topic, h("code", {}, it.key), relative(it.published_at, Date.parse(story.read_at)), button("Show", { do: "payload", id, topic: it.topic }, ".link"),
  ]);
  const pastRuns = table(["Run id", ">Continued as new"], story.past_runs, (it) => it.run_id, (it) => [
    h("a.id", { href: href("run", { id, past: it.run_id }) }, it.run_id), relative(it.continued_at, Date.parse(story.read_at)),
  ]);
  const children = table(["Run", "Workflow", "Status"], story.children, (child) => child.id, (child) => [
    runLink(child.id, child.id.slice(story.run_id.length + 1)), child.workflow, runBadges(child),
  ]);
  const log = table(["Action", "By", "Why", ">When"], story.actions, (it) => it.acted_at, (it) => [
    [it.action, it.subject && [it.related_id ? " from " : " ", h("code", {}, it.subject)], it.related_id && [it.action === "fork" ? " as " : " of ", runLink(it.related_id)]],
    it.operator,
    it.reason,
    relative(it.acted_at, Date.parse(story.read_at)),
  ]);
  const allChildren = h("nav.pages", {}, h("a.button", { href: href("runs", { prefix: story.run_id + "/" }) }, "All children"));
  const content = [
    h("div.heading", {}, h("h1", {}, h("span.id", {}, id), runBadges(story)), allows_actions && h("div.buttons", {}, await actions(story))),
    statusNotice(story, allows_actions),
    facts(story),
    card(
      "Timeline",
      stepSearch(id, search),
      isPart && !steps.length ? h("p.empty", {}, "No step matches.") : timeline(shown, steps, openSteps, stepButtons),
      pages,
    ),
    h(
      "div.halves",
      { "data-key": "more" },
      story.messages.length > 0 && card("Messages", messages(story)),
      story.children.length > 0 && card("Children", children, story.children.length >= 100 && allChildren),
      story.progress.length > 0 && card("Progress", progress),
      story.past_runs.length > 0 && card("Past runs", pastRuns),
      story.actions.length > 0 && card("Actions", log),
    ),
  ];
  return { title: id, content };
}
