// Requests to the server, and links within the page.

/** @param {Params} params */
function query(params) {
  const given = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return given.length ? "?" + new URLSearchParams(given.map(([name, value]) => [name, String(value)])) : "";
}

/** @param {string} page @param {Params} params */
export function href(page, params = {}) {
  return `#/${page}${query(params)}`;
}

/** @param {string} path @param {Params} params */
export function address(path, params = {}) {
  const url = new URL(`../api/${path}${query(params)}`, import.meta.url);
  // The page's URL may hold credentials, which `fetch` refuses. The browser remembers them and sends them anyway.
  url.username = url.password = "";
  return url.href;
}

export class Refused extends Error {
  /** @param {string} message @param {number} status */
  constructor(message, status) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.status = status;
  }
}

/** @param {string} url @param {RequestInit} options @returns {Promise<string>} */
export async function request(url, options = {}) {
  const response = await fetch(url, options);
  const text = await response.text();
  if (response.ok) return text;
  const isOurs = response.headers.get("content-type") === "application/json";
  throw new Refused((isOurs ? JSON.parse(text).error : text.slice(0, 200)) || `the server answered ${response.status}`, response.status);
}

/** @template T @param {string} path @param {Params} params @returns {Promise<T>} */
export async function get(path, params = {}) {
  return JSON.parse(await request(address(path, params)));
}

/** @param {string} path @param {Params} body @returns {Promise<{ id?: string, fork_id?: string | null, answer?: string | null, steps?: Redone[], compensations?: Redone[], maybe_undone?: Redone[] }>} */
export async function post(path, body) {
  const headers = { "content-type": "application/json", "x-durable-action": "1" };
  return JSON.parse(await request(address(path), { method: "POST", headers, body: JSON.stringify(body) }));
}
