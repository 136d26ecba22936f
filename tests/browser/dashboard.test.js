// The dashboard's pages, on the workload of `examples/dashboard`.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { HOSTILE, children, confirm, durable, env, lines, onPage, press, shoot, status, url } from "./support.js";

onPage("these tests notice a script error and a breach of the policy", async (page, faults) => {
  await page.goto(url);
  await Promise.all([page.waitForEvent("pageerror"), page.evaluate(() => void setTimeout(() => { throw new Error("planted"); }))]);
  assert.deepEqual(faults.splice(0), ["planted"]);
  const inline = () => document.head.append(Object.assign(document.createElement("script"), { text: "1" }));
  await Promise.all([page.waitForEvent("console"), page.evaluate(inline)]);
  assert.match(faults.splice(0).join(), /inline script/);
});

onPage("order 123 is found and mended from the keyboard", async (page) => {
  await page.goto(url);
  await page.getByRole("heading", { name: "Overview" }).waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type("order-123\n");
  await status(page, "failed");
  assert.match(await page.locator(".notice").innerText(), /The step "ship" failed: the carrier answered 503/);
  assert.equal(await page.locator('[data-key="ship"] .bar[data-status="failed"]').count(), 3);
  assert.deepEqual((await page.locator(".branch").allInnerTexts()).sort(), ["fraud", "tax"]);
  await shoot(page, "run");

  await page.keyboard.type("jj\n");
  await page.getByRole("button", { name: "Show the value" }).waitFor();
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  assert.match(await page.locator("dialog pre").innerText(), /^\d+(\.\d+)?$/);
  await page.keyboard.press("Escape");

  await page.getByRole("button", { name: "Retry" }).focus();
  await page.keyboard.type("\nthe carrier is back\n");
  await status(page, "completed");
  assert.match(await page.locator('[data-key="Actions"]').innerText(), /retry\s+visitor\s+the carrier is back/);
});

onPage("a stalled run takes a value, and a waiting one a signal", async (page) => {
  await page.goto(`${url}/#/run?id=order-125`);
  await status(page, "stalled");
  await press(page, "Supply");
  assert.equal(await page.getByLabel("Step key").inputValue(), "ship");
  await page.getByLabel("Value, as JSON").fill("parcel");
  await confirm(page);
  await page.locator("dialog").getByText("is not JSON").waitFor();
  await shoot(page, "dialog");
  await page.getByLabel("Value, as JSON").fill('"parcel"');
  await confirm(page);
  await status(page, "completed");

  await page.goto(`${url}/#/run?id=order-124`);
  await page.getByText('It waits for the signal "approval"').waitFor();
  await shoot(page, "waiting");
  await press(page, "Signal");
  await page.getByLabel("Payload, as JSON").fill("true");
  await confirm(page);
  await status(page, "completed");

  await page.locator('[data-key="ship"] button').click();
  await press(page, "Fork from here");
  await page.locator("dialog .preview").getByText("Succeeded before, and will be repeated (1)").waitFor();
  assert.equal(await page.locator("dialog .preview li").innerText(), "ship");
  await shoot(page, "fork");
  await confirm(page);
  await page.getByRole("heading", { name: "order-124-fork" }).waitFor();
  await press(page, "Delete");
  await confirm(page);
  await page.getByText("visitor deleted it").waitFor();
}, { colorScheme: "dark" });

onPage("a request shows its refusal or its answer", async (page) => {
  await page.goto(`${url}/#/run?id=card-1`);
  await page.getByText('It waits for the request "spend"').waitFor();
  await press(page, "Request");
  await page.getByLabel("Payload, as JSON").fill("9000");
  await confirm(page);
  await page.locator("dialog").getByText("only 5000 cents are left").waitFor();
  await page.getByLabel("Payload, as JSON").fill("1200");
  await confirm(page);
  assert.equal(await page.locator("dialog pre").innerText(), "3800");
});

onPage("the list updates itself under what is being typed, and filters", async (page) => {
  await page.goto(`${url}#/runs`);
  const first = await page.locator("tbody a").first().innerText();
  await page.getByLabel("Workflow").fill("import_");
  await page.locator("tbody tr:first-child", { hasNotText: first }).waitFor();
  await shoot(page, "runs");
  await page.keyboard.type("page\n");
  await page.waitForURL(/workflow=import_page/);
  await page.getByRole("link", { name: "completed" }).click();
  await page.locator('.choice [aria-current]', { hasText: "completed" }).waitFor();
  await page.locator("tbody tr").first().waitFor();
  const rows = await page.locator("tbody tr").allInnerTexts();
  assert.notEqual(rows.length, 0);
  for (const row of rows) assert.match(row, /import_page\s+completed/);
  await page.goto(`${url}#/run?id=import-0`);
  await page.locator('[data-key="Children"] tbody tr').nth(5).waitFor();
  await shoot(page, "children");
});

onPage("a tag is shown as text, and finds its runs by its link and by the form", async (page) => {
  const tag = `note=a=${HOSTILE}`;
  durable("start", "nobody-knows", "--id", "tagged", "--tag", tag);
  const findsIt = async () => {
    await page.locator("tbody tr:only-child", { hasText: "tagged" }).waitFor();
    assert.equal(await page.getByLabel("Tag").inputValue(), tag);
  };
  await page.goto(`${url}#/run?id=tagged`);
  await page.getByRole("link", { name: tag }).click();
  await findsIt();
  await page.goto(`${url}#/runs`);
  await page.locator("tbody tr").nth(1).waitFor();
  await page.getByLabel("Tag").fill(tag);
  await page.keyboard.press("Enter");
  await findsIt();
  durable("delete", "--tag", tag, "--yes");
});

onPage("queues, schedules and workers are shown and operated", async (page) => {
  await page.goto(`${url}#/queues`);
  await page.locator('[data-key="mail"]').getByRole("button", { name: "Pause" }).click();
  await confirm(page);
  await page.locator('[data-key="mail"]').getByText("paused").waitFor();
  assert.equal(JSON.parse(durable("queues", "--json")).find((queue) => queue.name === "mail").paused, true);
  await shoot(page, "queues");
  await page.keyboard.press("4");
  await press(page, "Run now");
  await confirm(page);
  await page.getByText("Trigger the schedule sales-report: done").waitFor();
  await page.keyboard.press("5");
  await page.getByText("imports, mail").waitFor();
  await shoot(page, "workers");
});

onPage("the overview has its charts, in the theme that was chosen", async (page) => {
  await page.goto(url);
  await page.locator('svg rect[data-status="completed"]:not([height="0"])').first().waitFor();
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await shoot(page, "overview");
  await page.keyboard.press("t");
  await page.reload();
  await page.getByRole("heading", { name: "Backlog" }).waitFor();
  assert.notEqual(await background(), light);
  await page.setViewportSize({ width: 390, height: 800 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
  await shoot(page, "narrow");
});

onPage("ids, names, reasons and payloads stay text", async (page) => {
  const input = `{"big": 12345678901234567891, "text": ${JSON.stringify(HOSTILE)}}`;
  durable("start", HOSTILE, input, "--id", HOSTILE, "--queue", HOSTILE, "--by", HOSTILE, "--reason", HOSTILE);
  for (const [hash, name] of [["", "Overview"], ["queues", "Queues"], [`runs?prefix=${encodeURIComponent("<img")}`, "Runs"]]) {
    await page.goto(`${url}#/${hash}`);
    // The last page, which has the same text, stays until this one has loaded.
    await page.getByRole("heading", { name, level: 1 }).waitFor();
    await page.locator("main").getByText(HOSTILE).first().waitFor();
    assert.equal(await page.locator("main img").count(), 0);
  }
  await page.locator("tbody a").click();
  await page.getByText("No live worker knows").waitFor();
  assert.equal(await page.locator("h1 .id").innerText(), HOSTILE);
  await press(page, "Input");
  assert.equal(await page.locator("dialog pre").innerText(), `{\n  "big": 12345678901234567891,\n  "text": ${JSON.stringify(HOSTILE)}\n}`);
  assert.equal(await page.locator("main img, dialog img").count(), 0);
});

onPage("another site's page cannot act", async (page) => {
  durable("start", "nobody", "--id", "victim");
  const other = createServer((_, response) => response.end("<title>other</title>")).listen(0, "127.0.0.1");
  await once(other, "listening");
  await page.goto(`http://127.0.0.1:${other.address().port}`);
  const tryToDelete = () => page.evaluate(async (target) => {
    const request = { method: "POST", body: '{"id": "victim", "action": "delete"}' };
    const headers = { "content-type": "application/json", "x-durable-action": "1" };
    const tries = [fetch(target, { ...request, mode: "no-cors" }), fetch(target, { ...request, headers })];
    return (await Promise.allSettled(tries)).map(({ status }) => status);
  }, `${url}/api/run`);
  const reached = await tryToDelete();
  other.close();
  assert.deepEqual(reached, ["fulfilled", "rejected"]);
  assert.match(durable("show", "victim"), /queued/);

  // From the dashboard's own page, the same requests do delete the run.
  await page.goto(url);
  assert.deepEqual(await tryToDelete(), ["fulfilled", "fulfilled"]);
  assert.throws(() => durable("show", "victim"), /deleted it/);
});

onPage("the command's server is read-only, takes its token, and is missed when it stops", async (page) => {
  const own = await lines("durable-command", ["dashboard", "--listen", "127.0.0.1:0"], { ...env, DURABLE_DASHBOARD_TOKEN: "sixteen letters!" })();
  const actions = page.locator('[data-do="act"]');
  await page.goto(`${url}#/run?id=import-0`);
  await actions.first().waitFor();
  await page.goto(`${own}#/run?id=import-0`);
  await page.getByRole("heading", { name: "Timeline" }).waitFor();
  assert.equal(await actions.count(), 0);
  assert.equal(await page.locator("#mode").innerText(), "read-only");
  children.pop().kill();
  await page.getByText("Not updating").waitFor();
  assert.ok(await page.getByRole("heading", { name: "Timeline" }).isVisible());
}, { httpCredentials: { username: "night-shift", password: "sixteen letters!" } });
