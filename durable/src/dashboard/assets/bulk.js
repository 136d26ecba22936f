// Acting on the selected runs, or on all that a filter admits: the dialog with its dry run, and the page that shows the progress.

import { EFFECTS, checkSize, fieldsFor, isDangerous } from "./actions.js";
import { change, get, href, messageOf, pairs, post } from "./api.js";
import { ask, input, isShown, toast, valuesOf } from "./dialog.js";
import { button, h, heading, one, table } from "./dom.js";
import { badge, capitalised, number, relative, runLink } from "./format.js";
import { searchOf } from "./runs.js";

const ACTIONS = ["retry", "resume", "pause", "unpause", "interrupt", "signal", "supply", "fork", "tag", "cancel", "terminate", "delete"];
const MOST_REASONS = 5;

/** The controls above a list of runs. */
export function bulkBar() {
  return h(
    "div.bulk",
    {},
    button("Select all", { do: "select" }, ".link"),
    h("span.faint.unselected", {}, "All that match:"),
    h("span.selected", {}, "The selected:"),
    ACTIONS.map((action) => button(capitalised(action) + "…", { do: "bulk", action }, isDangerous(action) ? ".link.danger" : ".link")),
  );
}

/** A dry run, which goes through the runs a piece at a time until it is stopped. */
class DryRun {
  isStopped = false;
  /** The database's time when it began, once its first piece has come. @type {number | undefined} */
  asOf;
  total = 0;
  #tally = { done: 0, refused: 0, repeats: 0 };
  /** The first run that is refused for each reason, and how many are. @type {Map<string, { id: string, runs: number }>} */
  #reasons = new Map();

  /** @param {object} body */
  constructor(body) {
    this.body = JSON.stringify(body);
  }

  /** @param {(summary: Content) => boolean} show Returns whether to go on. */
  async run(show) {
    /** @type {string | null} */
    let after = null;
    do {
      /** @type {DryRunPiece} */
      const piece = await post("bulk/dry-run", { ...JSON.parse(this.body), as_of: this.asOf, after });
      [this.asOf, this.total, after] = [piece.as_of, piece.total ?? this.total, piece.next];
      for (const { id, refusal, repeats } of piece.outcomes) {
        this.#tally[refusal ? "refused" : "done"]++;
        this.#tally.repeats += repeats;
        const known = refusal && this.#reasons.get(refusal);
        if (known) known.runs++;
        else if (refusal && this.#reasons.size < MOST_REASONS) this.#reasons.set(refusal, { id, runs: 1 });
      }
    } while (!this.isStopped && show(this.#summary(after === null)) && after);
  }

  /** @param {boolean} isOver */
  #summary(isOver) {
    const { done, refused, repeats } = this.#tally;
    const lead = isOver ? "In a dry run" : `In the first ${number(done + refused)} of ${number(this.total)}`;
    const reasons = [...this.#reasons].map(([reason, { id, runs }]) => h("li", {}, h("code", {}, id), runs > 1 && ` and ${number(runs - 1)} more`, ": ", reason));
    return [
      !isOver && h("progress", { max: this.total, value: done + refused }),
      h("p", {}, `${lead}, ${number(done)} would be done and ${number(refused)} refused.`),
      repeats > 0 && h("p.error", {}, `Steps that succeeded before, and would be repeated: ${number(repeats)}`),
      reasons.length > 0 && h("ul", { tabindex: 0 }, reasons),
    ];
  }
}

/** `search` is the query string of a list of runs, if the button is not on that list. @type {Handler} */
export function actOnRuns({ action = "", search }, { settings }) {
  const ids = [...one("main").querySelectorAll("tbody input:checked")].map((box) => box.getAttribute("value"));
  const runs = ids.length ? { ids } : { filter: pairs(searchOf(new URLSearchParams(search ?? location.hash.replace(/^[^?]*/, "")))) };
  const [verb, panel] = [capitalised(action), h("div.preview", { role: "status" })];
  const title = `${verb} ${ids.length ? "the selected runs" : "all runs that match"}`;
  /** @type {DryRun | undefined} */
  let dryRun;
  /** @param {Values} values */
  const bodyOf = ({ reason, per_second, ...values }) => ({ action, ...runs, ...values });
  /** @param {Values} values */
  const tryOut = (values) => {
    if (dryRun) dryRun.isStopped = true;
    const own = (dryRun = new DryRun(bodyOf(values)));
    go.textContent = "Dry run";
    panel.replaceChildren(h("progress"));
    own.run((summary) => {
      panel.replaceChildren(h("div", {}, summary));
      go.textContent = `${verb} ${number(own.total)} ${own.total === 1 ? "run" : "runs"}`;
      return isShown(form);
    }).catch((error) => {
      if (own.isStopped || !isShown(form)) return;
      [dryRun, go.textContent] = [undefined, "Dry run"];
      panel.replaceChildren();
      report(error);
    });
  };
  const content = [h("p", {}, `For each run: ${EFFECTS[action]}`), fieldsFor({ action }), panel, input("At most this many runs a second (optional)", "per_second", { type: "number", min: 1, max: 100_000 })];
  const { form, go, report } = ask({ title, verb: "Dry run", content, isDanger: isDangerous(action) }, async (values) => {
    checkSize(values, settings);
    if (dryRun?.body !== JSON.stringify(bodyOf(values))) return tryOut(values);
    if (dryRun.asOf === undefined) throw new Error("Wait for the dry run's first results.");
    const { reason, per_second } = values;
    const answer = await change("bulk", { ...bodyOf(values), reason, as_of: dryRun.asOf, per_second: Number(per_second) || null });
    return () => (toast(`${title}: ${answer.is_repeat ? "it had begun already" : "begun"}`), (location.hash = href("actions")));
  });
  form.addEventListener("input", () => dryRun?.body !== JSON.stringify(bodyOf(valuesOf(form))) && (go.textContent = "Dry run"));
  if (form.checkValidity()) tryOut(valuesOf(form));
}

/** Stopping loses nothing, so it needs no confirmation. @type {Handler} */
export function stopBulk({ id }, { refresh }) {
  post("bulk/stop", { id }).then(refresh, (error) => toast(`Not stopped: ${messageOf(error)}`));
}

/** @param {FleetAction} action */
function progress({ state, total, done, refused, stopped_by, error }) {
  if (!state) return null;
  const tone = { running: "running", finished: "completed", stopped: "waiting" }[state] ?? "failed";
  return [
    badge(tone, state === "running" && stopped_by ? "stopping" : state),
    stopped_by && h("span.faint", {}, ` by ${stopped_by}`),
    state === "running" && h("progress", { max: total, value: (done ?? 0) + (refused ?? 0) }),
    h("div.faint", {}, `${number(done ?? 0)} done and ${number(refused ?? 0)} refused, of ${number(total ?? 0)}`),
    error && h("div.error", {}, error),
  ];
}

/** @type {Page} */
export async function actions(_, { allows_actions }) {
  /** @type {FleetAction[]} */
  const all = await get("actions");
  const list = table(["Action", "On", "By", "Why", "Progress", ">When", ">"], all, (it) => it.id, (it) => [
    it.action,
    it.kind === "runs" ? it.subject : [`the ${it.kind} ${it.name}`, it.subject && [": ", it.action === "trigger" ? runLink(it.subject) : it.subject]],
    it.operator,
    it.reason,
    progress(it),
    relative(it.acted_at),
    allows_actions && it.state === "running" && button("Stop", { do: "stop", id: it.id }, ".danger"),
  ], "Nothing has been done to many runs at once, or to a workflow, a queue or a schedule.");
  return { title: "Actions", content: [heading("Actions"), h("section.card", {}, list)] };
}
