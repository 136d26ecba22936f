// The list of runs.

import { Refused, get, href, pairs } from "./api.js";
import { bulkBar } from "./bulk.js";
import { h, heading, table } from "./dom.js";
import { STATUSES, between, relative, runBadges, runLink } from "./format.js";

const ORDERS = { "": "Created", stopped: "Finished or stalled" };
const AGES = { "": "At any time", 15: "In the last 15 minutes", 60: "In the last hour", 1440: "In the last 24 hours", 10080: "In the last 7 days" };

/** The filter that the server takes, from the one in a page's address. @param {URLSearchParams} params @returns {Params} */
export function searchOf(params) {
  const { workflow, queue, prefix, paused, problem, minutes, by } = Object.fromEntries(params);
  const since = Number(minutes) > 0 ? new Date(Math.max(Date.now() - Number(minutes) * 60_000, 0)).toISOString() : null;
  const time = by === "stopped" ? { stopped: 1, stopped_since: since } : { since };
  return { status: params.getAll("status"), tag: params.getAll("tag"), workflow, queue, prefix, paused, problem, ...time };
}

/** @param {URLSearchParams} params @param {Params} filter */
function form(params, { status, paused, problem }) {
  /** @param {string} name @param {string} label */
  const field = (name, label) => h("label", {}, label, h("input", { name, value: params.get(name), autocomplete: "off", type: "search" }));
  /** @param {string} name @param {string} label @param {Record<string, string>} options */
  const select = (name, label, options) => {
    const chosen = params.get(name) ?? "";
    const all = { ...(Object.hasOwn(options, chosen) ? {} : { [chosen]: `In the last ${chosen} minutes` }), ...options };
    return h("label", {}, label, h("select", { name }, Object.entries(all).map(([value, text]) => h("option", { value, selected: value === chosen }, text))));
  };
  const tags = [...params.getAll("tag"), ""].map((value, place) =>
    h("label", { "data-key": place }, place ? "And with" : "Tag", h("input", { name: "tag", value, placeholder: "key=value", pattern: "[^=]+=.*", autocomplete: "off", type: "search" })),
  );
  return h(
    "form.filters",
    {},
    field("prefix", "Id begins with"),
    field("workflow", "Workflow"),
    field("queue", "Queue"),
    tags,
    select("by", "Order by", ORDERS),
    select("minutes", "When", AGES),
    h("button", {}, "Search"),
    pairs({ status, paused, problem }).map(([name, value]) => h("input", { type: "hidden", name, value })),
  );
}

/** @type {Page} */
export async function runs(params, { allows_actions }) {
  const { after, ...given } = Object.fromEntries(params);
  const chosen = params.getAll("status");
  /** @type {Params} */
  const filter = { ...given, status: chosen, tag: params.getAll("tag") };
  let empty = "No run matches.";
  /** @type {{ runs: Run[], next?: string | null }} */
  const page = await get("runs", { ...searchOf(params), after }).catch((error) => {
    // The form stays, so that the mistake can be corrected.
    if (!(error instanceof Refused && error.status === 400)) throw error;
    empty = error.message;
    return { runs: [] };
  });

  /** @param {string} label @param {boolean} isOn @param {Params} change */
  const toggle = (label, isOn, change) => h("a", { href: href("runs", { ...filter, ...change }), "aria-current": isOn && "true" }, label);
  const toggles = [
    toggle("all", !chosen.length && !given.paused && !given.problem, { status: null, paused: null, problem: null }),
    STATUSES.map((it) => toggle(it, chosen.includes(it), { status: chosen.includes(it) ? chosen.filter((other) => other !== it) : [...chosen, it] })),
    toggle("paused", Boolean(given.paused), { paused: given.paused ? null : 1 }),
    given.problem && toggle("one problem", true, { problem: null }),
  ];
  const list = table(["Run", "Workflow", "Status", "Queue", ">Created", ">Stopped", ">Took"], page.runs, (run) => run.id, (run) => [
    [allows_actions && h("input", { type: "checkbox", value: run.id, "aria-label": "Select this run" }), runLink(run.id)],
    run.workflow,
    runBadges(run),
    run.queue,
    relative(run.created_at),
    relative(run.stopped_at),
    run.finished_at ? between(run.created_at, run.finished_at) : h("span.faint", {}, "–"),
  ], empty);
  const content = [
    heading("Runs", h("nav.choice", { "aria-label": "Status" }, toggles)),
    h("section.card", {}, form(params, filter), allows_actions && page.runs.length > 0 && bulkBar(), list),
    h(
      "nav.pages",
      { "aria-label": "More runs" },
      after && h("a.button", { href: href("runs", filter) }, "First page"),
      page.next && h("a.button", { href: href("runs", { ...filter, after: page.next }) }, "Next page"),
    ),
  ];
  return { title: "Runs", content };
}
