// What every dialog must do: focus, Escape, Enter, a double click, an error, and a reply that is lost.

import assert from "node:assert/strict";
import { confirm, durable, onPage, press, status, url } from "./support.js";

const dialog = (page) => page.locator("dialog[open]");
const closed = (page) => dialog(page).waitFor({ state: "detached" });
const story = (id) => JSON.parse(durable("show", id, "--json"));
const isChange = (request) => request.method() === "POST" && !request.url().endsWith("dry-run") && !request.postDataJSON().dry_run;

/** Answers each change itself, and lets every other request through. */
const onChange = (page, answer) => page.route("**/api/**", (route) => (isChange(route.request()) ? answer(route) : route.fallback()));

/** The page, the button that opens the dialog, and what must be typed in it. */
const DIALOGS = [
  ["run?id=order-123", "Retry"],
  ["run?id=order-123", "Supply", { json: '"parcel"' }],
  ["run?id=order-123", "Fork"],
  ["run?id=order-123", "Tag", { name: "stage" }],
  ["run?id=order-123", "Delete"],
  ["run?id=order-125", "Resume"],
  ["run?id=order-124", "Signal"],
  ["run?id=order-124", "Pause"],
  ["run?id=order-124", "Cancel"],
  ["run?id=order-124", "Terminate"],
  ["run?id=order-122", "Interrupt"],
  ["run?id=card-1", "Request"],
  ["run?id=review-1", "Complete it"],
  ["workflows", "Start a run"],
  ["workflows", "Pause"],
  ["queues", "Pause"],
  ["schedules", "Run now"],
  ["schedules", "Pause"],
  ["schedules", "Backfill", { since: "2020-01-01T00:00", before: "2020-01-01T00:05" }],
  ["schedules", "Delete"],
  ["runs?prefix=order-124", "Cancel…"],
];

for (const [hash, name, typed = {}] of DIALOGS) {
  onPage(`the dialog of "${name}" on ${hash} keeps focus and what was typed, and sends once`, async (page) => {
    const sent = [];
    let answer = { status: 409, json: { error: "not today" } };
    await onChange(page, (route) => (sent.push(route.request().postDataJSON()), route.fulfill(answer)));
    await page.goto(`${url}#/${hash}`);
    const opener = page.locator("main").getByRole("button", { name, exact: true, disabled: false }).first();
    const [reason, go] = [page.getByLabel("Why (for the record)"), page.locator("dialog button.primary")];
    const ready = () => (name === "Fork" ? page.locator("dialog .preview li").first() : go.filter({ hasNotText: "Dry run" })).waitFor();

    await opener.dblclick();
    assert.ok(await page.evaluate(() => document.activeElement.matches("dialog[open] :is(input, textarea)")));
    for (const [field, value] of Object.entries(typed)) await page.locator(`dialog [name=${field}]`).fill(value);
    await reason.fill("a reason");
    await page.keyboard.press("Escape");
    await closed(page);
    assert.ok(await opener.evaluate((button) => button === document.activeElement));
    assert.deepEqual(sent, []);

    await page.keyboard.press("Enter");
    await ready();
    await reason.press("Enter");
    await dialog(page).getByText("Not today").waitFor();
    assert.equal(await reason.inputValue(), "a reason");
    for (const [field, value] of Object.entries(typed)) assert.equal(await page.locator(`dialog [name=${field}]`).inputValue(), value);

    answer = { json: { started: "order-123" } };
    await go.dblclick();
    await page.locator("#toast span").waitFor();
    await closed(page);
    assert.deepEqual(sent.map((body) => body.reason), ["a reason", "a reason"]);
  });
}

onPage("a dialog that is closed while it sends reports its error, and leaves the next one alone", async (page) => {
  let refuse;
  await onChange(page, (route) => (refuse = () => route.fulfill({ status: 409, json: { error: "not today" } })));
  await page.goto(`${url}#/run?id=order-124`);
  await press(page, "Cancel");
  await Promise.all([page.waitForRequest(isChange), confirm(page)]);
  await page.keyboard.press("Escape");
  await press(page, "Signal");
  await refuse();
  await page.locator("#toast").getByText("Cancel order-124: Not today").waitFor();
  assert.equal(await dialog(page).locator(".error").innerText(), "");
});

onPage("an action whose reply is lost is done once when it is sent again, even after a reload", async (page) => {
  let isLost = true;
  await onChange(page, async (route) => {
    const response = await route.fetch();
    await (isLost ? route.abort() : route.fulfill({ response }));
    isLost = !isLost;
  });
  const twice = async (hash, name, fill = async () => {}, reloads = false) => {
    await page.goto(`${url}#/${hash}`);
    const send = async () => (await press(page, name), await fill(), await confirm(page));
    await send();
    await dialog(page).getByText("Sending it again is safe").waitFor();
    await (reloads ? page.reload().then(send) : confirm(page));
    await dialog(page).locator("form").waitFor({ state: "detached" });
  };
  const type = (label, text) => () => page.getByLabel(label, { exact: true }).fill(text);

  await twice("run?id=card-1", "Signal", type("Signal", "first"));
  await page.getByText("it had been done already").waitFor();
  await twice("run?id=card-1", "Signal", type("Signal", "second"), true);
  await twice("run?id=card-1", "Request", () => page.locator("dialog textarea").fill("1000"));
  assert.equal(await page.locator("dialog pre").innerText(), "4000");
  assert.deepEqual(story("card-1").messages.map((it) => it.name), ["first", "second", "spend (request)"]);

  await twice("run?id=order-123", "Retry");
  await status(page, "completed");
  assert.equal(story("order-123").actions.length, 1);
  await twice("schedules", "Run now");
  await twice("runs?prefix=order-124", "Signal…", async () => {
    await type("Signal", "bulk")();
    await confirm(page);
    await page.getByRole("button", { name: "Signal 1 run" }).waitFor();
  });
  await page.getByText("1 done and 0 refused").waitFor();
  assert.deepEqual(JSON.parse(durable("actions", "--json")).map((it) => it.action), ["signal", "trigger"]);
  assert.equal(story("order-124").messages.length, 1);
});

onPage("a payload of 3 MB is accepted", async (page) => {
  await page.goto(`${url}#/run?id=review-1`);
  await press(page, "Signal");
  await page.getByLabel("Signal", { exact: true }).fill("large");
  await page.locator("dialog textarea").evaluate((field) => (field.value = JSON.stringify(Array(30_000).fill("x".repeat(97)), null, 1)));
  await page.keyboard.press("Control+Enter");
  await page.getByText("Signal review-1: done").waitFor();
  assert.deepEqual(story("review-1").messages.map((it) => it.name), ["large"]);
});
