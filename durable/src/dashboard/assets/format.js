// Formats times, numbers, statuses and JSON for display.

import { href } from "./api.js";
import { h } from "./dom.js";

export const STATUSES = ["queued", "running", "waiting", "stalled", "completed", "failed", "cancelled"];

/** @param {number} ms */
export function duration(ms) {
  const s = Math.max(ms, 0) / 1000;
  if (s < 1) return `${Math.round(s * 1000)} ms`;
  if (s < 60) return `${s.toFixed(s < 10 ? 1 : 0)} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${Math.floor(s % 60)} s`;
  if (s < 86400) return `${Math.floor(s / 3600)} h ${Math.floor((s / 60) % 60)} min`;
  return `${Math.floor(s / 86400)} d ${Math.floor((s / 3600) % 24)} h`;
}

/** @param {string} from @param {string} to */
export function between(from, to) {
  return duration(Date.parse(to) - Date.parse(from));
}

/** @param {string | null} time @param {number} now @returns {Content} */
export function relative(time, now = Date.now()) {
  if (!time) return h("span.faint", {}, "–");
  const ms = now - Date.parse(time);
  const size = duration(Math.round(Math.abs(ms) / 1000) * 1000).split(" ").slice(0, 2).join(" ").replace(".0", "");
  const text = Math.abs(ms) < 1000 ? "just now" : ms > 0 ? `${size} ago` : `in ${size}`;
  return h("time", { datetime: time, title: time }, text);
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: 1 });
}

/** @param {string} status @param {string} text */
export function badge(status, text = status) {
  return h("span.badge", { "data-status": status }, text);
}

/** @param {Run} run */
export function runBadges({ status, paused }) {
  return [badge(status), paused && [" ", badge("waiting", "paused")]];
}

/** @param {string} word */
export function capitalised(word) {
  return word.charAt(0).toUpperCase() + word.slice(1);
}

/** Links to a run. A child's id begins with a UUID, which is shortened. @param {string} id @param {string} text */
export function runLink(id, text = id.replace(/^([0-9a-f]{8})[0-9a-f-]{28}(?=\/)/, "$1…")) {
  return h("a.id", { href: href("run", { id }), title: id }, text);
}

/** @param {Failure} failure */
export function failureText({ message, causes }) {
  return [message, ...causes].join(": ");
}

/**
 * Indents JSON without parsing it, which would round large numbers.
 * @param {string} json
 */
export function indent(json) {
  let depth = 0;
  const line = () => "\n" + "  ".repeat(Math.max(Math.min(depth, 20), 0));
  return json.replace(/"(?:[^"\\]|\\.)*"?|\[\]|\{\}|, |[[\]{}]/g, (token) => {
    if (token === "[" || token === "{") return depth++, token + line();
    if (token === "]" || token === "}") return depth--, line() + token;
    return token === ", " ? "," + line() : token;
  });
}
