// The overview: how much is getting done, and what needs attention.

import { get, href } from "./api.js";
import { chart } from "./chart.js";
import { card, h, heading, table } from "./dom.js";
import { badge, duration, number, relative, runLink } from "./format.js";

const WINDOWS = { 5: "5 min", 60: "1 hour", 1440: "24 hours", 10080: "7 days" };
const UNFINISHED = ["queued", "running", "waiting", "stalled"];

/** @param {string} label @param {number} value @param {string} link @param {boolean} isBad */
function tile(label, value, link, isBad = false) {
  return h("a.tile", { href: link, "data-status": isBad && "failed" }, h("span", {}, label), h("strong", {}, number(value)));
}

/** @type {Page} */
export async function overview(params) {
  const minutes = Number(params.get("minutes")) || 5;
  /** @type {Overview} */
  const { activity, unfinished, unserved, troubled, workers } = await get("overview", { minutes });
  /** @param {string} status @param {string} [workflow] */
  const count = (status, workflow) =>
    unfinished.filter((it) => it.status === status && (workflow ?? it.workflow) === it.workflow).reduce((sum, it) => sum + it.runs, 0);
  const completed = activity.reduce((sum, it) => sum + it.completed, 0);
  const failed = activity.reduce((sum, it) => sum + it.failed, 0);
  const live = workers.filter((worker) => worker.is_live);
  const each = duration(minutes * 1000).replace(/\.0| 0 \w+/, "");

  const windows = Object.entries(WINDOWS).map(([value, label]) =>
    h("a", { href: href("", { minutes: value }), "aria-current": Number(value) === minutes && "true" }, label),
  );
  const workflows = [...new Set(unfinished.map((it) => it.workflow))];
  const content = [
    heading("Overview", h("a.aside", { href: href("checkup") }, "Check the installation"), h("nav.choice", { "aria-label": "Period" }, windows)),
    unserved.length > 0 &&
      h(
        "p.notice",
        { "data-status": "stalled" },
        "No live worker serves ",
        unserved.slice(0, 5).map(({ workflow, queue, status, runs }, at) => [
          at > 0 && ", ",
          h("a", { href: href("runs", { workflow, queue, status }) }, `${number(runs)} ${status} of ${workflow} in ${queue}`),
        ]),
        unserved.length > 5 ? " and more." : ".",
      ),
    h(
      "div.tiles",
      { "data-key": "tiles" },
      UNFINISHED.map((status) => tile(status, count(status), href("runs", { status }), status === "stalled" && count(status) > 0)),
      tile("completed", completed, href("runs", { status: "completed", by: "stopped", minutes })),
      tile("failed", failed, href("runs", { status: "failed", by: "stopped", minutes }), failed > 0),
      tile("workers", live.length, href("workers"), live.length === 0),
    ),
    h(
      "div.thirds",
      { "data-key": "charts" },
      card("Throughput", h("p.faint", {}, `Runs completed in each ${each}`), chart(activity, ["completed"], `${completed} completed`)),
      card("Backlog", h("p.faint", {}, "Runs not yet finished"), chart(activity, ["backlog"], `${activity.at(-1)?.backlog} unfinished`)),
      card("Failures", h("p.faint", {}, `Runs failed or cancelled in each ${each}`), chart(activity, ["failed", "cancelled"], `${failed} failed`)),
    ),
    h(
      "div.halves",
      { "data-key": "tables" },
      card(
        "Needs attention",
        table(["Run", "Workflow", "Status", ">Stopped"], troubled, (run) => run.id, (run) => [
          runLink(run.id), run.workflow, badge(run.status), relative(run.stopped_at),
        ], "No run has failed or stalled."),
        troubled.length > 0 && h("nav.pages", {}, h("a.button", { href: href("problems") }, "Group them by cause")),
      ),
      card(
        "Unfinished, by workflow",
        table(["Workflow", ">Queued", ">Running", ">Waiting", ">Stalled"], workflows, String, (workflow) => [
          h("a", { href: href("runs", { workflow }) }, workflow),
          ...UNFINISHED.map((status) => countLink(count(status, workflow), { workflow, status })),
        ], "Every run has finished."),
      ),
    ),
  ];
  return { title: "Overview", content };
}

/** @param {number} runs @param {Params} filter */
export function countLink(runs, filter) {
  return runs ? h("a", { href: href("runs", filter) }, number(runs)) : h("span.faint", {}, "0");
}
