// Runs `examples/dashboard` and headless Chromium for the tests of one file. `.ci/run` builds what this runs.
// With SCREENSHOTS set to a folder, the tests save each page there.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { after, before, test } from "node:test";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

const BUILT = `${process.env.CARGO_TARGET_DIR ?? fileURLToPath(new URL("../../target", import.meta.url))}/debug`;
export const HOSTILE = `<img src=x onerror="document.title='run'"></script>&amp;/../?#%`;
export const children = [];
let browser;
export let url, env;

export function lines(program, args, env) {
  const child = spawn(`${BUILT}/${program}`, args, { env, stdio: ["ignore", "pipe", "inherit"] });
  children.push(child);
  const read = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  return async () => (await read.next()).value;
}

export const durable = (...args) => execFileSync(`${BUILT}/durable-command`, args, { env, encoding: "utf8", stdio: "pipe" });

before(async () => {
  const { DATABASE_URL, ...rest } = process.env;
  const next = lines("examples/dashboard", [], rest);
  url = /http:\S+/.exec(await next())[0];
  env = { DATABASE_URL: /'(.*)'/.exec(await next())[1] };
  const executablePath = process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
});

after(async () => {
  await browser?.close();
  for (const child of children) child.kill("SIGINT");
});

/** Runs a test on a page, which must meet no script error, breach of its policy, or other host. */
export function onPage(name, work, options = {}) {
  test(name, { timeout: 120_000 }, async () => {
    const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, ...options });
    const [page, faults] = [await context.newPage(), []];
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (message) => message.text().includes("Content Security Policy") && faults.push(message.text()));
    page.on("request", (request) => new URL(request.url()).hostname === "127.0.0.1" || faults.push(request.url()));
    await work(page, faults);
    assert.deepEqual(faults, []);
    await context.close();
  });
}

export const shoot = (page, name) => process.env.SCREENSHOTS && page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
export const status = (page, text) => page.locator("h1 .badge", { hasText: text }).waitFor();
export const press = (page, name) => page.locator("main").getByRole("button", { name, exact: true }).click();
export const confirm = (page) => page.locator("dialog button.primary").click();
