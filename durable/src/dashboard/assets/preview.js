// The list of what a retry, a fork or a supplied value will make run again, which the server finds with a dry run.

import { post } from "./api.js";
import { h } from "./dom.js";

const LONGEST_LIST = 200;

/** @param {string} title @param {Redone[]} steps @param {string | undefined} id */
function list(title, steps, id) {
  const items = steps.slice(0, LONGEST_LIST).map(({ run, key }) => h("li", {}, h("code", {}, key), run !== id && [" in ", h("code", {}, run)]));
  const more = steps.length > LONGEST_LIST && h("li.faint", {}, `and ${steps.length - LONGEST_LIST} more`);
  return steps.length > 0 && [h("p", {}, `${title} (${steps.length})`), h("ul", { tabindex: 0 }, items, more)];
}

export class Preview {
  element = h("div.preview", { role: "status" });
  /** The request that was made last, and the one whose answer is shown. */
  #asked = "";
  #shown = "";

  /**
   * Shows the list for this action. Returns whether the action may be sent: the user has seen the list, or nothing is repeated.
   * @param {Params} action
   */
  async update({ action, id, key, new_id, even_if_compensated, ahead }) {
    const dryRun = { action, id, key, new_id, even_if_compensated, ahead, json: "null", dry_run: true };
    const asked = (this.#asked = JSON.stringify(dryRun));
    if (action !== "retry" && !key) return false;
    /** @type {Answer} */
    const { steps = [], compensations = [], maybe_undone = [] } = await post("run", dryRun).catch((error) => {
      if (asked === this.#asked) this.#show("", null);
      throw error;
    });
    if (asked !== this.#asked) return false;
    const repeated = steps.filter((step) => step.had_succeeded);
    const answer = JSON.stringify([steps, compensations, maybe_undone]);
    const wasShown = answer === this.#shown;
    this.#show(answer, [
      list("Kept, although a compensation may have undone them", maybe_undone, String(id)),
      list("Succeeded before, and will be repeated", repeated, String(id)),
      list("Will be tried again", steps.filter((step) => !step.had_succeeded), String(id)),
      list("Compensations that may run again", compensations, String(id)),
    ]);
    return wasShown || repeated.length + compensations.length + maybe_undone.length === 0;
  }

  /** @param {string} answer @param {Content} content */
  #show(answer, content) {
    this.#shown = answer;
    this.element.replaceChildren(h("div", {}, content));
  }
}
