// Requests to the server, and links within the page.

/** How long to wait for an answer. The server itself gives up on a silent database sooner. */
const [LONGEST_READ_MS, LONGEST_CHANGE_MS] = [30_000, 150_000];

/** An array stands for several values of one name. @param {Params} params @returns {string[][]} */
export function pairs(params) {
  const all = Object.entries(params).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  return all.filter(([, value]) => value != null && value !== "").map((pair) => pair.map(String));
}

/** @param {Params} params */
function query(params) {
  const text = String(new URLSearchParams(pairs(params)));
  return text && "?" + text;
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

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {string} url @param {RequestInit} options @returns {Promise<string>} */
export async function request(url, options = {}) {
  const signal = AbortSignal.timeout(options.body ? LONGEST_CHANGE_MS : LONGEST_READ_MS);
  let response, text;
  try {
    response = await fetch(url, { ...options, signal });
    text = await response.text();
  } catch {
    throw new Error("The server did not answer");
  }
  if (response.ok) return text;
  const isOurs = response.headers.get("content-type") === "application/json";
  throw new Refused((isOurs ? JSON.parse(text).error : text.slice(0, 200)) || `the server answered ${response.status}`, response.status);
}

/** @template T @param {string} path @param {Params} params @returns {Promise<T>} */
export async function get(path, params = {}) {
  return JSON.parse(await request(address(path, params)));
}

/** @template [T=Answer] @param {string} path @param {object} body @returns {Promise<T>} */
export async function post(path, body) {
  const headers = { "content-type": "application/json", "x-durable-action": "1" };
  return JSON.parse(await request(address(path), { method: "POST", headers, body: JSON.stringify(body) }));
}

/** Ignores errors, since a browser may block storage. @template T @param {() => T} use */
export function withStorage(use) {
  try {
    return use();
  } catch {}
}

/** After this long, to send the same change again is taken to be meant as another. */
const KEY_LIFETIME_MS = 15 * 60_000;
/** The deduplication keys of the changes that have had no answer. They outlast a reload. @type {Map<string, { key: string, until: number }>} */
const unanswered = new Map(withStorage(() => JSON.parse(sessionStorage.getItem("durable-unanswered") ?? "[]")));

/** @param {string} change @param {string | undefined} key */
function remember(change, key) {
  if (key) unanswered.set(change, { key, until: Date.now() + KEY_LIFETIME_MS });
  else unanswered.delete(change);
  withStorage(() => sessionStorage.setItem("durable-unanswered", JSON.stringify([...unanswered].filter(([, it]) => it.until > Date.now()))));
}

/** @param {string} change */
function keyOf(change) {
  const found = unanswered.get(change);
  return found && found.until > Date.now() ? found.key : undefined;
}

/** A hash of what the change does, since no payload must go into storage. @param {string} path @param {Change} body */
function nameOf(path, { reason, per_second, ...what }) {
  const text = JSON.stringify([path, what]);
  let hash = 0;
  for (let at = 0; at < text.length; at++) hash = (Math.imul(hash, 16_777_619) ^ text.charCodeAt(at)) | 0;
  return `${text.length} ${hash}`;
}

/** @param {string} path @param {Change} body */
export function isUnanswered(path, body) {
  return keyOf(nameOf(path, body)) !== undefined;
}

/**
 * Sends a change. Until one has been answered, it goes under the same key each time, so the server makes it only once.
 * @param {string} path @param {Change} body
 */
export async function change(path, body) {
  const name = nameOf(path, body);
  // A pause is safe to repeat as it is, and under an old key it would be skipped although someone had undone it since.
  const earlier = /pause$/.test(body.action) ? undefined : keyOf(name);
  const dedupe_key = earlier ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  remember(name, dedupe_key);
  try {
    const answer = await post(path, { ...body, dedupe_key });
    remember(name, undefined);
    return answer;
  } catch (error) {
    if (!(error instanceof Refused) || error.status >= 500 || error.status === 408) {
      throw new Error(`${messageOf(error)}. It may have been done. Sending it again is safe, and will not do it twice.`);
    }
    // A refusal says nothing of an earlier try, unless it is the workflow's own answer to a request.
    if (!earlier || error.status === 422) remember(name, undefined);
    throw error;
  }
}
