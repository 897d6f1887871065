// Setting a home up, and living in it.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

import {
  asPhone,
  card,
  eventually,
  feed,
  newTab,
  open,
  page,
  press,
  pressAndConfirm,
  shows,
  tap,
  tell,
  tool,
} from "./browser.mjs";

const goTo = (name) => page.getByRole("navigation").getByRole("link", { name, exact: true }).click();

export const scenarios = {
  async emptyHouse() {
    await asPhone(page);
    await page.getByRole("heading", { name: "No device has been found yet" }).waitFor();
    await tell("plug in two namesakes");
    for (const side of ["left", "right"]) {
      const ending = card(side).locator("h3 .ending");
      await shows(ending, side);
      const text = await ending.boundingBox();
      const frame = await card(side).boundingBox();
      assert.ok(text.x + text.width <= frame.x + frame.width, "the end of the name is in sight");
    }
    assert.ok(await page.locator("#no-devices").isHidden());
  },

  async key() {
    await shows(card("ble-c2de00000004"), "Needs its key");
    await open("ble-c2de00000004");
    const key = page.getByLabel("Key", { exact: true });
    await key.fill("00".repeat(16));
    await key.press("Enter");
    await shows(page.locator("details output"), "The key does not fit");
    await page.locator("details button.primary[aria-busy=false]").waitFor();
    await key.fill("5a".repeat(16));
    await key.press("Enter");
    await shows(page.locator("details output"), "The key fits");
    await shows(page.locator(".tile"), "12.5 °C");
    assert.equal(await key.inputValue(), "");
    assert.doesNotMatch(await page.locator(".tiles").textContent(), /counter/);
    await shows(page.locator("#feed"), /You changed the settings .* \(a new key\)\..*You tried to change .* was refused/);
  },

  async leases() {
    await press("on", card("demo-switch"));
    await shows(feed(), "You switched Kitchen socket on.");
    await eventually(async () => (await tool("demo-switch__off")).ok);

    await page.locator("#cards [aria-busy=true]").waitFor({ state: "detached" });
    await press("on", card("demo-switch"));
    await shows(page.locator(".toast"), "Press Release");
    await press("Release", card("demo-switch"));
    await shows(page.locator("#toasts"), /Press Release.*release: done/);

    const other = await newTab();
    await other.goto(`${new URL(page.url()).origin}/#device=demo-panel`);
    await press("View screen", other);
    await shows(card("demo-panel"), "Held by you");
    await other.close();
    await shows(card("demo-panel"), "Free");
  },

  async setup() {
    await open("demo-switch");
    await page.getByText("Name, room and settings").click();
    await page.getByLabel("Name", { exact: true }).fill("Kettle");
    await page.getByLabel("Room", { exact: true }).fill("Attic");
    await press("Save");
    await shows(page.locator("output"), "Saved");
    await pressAndConfirm("Hide");
    await page.locator("#devices").waitFor();
    await goTo("Set up");
    await press("Show Kettle");
    await page.locator("#unlisted li").waitFor({ state: "detached" });

    await page.getByLabel("Part of their name").fill("kettle");
    await press("Watch");
    await shows(page.locator("#observed"), "No change yet");
    await tool("demo-switch__on");
    await shows(page.locator("#observed"), "on went from Off to On");
    await goTo("Devices");
    await shows(page.locator(".cell"), /^AtticKettle/);

    const calls = [{ device: "notify", action: "send", args: { text: "<b>Tea</b> is ready" } }];
    assert.equal((await tool("bmahs_rules", { action: "add", name: "tea", when: { in: "2h" }, calls })).ok, true);
    await goTo("Rules");
    await shows(page.locator(".rule"), /send the message “<b>Tea<.b> is ready”.*Next run: to/);
    await press("Run now");
    await shows(page.locator("#messages"), "Message from you: <b>Tea</b> is ready");
    await pressAndConfirm("Cancel");
    await page.locator(".rule.away").waitFor();

    await tool("demo-thermostat__status");
    const triggers = [
      [{ device: "demo-thermostat", reading: "temperature", below: 7, for: "5m" }, /falls below 7 °C and stays so/],
      [{ device: "demo-lock", reading: "locked", equals: false }, /When Front door.* reports “unlocked”: send/],
      [{ cron: "0 23 * * *" }, /At 23:00 \(/],
    ];
    for (const [index, [when]] of triggers.entries()) {
      assert.equal((await tool("bmahs_rules", { action: "add", name: `rule ${index}`, when, calls })).ok, true);
    }
    for (const [, words] of triggers) await shows(page.locator(".rule"), words);

    await page.reload();
    await shows(feed(), "You cancelled the rule “tea”.");
    await page.getByLabel("Kind of activity").selectOption("controls");
    await eventually(async () => (await feed().count()) === 2);
    assert.match((await feed().allTextContents()).join("|"), /^Today\|Agent 1 .* switched Kettle on\./);
    await page.getByLabel("Kind of activity").selectOption("everything");
    await page.getByLabel("Filter the activity").fill("SWITCHED agent attic");
    await shows(page.locator("#feed"), /^TodayAgent 1 [^.]* switched Kettle on\.[\d:]+$/);
  },

  async phone() {
    const touchscreen = await asPhone(page);
    await press("Pause agents");
    await shows(page.locator("#standing"), "Agents are paused");
    assert.ok((await page.locator("#standing").boundingBox()).height < 40, "the notice fits the bar");

    await open("ble-c2de00000001");
    const plot = page.locator(".plot", { hasText: "temperature" });
    await tap(touchscreen, plot.locator(".area"));
    await shows(plot.locator(".readout"), /°C.* in the 10 min from \w+ \d\d:\d\d/);

    const isCut = (button) => button.scrollWidth > button.clientWidth;
    assert.equal(await page.getByRole("button", { name: "Month" }).evaluate(isCut), false);

    const [download] = await Promise.all([page.waitForEvent("download"), press("Download CSV")]);
    assert.match(await readFile(await download.path(), "utf8"), /^\uFEFFtime,device,[^]*,number,temperature,/);
  },
};
