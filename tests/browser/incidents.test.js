// The dashboard in an incident: with many runs, a long one, a hung step, or a database that is away.

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { confirm, durable, env, lines, onPage, press, shoot, status, url } from "./support.js";

const ids = (page) => page.locator("tbody tr a.id").allInnerTexts();
const refreshed = async (page, times = 1) => {
  while (times--) await page.waitForResponse(/api\/runs?\?|api\/runs$/);
};

/** A proxy for the database. While it is silent it drops whatever it is sent, and the connections of that time never carry anything again. */
async function proxy() {
  const [database, sockets] = [new URL(env.DATABASE_URL), new Set()];
  const [host, port] = [database.hostname, Number(database.port)];
  let isSilent = false;
  const server = createServer((client) => {
    const pair = isSilent ? [client] : [client, connect(port, host)];
    for (const socket of pair) sockets.add(socket.setNoDelay().on("error", () => {}));
    if (!isSilent) client.pipe(pair[1]).pipe(client);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  database.port = server.address().port;
  return {
    url: database.href,
    setSilent: (silent) => ((isSilent = silent), silent && sockets.forEach((socket) => socket.unpipe())),
    close: () => (server.close(), sockets.forEach((socket) => socket.destroy())),
  };
}

onPage("a database that goes silent brings a warning that stays in view, and the page recovers", async (page) => {
  const link = await proxy();
  try {
    const own = await lines("durable-command", ["dashboard", "--listen", "127.0.0.1:0"], { DATABASE_URL: link.url })();
    await page.goto(`${own}#/run?id=stocktake-1`);
    await status(page, "failed");
    const [warning, began] = [page.getByText("Not updating since"), Date.now()];
    link.setSilent(true);
    await warning.waitFor();
    const warnedAfter = Date.now() - began;
    await page.evaluate(() => scrollTo(0, 5000));
    assert.ok(await page.evaluate(() => scrollY === 5000));
    const { y, height } = await warning.boundingBox();
    assert.ok(y >= 0 && y + height <= 800);
    await warning.filter({ hasText: "database" }).waitFor();
    const ended = Date.now();
    link.setSilent(false);
    await warning.waitFor({ state: "hidden" });
    console.log(`warned after ${warnedAfter} ms, and recovered after ${Date.now() - ended} ms`);
  } finally {
    link.close();
  }
});

onPage("in a long run, the step that failed is named, and any step can be found", async (page) => {
  const steps = () => page.locator("button.row").evaluateAll((rows) => rows.map((row) => row.dataset.step));
  await page.goto(`${url}#/run?id=stocktake-1`);
  await status(page, "failed");
  assert.match(await page.locator(".notice").innerText(), /The step "shelf\/3\/count" failed: the shelf is missing/);
  assert.ok(!(await steps()).includes("shelf/3/count"));
  await page.getByRole("link", { name: "Failures" }).click();
  await page.locator('.row[data-step="shelf/3/count"]').waitFor();
  assert.deepEqual(await steps(), ["shelf/3/count"]);
  await page.getByRole("link", { name: "All steps" }).click();
  await page.getByRole("link", { name: "Earlier steps" }).waitFor();
  await page.getByLabel("Find a step by its key").fill("/117/");
  await page.keyboard.press("Enter");
  await page.locator('.row[data-step="shelf/117/count"]').waitFor();
  assert.deepEqual(await steps(), ["shelf/117/count"]);
  await shoot(page, "search");
});

onPage("a value under a mistyped key is refused with the key that is meant", async (page) => {
  await page.goto(`${url}#/run?id=order-125`);
  await status(page, "stalled");
  await press(page, "Supply");
  await page.getByLabel("Step key").fill("shpi");
  await page.getByLabel("Value, as JSON").fill('"parcel"');
  await confirm(page);
  await page.locator("dialog").getByText('you may mean "ship"').waitFor();
  assert.deepEqual(JSON.parse(durable("show", "order-125", "--json")).actions, []);
});

onPage("an action that can only be refused is disabled, with the reason", async (page) => {
  durable("start", "trip", '{"number": 7}', "--id", "undone");
  const cases = [["order-125", "stalled", "Request", /could not answer/], ["import-0", "completed", "Retry", /has not failed/], ["undone", "failed", "Retry", /compensation/]];
  for (const [id, state, name, reason] of cases) {
    await page.goto(`${url}#/run?id=${id}`);
    await page.getByRole("heading", { name: `${id} ${state}` }).waitFor();
    const button = page.getByRole("button", { name, exact: true, disabled: true });
    assert.match(await button.getAttribute("title"), reason);
    await button.press("Enter");
    await page.locator("#toast").getByText(reason).waitFor();
    assert.equal(await page.locator("dialog[open]").count(), 0);
  }
  assert.ok(await page.getByRole("button", { name: "Fork", exact: true }).isEnabled());
});

onPage("what stopped last is found among older runs, with several statuses at once", async (page) => {
  durable("resume", "order-125");
  await page.goto(`${url}#/runs?prefix=order-12`);
  await page.getByRole("link", { name: "failed", exact: true }).click();
  await page.locator(".choice [aria-current]", { hasText: "failed" }).waitFor();
  await page.getByRole("link", { name: "stalled", exact: true }).click();
  await page.locator("tbody tr", { hasText: "order-125" }).waitFor();
  assert.deepEqual((await ids(page)).slice(0, 2), ["order-123", "order-125"]);
  await page.getByLabel("Order by").selectOption("stopped");
  await page.getByLabel("When").selectOption("60");
  await press(page, "Search");
  await page.locator("tbody tr:first-child", { hasText: "order-125" }).waitFor();
  assert.ok((await ids(page)).includes("order-123"));
});

onPage("typing, and the row under the pointer, stay put while the page refreshes", async (page) => {
  await page.goto(`${url}#/runs`);
  await page.getByLabel("Queue").fill("def");
  await page.getByLabel("When").selectOption("60");
  await page.getByRole("link", { name: "running", exact: true }).last().click();
  await page.locator(".choice [aria-current]", { hasText: "running" }).waitFor();
  const row = page.locator("tbody tr").first();
  await row.hover();
  const [before, place] = [await ids(page), await row.boundingBox()];
  await page.locator("#held").waitFor();
  await refreshed(page, 2);
  assert.deepEqual([await ids(page), await row.boundingBox()], [before, place]);
  assert.deepEqual([await page.getByLabel("Queue").inputValue(), await page.getByLabel("When").inputValue()], ["def", "60"]);
  await page.mouse.move(0, 0);
  await page.locator("#held").waitFor({ state: "hidden" });
  assert.notDeepEqual(await ids(page), before);

  await page.getByLabel("Queue").fill("x".repeat(200));
  await page.keyboard.press("Enter");
  await page.getByText("the limit is 128").waitFor();
  assert.equal(await page.getByLabel("Queue").inputValue(), "x".repeat(200));
});

onPage("a hung step is found and interrupted", async (page) => {
  await page.goto(`${url}#/running`);
  const row = page.locator("tbody tr", { hasText: "order-122" });
  await row.getByText("ship").waitFor();
  await shoot(page, "running");
  await row.getByRole("button", { name: "Interrupt" }).click();
  await confirm(page);
  await page.getByText("Interrupt order-122: done").waitFor();
  await page.goto(`${url}#/run?id=order-122`);
  await status(page, "completed");
});

onPage("a run and a workflow are paused and unpaused, and a callback is completed", async (page) => {
  await page.goto(`${url}#/run?id=review-1`);
  await page.locator('[data-key="Progress"]').getByRole("button", { name: "Show" }).click();
  assert.equal(await page.locator("dialog pre").innerText(), '"with the reviewer"');
  await page.keyboard.press("Escape");
  await press(page, "Pause");
  await confirm(page);
  await page.getByText("It is paused, by visitor").waitFor();
  await press(page, "Unpause");
  await confirm(page);
  await press(page, "Complete it");
  await page.locator("dialog textarea").fill("true");
  await confirm(page);
  await status(page, "completed");

  await page.keyboard.press("w");
  const row = page.locator('[data-key="trip"]');
  await row.getByRole("button", { name: "Pause" }).click();
  await page.keyboard.type("the airline is down\n");
  await row.getByText(/pause by visitor.*the airline is down/).waitFor();
  await shoot(page, "workflows");
  await row.getByRole("button", { name: "Unpause" }).click();
  await confirm(page);
  await row.getByText("active").waitFor();
});

onPage("failures read as one problem, and a bulk action on it has a dry run, progress, a stop and a record", async (page) => {
  for (let n = 0; n < 30; n++) durable("start", "stocktake", '{"shelves": 4}', "--id", `shelves-${n}`);
  await page.goto(`${url}#/problems`);
  const problem = page.locator("tbody tr", { hasText: "the shelf is missing" });
  await problem.getByRole("link", { name: "31", exact: true }).waitFor();
  await shoot(page, "problems");
  await problem.getByRole("button", { name: "Retry…" }).click();
  await page.getByText("In a dry run, 31 would be done and 0 refused.").waitFor();
  await page.getByLabel("At most this many runs a second").fill("1");
  await page.getByLabel("Why (for the record)").fill("the shelf is back");
  await shoot(page, "bulk");
  await page.getByRole("button", { name: "Retry 31 runs" }).click();
  const record = page.locator("tbody tr", { hasText: "the shelf is back" });
  await record.getByText(/^[1-9]\d* done and 0 refused, of 31/).waitFor();
  await shoot(page, "actions");
  await record.getByRole("button", { name: "Stop" }).click();
  await record.getByText("stopped", { exact: true }).waitFor();
  const [{ done, operator, stopped_by }] = JSON.parse(durable("actions", "--json"));
  assert.deepEqual([done < 31, operator, stopped_by], [true, "visitor", "visitor"]);

  await page.goto(`${url}#/runs?prefix=shelves-`);
  for (const id of ["shelves-1", "shelves-10"]) await page.locator(`input[value="${id}"]`).check();
  await shoot(page, "selection");
  await press(page, "Delete…");
  await page.getByRole("button", { name: "Delete 2 runs" }).click();
  await page.getByText("2 done and 0 refused, of 2").waitFor();
  assert.equal(JSON.parse(durable("count", "--prefix", "shelves-", "--json")).total, 28);
});

onPage("while a Citus node is down, every page says that it is partial", async (page) => {
  let nodes = ["node-2:5432"];
  await page.route("**/api/settings", async (route) => route.fulfill({ json: { ...(await (await route.fetch()).json()), nodes_down: nodes } }));
  await page.goto("about:blank");
  await page.goto(`${url}#/runs`);
  const warning = page.getByText("Lists and counts are partial");
  assert.match(await warning.innerText(), /node-2:5432/);
  nodes = [];
  await warning.waitFor({ state: "hidden" });
});
