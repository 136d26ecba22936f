// The list of runs.

import { get, href } from "./api.js";
import { h, table } from "./dom.js";
import { STATUSES, badge, between, relative, runLink } from "./format.js";

const AGES = { "": "At any time", 60: "In the last hour", 1440: "In the last 24 hours", 10080: "In the last 7 days" };

/** @type {Page} */
export async function runs(params) {
  const { status, workflow, queue, prefix, tag, minutes, after } = Object.fromEntries(params);
  const filter = { status, workflow, queue, prefix, tag, minutes };
  const since = Number(minutes) > 0 ? new Date(Math.max(Date.now() - Number(minutes) * 60_000, 0)).toISOString() : null;
  /** @type {{ runs: Run[], next: string | null }} */
  const page = await get("runs", { status, workflow, queue, prefix, tag, since, after });

  const statuses = ["", ...STATUSES].map((it) =>
    h("a", { href: href("runs", { ...filter, status: it }), "aria-current": it === (status ?? "") && "true" }, it || "all"),
  );
  /** @param {string} name @param {string} label */
  const field = (name, label) => h("label", {}, label, h("input", { name, value: params.get(name), autocomplete: "off", type: "search" }));
  const ages = Object.entries(AGES).map(([value, label]) => h("option", { value, selected: value === (minutes ?? "") }, label));
  const form = h(
    "form.filters",
    { "data-page": "runs" },
    h("input", { type: "hidden", name: "status", value: status }),
    field("prefix", "Id begins with"),
    field("workflow", "Workflow"),
    field("queue", "Queue"),
    h("label", {}, "Tag", h("input", { name: "tag", value: tag, placeholder: "key=value", pattern: "[^=]+=.*", autocomplete: "off", type: "search" })),
    h("label", {}, "Created", h("select", { name: "minutes" }, ages)),
    h("button", {}, "Search"),
  );
  const list = table(["Run", "Workflow", "Status", "Queue", ">Created", ">Took"], page.runs, (run) => run.id, (run) => [
    runLink(run.id),
    run.workflow,
    badge(run.status),
    run.queue,
    relative(run.created_at),
    run.finished_at ? between(run.created_at, run.finished_at) : h("span.faint", {}, "–"),
  ], "No run matches.");
  const content = [
    h("div.heading", {}, h("h1", {}, "Runs"), h("nav.choice", { "aria-label": "Status" }, statuses)),
    h("section.card", {}, form, list),
    h(
      "nav.pages",
      { "aria-label": "More runs" },
      after && h("a.button", { href: href("runs", filter) }, "First page"),
      page.next && h("a.button", { href: href("runs", { ...filter, after: page.next }) }, "Next page"),
    ),
  ];
  return { title: "Runs", content };
}
