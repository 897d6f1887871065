// What a person does with the console.
import assert from "node:assert/strict";

import { button, card, eventually, link, open, page, press, pressAndConfirm, shows, tool } from "./browser.mjs";

const HOSTILE = "<img src=x onerror=alert(1)>";

const back = () => page.getByRole("link", { name: "All devices" }).click();

export const scenarios = {
  async oversight() {
    assert.ok(!page.url().includes("code="), "the code leaves the address bar");
    await shows(card("demo-light"), "level 100 %");
    await card("demo-light").getByRole("slider").fill("35");
    await shows(card("demo-light"), "level 35 %");
    assert.equal((await tool("demo-light__status")).level, 35);

    await tool("demo-switch__on");
    await shows(page.locator("#feed li"), "Agent 1 (calls itself “interop”) switched Kitchen socket on.");
    await shows(card("demo-switch"), /On.*Held by agent “interop”\d:\d\d/);
    await press("Release", card("demo-switch"));
    await shows(card("demo-switch"), "Free");

    // The person's own press must not make the approved call fail.
    await press("lock", card("demo-lock"));
    await shows(page.locator("#feed li"), "You locked Front door");
    for (const answer of ["Refuse", "Approve"]) {
      const waiting = tool("demo-lock__unlock");
      await shows(page.locator(".question"), /by agent 1 \(calls itself “interop”\)"unlock" on demo-lock/);
      assert.equal((await tool("demo-lock__status")).locked, true);
      await press(answer);
      assert.equal((await waiting).ok, answer === "Approve");
      await page.locator(".question").waitFor({ state: "detached" });
    }
    await shows(card("demo-lock"), "Unlocked");
    await shows(page.locator("#feed li"), /You refused “unlock” on Front door.* for agent 1/);

    await page.getByRole("button", { name: "Pause agents" }).dblclick();
    await shows(page.locator("#standing"), "Agents are paused");
    for (let tries = 0; tries < 3; tries++) assert.equal((await tool("demo-light__off")).reason, "paused");
    const refusal = /“interop”\) asked for “off” on .* Agents were paused, so nothing was sent. 3 times since/;
    await shows(page.locator("#feed li"), refusal);
    await press("Resume agents");
    await shows(page.locator("#standing"), "Agents can control devices");
    assert.equal((await tool("demo-light__off")).ok, true);

    await page.reload();
    await press("Sign out");
    await page.goto(link);
    await shows(page.getByRole("alert"), "has been used");
  },

  async details() {
    await open("demo-panel");
    await press("View screen");
    await page.getByRole("img", { name: "The device's screen" }).click({ position: { x: 80, y: 150 } });
    await eventually(async () => (await tool("demo-light__status")).on);
    const show = page.getByRole("form", { name: "show" });
    await show.getByRole("textbox").fill('"Back at six"');
    await page.keyboard.press("Enter");
    await shows(show.locator("output"), '"Back at six"');
    await back();
    await shows(card("demo-panel"), "Free");

    await open("ble-c2de00000001");
    await shows(page.locator(".plot"), /temperature[\d.]+ to [\d.]+ °C/);
    await page.getByText("Name, room and settings").click();
    await page.getByLabel("Key", { exact: true }).waitFor();
    assert.equal(await button("Allow control").count(), 0, "a thermometer has nothing to control");
    await page.locator("#to-setup").click();
    await shows(page.locator("#radio-list"), /Scanning, with \d of 5 slots free/);
    await press("Add Night light");
    await page.keyboard.type("Cot light");
    await press("Add device");
    await page.getByRole("link", { name: "Set up Cot light" }).click();
    await page.getByRole("heading", { name: "Cot light", level: 1 }).waitFor();
    await pressAndConfirm("Allow control");
    await shows(page.locator("details"), "You and agents can control it");
    await pressAndConfirm("Forget");
    await page.locator("#devices").waitFor();
    await shows(page.locator("#feed"), /You forgot Cot light\..*control allowed.*You added /);

    await page.setViewportSize({ width: 360, height: 700 });
    for (const section of ["activity", "setup", "rules", "devices"]) {
      await page.locator(`#to-${section}`).click();
      await page.locator(`body[data-section=${section}]`).waitFor();
      assert.ok(
        await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth),
        `${section} fits a phone`,
      );
    }
    // By keyboard alone.
    await card("demo-thermostat").getByRole("link").focus();
    for (const key of ["Tab", "End"]) await page.keyboard.press(key);
    await eventually(async () => (await tool("demo-thermostat__status")).target === 30);
  },

  async hostile() {
    assert.equal(await card("evil").getByRole("heading").textContent(), HOSTILE);
    const waiting = tool("bmahs_call", { device: "evil", action: HOSTILE, args: { [HOSTILE]: HOSTILE } });
    await shows(page.locator(".question"), HOSTILE);
    await press("Approve");
    assert.equal((await waiting).ok, true);
    await shows(page.locator("#feed li"), HOSTILE);
    await open("evil");
    const form = page.getByRole("form", { name: HOSTILE });
    await form.getByRole("combobox").selectOption({ label: HOSTILE });
    await press("Run", form);
    await press("Approve");
    await shows(form.locator("output dd"), HOSTILE);
    assert.equal(await page.locator("img[src=x], [onerror]").count(), 0);
  },

  async sensor() {
    await open("probe");
    await press("Live");
    await shows(page.locator(".plot"), /depth1 to \d+ cm/);
  },

  async crowd() {
    const timed = async (what, work) => {
      const began = performance.now();
      await work();
      console.log(`${what}: ${Math.round(performance.now() - began)} ms`);
    };
    await shows(page.locator("#count"), /^1000$/);
    await timed("load", () => page.reload().then(() => shows(page.locator("#range"), "1 to 60 of 1000")));
    assert.equal(await page.locator(".card").count(), 60);
    await timed("next page", () => press("Next").then(() => card("lamp-060").waitFor()));
    assert.equal(await page.evaluate(() => scrollY), 0);
    await page.reload();
    await shows(page.locator("#range"), "61 to 120 of 1000");
    await timed("search", () =>
      page
        .getByRole("searchbox", { name: "Search devices" })
        .fill("lamp-999")
        .then(() => card("lamp-999").waitFor()),
    );
    await press("on", card("lamp-999"));
    await shows(page.locator(".toast"), "done");
  },
};
