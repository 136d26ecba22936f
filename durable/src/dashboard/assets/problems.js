// The runs that have failed or stalled, grouped by step and cause.

import { get, href, pairs } from "./api.js";
import { button, h, heading, table } from "./dom.js";
import { badge, number, relative, runLink } from "./format.js";
import { searchOf } from "./runs.js";

const PERIODS = { 60: "1 hour", 1440: "24 hours", 10080: "7 days", "": "All" };

/** @type {Page} */
export async function problems(params, { allows_actions }) {
  const minutes = params.get("minutes") ?? "";
  /** @type {{ problems: Problem[], is_partial: boolean }} */
  const { problems, is_partial } = await get("problems", searchOf(new URLSearchParams({ minutes, by: "stopped" })));
  const periods = Object.entries(PERIODS).map(([value, label]) =>
    h("a", { href: href("problems", { minutes: value }), "aria-current": value === minutes && "true" }, label),
  );
  const list = table([">Runs", "Workflow", "Status", "Step", "Cause", "Latest", ">First", ">Last", ">"], problems, (it) => it.key, (it) => {
    const runs = { problem: it.key, workflow: it.workflow, status: it.status, by: "stopped", minutes };
    const [label, action] = it.status === "stalled" ? ["Resume…", "resume"] : ["Retry…", "retry"];
    return [
      h("a", { href: href("runs", runs) }, number(it.runs)),
      it.workflow,
      badge(it.status),
      it.step ? h("code", {}, it.step) : h("span.faint", {}, "–"),
      it.cause,
      runLink(it.example),
      relative(it.first_at),
      relative(it.last_at),
      allows_actions && button(label, { do: "bulk", action, search: String(new URLSearchParams(pairs(runs))) }),
    ];
  }, "No run has failed or stalled.");
  const content = [
    heading("Problems", h("nav.choice", { "aria-label": "Period" }, periods)),
    h("section.card", {}, list),
    is_partial && h("p.faint", {}, "Only the 10,000 runs that stopped last are counted here. An action reaches the others too."),
  ];
  return { title: "Problems", content };
}
