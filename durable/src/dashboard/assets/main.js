// Routing, refreshing, and the keyboard.

import { actOnRun, operate, showKeys, showPayload, start } from "./actions.js";
import { Refused, get, href, messageOf, withStorage } from "./api.js";
import { actOnRuns, actions, stopBulk } from "./bulk.js";
import { close, toast } from "./dialog.js";
import { h, one } from "./dom.js";
import { checkup, queues, running, schedules, workers, workflows } from "./fleet.js";
import { overview } from "./overview.js";
import { problems } from "./problems.js";
import { openSteps, run } from "./run.js";
import { runs } from "./runs.js";
import { update } from "./update.js";

const [EVERY_MS, LONGEST_PAUSE_MS] = [2000, 15_000];
/** The page counts as stale once a refresh has taken this long. */
const STALE_AFTER_MS = 5000;
/** For how long after the pointer or the keyboard was last used the rows stay in place. */
const HOLD_MS = 30_000;
/** @type {Map<string, Page>} */
const PAGES = new Map(Object.entries({ "": overview, runs, run, problems, running, workflows, queues, schedules, workers, actions, checkup }));

const main = one("main");
const links = [...one("header nav").querySelectorAll("a")];
/** @type {Settings | undefined} */
let settings;
/** What is on show: the URL's hash, which page and run that is, and when it was read. */
let shown = { hash: "", view: /** @type {string | undefined} */ (undefined), at: new Date() };
let [latest, timer, lastTook, usedAt] = [0, 0, 0, -Infinity];

/** @param {string} why Empty if the page is up to date. */
function setStale(why) {
  const textContent = why && `Not updating since ${shown.at.toLocaleTimeString()}. ${why}. Trying again.`;
  Object.assign(one("#refresh-error"), { hidden: !why, textContent });
}

/** The row that the user has selected or is aiming at, if any. */
function rowInUse() {
  const aimed = () => main.querySelector("tbody tr:hover, .row:hover") ?? main.querySelector("tbody :focus-visible, .row:focus-visible");
  return main.querySelector("tbody :checked") ?? (performance.now() - usedAt < HOLD_MS ? aimed() : null);
}

/** @param {Content} content @param {Element | null} row It stays where it is on the screen. */
function display(content, row) {
  const top = row?.getBoundingClientRect().top ?? 0;
  one("#held").hidden = !update(main, content, row);
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - top);
}

/** @param {boolean} isAsked Whether the user has brought this refresh about, and so expects the page to change. */
async function refresh(isAsked = true) {
  clearTimeout(timer);
  timer = setTimeout(() => setStale("The server is not answering"), STALE_AFTER_MS);
  const [refreshId, began, at, hash] = [++latest, performance.now(), new Date(), location.hash];
  const [, name = "", query = ""] = /^#\/([^?]*)\??(.*)$/s.exec(hash) ?? [];
  const params = new URLSearchParams(query);
  const view = `${name} ${params.get("id")}`;
  /** @type {Awaited<ReturnType<Page>> | undefined} */
  let page;
  let failure = "";
  try {
    settings ??= /** @type {Settings} */ (await get("settings"));
    one("#mode").textContent = [settings.schema !== "durable" && settings.schema, !settings.allows_actions && "read-only"].filter(Boolean).join(" · ");
    page = await (PAGES.get(name) ?? overview)(params, settings);
    if (settings.nodes_down) settings = /** @type {Settings} */ (await get("settings"));
    const down = settings.nodes_down?.join(", ") ?? "";
    Object.assign(one("#partial"), { hidden: !down, textContent: down && `Lists and counts are partial: they lack the runs on ${down}, which the coordinator cannot reach.` });
  } catch (error) {
    if (error instanceof Refused && [400, 404].includes(error.status)) {
      page = { title: "Nothing to show", content: h("section.card", {}, h("p.empty", {}, error.message), h("nav.pages", {}, h("a.button", { href: href("runs") }, "All runs"))) };
    } else {
      failure = messageOf(error);
    }
  }
  // A newer refresh has begun meanwhile, so this result is out of date.
  if (refreshId !== latest) return;
  clearTimeout(timer);
  setStale(failure);
  if (shown.view !== view) {
    main.replaceChildren();
    shown.view &&= "none";
  }
  if (page) {
    if (shown.hash !== hash) select(false);
    display(page.content, isAsked || shown.hash !== hash ? null : rowInUse());
    document.title = `${page.title} · durable`;
    if (shown.view && shown.view !== view) main.focus({ preventScroll: true });
    if (shown.view && (shown.view !== view || (shown.hash !== hash && name === "runs"))) scrollTo(0, 0);
    shown = { hash, view, at };
  }
  for (const link of links) link.ariaCurrent = link.hash === href(name === "run" ? "runs" : name) ? "page" : null;
  // An open tab must add little load to a slow database. One refresh that an outage held up is no sign of that, so it takes two.
  const took = failure ? 0 : performance.now() - began;
  const pause = Math.min(Math.max(EVERY_MS, 4 * Math.min(took, lastTook)), LONGEST_PAUSE_MS);
  lastTook = took;
  if (!document.hidden) timer = setTimeout(() => refresh(false), pause);
}

/** Shows what an action has changed, and what goes on to change, though the pointer may rest on a row. */
function refreshAfterAction() {
  usedAt = -Infinity;
  refresh();
}

/** @param {boolean} isSelected */
function select(isSelected) {
  for (const box of main.querySelectorAll("tbody input")) /** @type {HTMLInputElement} */ (box).checked = isSelected;
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const theme = (dataset.theme = isDark ? "light" : "dark");
  withStorage(() => localStorage.setItem("durable-theme", theme));
}

/** @param {number} by */
function moveToRow(by) {
  const rows = /** @type {HTMLElement[]} */ ([...main.querySelectorAll("tbody td:first-child a, button.row")]);
  rows[Math.min(Math.max(rows.findIndex((row) => row === document.activeElement) + by, 0), rows.length - 1)]?.focus();
}

/** @type {Record<string, Handler>} */
const BUTTONS = {
  payload: showPayload,
  act: actOnRun,
  bulk: actOnRuns,
  stop: stopBulk,
  operate,
  start,
  select: () => select(main.querySelector("tbody input:not(:checked)") !== null),
  step: ({ step = "" }) => (openSteps.delete(step) || openSteps.add(step), refresh()),
};

/** These work before the server has answered. @type {Record<string, () => void>} */
const OWN_BUTTONS = { theme: switchTheme, keys: showKeys, close };

/** @type {Record<string, () => void>} */
const KEYS = {
  "/": () => one("#find input").focus(),
  "?": showKeys,
  t: switchTheme,
  j: () => moveToRow(1),
  k: () => moveToRow(-1),
  ...Object.fromEntries(links.map((link) => [link.ariaKeyShortcuts, () => link.click()])),
};

addEventListener("click", ({ target }) => {
  const button = target instanceof Element ? target.closest("[data-do]") : null;
  if (!(button instanceof HTMLElement)) return;
  const what = button.dataset.do ?? "";
  if (button.dataset.refusal) toast(button.title);
  else if (what in OWN_BUTTONS) OWN_BUTTONS[what]();
  else if (settings) BUTTONS[what]({ ...button.dataset }, { settings, refresh: refreshAfterAction });
});

addEventListener("pointermove", () => (usedAt = performance.now()));

addEventListener("keydown", (event) => {
  if (event.target instanceof Element && event.target.closest("input:not([type=checkbox]), textarea, select, dialog[open]")) return;
  usedAt = performance.now();
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});

addEventListener("submit", async (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (form.closest("dialog")) return;
  event.preventDefault();
  const fields = new FormData(form);
  let target = href(form.dataset.page ?? "runs", Object.fromEntries([...fields.keys()].map((name) => [name, fields.getAll(name).map(String)])));
  if (form.id === "find") {
    const prefix = String(fields.get("prefix")).trim();
    /** @type {{ runs: Run[] } | null} */
    const found = await get("runs", { prefix }).catch(() => null);
    target = found?.runs[0]?.id === prefix ? href("run", { id: prefix }) : href("runs", { prefix });
    if (found && new FormData(form).get("prefix") === fields.get("prefix")) form.reset();
  }
  location.hash = target;
});

addEventListener("hashchange", () => (openSteps.clear(), close(), refreshAfterAction()));
document.addEventListener("visibilitychange", () => document.hidden || refresh(false));
withStorage(() => (document.documentElement.dataset.theme = localStorage.getItem("durable-theme") ?? ""));
refresh();
