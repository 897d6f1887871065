// Setting a home up, and what the page says of devices that change by themselves.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";

import { card, eventually, newTab, open, page, press, pressAndConfirm, shows, tell, tool } from "./browser.mjs";

const feed = (tab = page) => tab.locator("#feed li");
const goTo = (name) => page.getByRole("navigation").getByRole("link", { name, exact: true }).click();

export const scenarios = {
  async changing() {
    await shows(card("alarm"), /alarm smoke/);
    await shows(card("slow"), "Reading…");
    await press("on", card("lamp"));
    await shows(card("lamp").locator(".big"), /^On$/);

    // The lamp's status has no `level`, so there is nothing to step from.
    const slider = card("lamp").locator("input.unknown");
    await slider.press("ArrowRight");
    assert.equal(await slider.inputValue(), "0");

    await tell("clear the alarm");
    await press("Refresh");
    await shows(card("alarm"), "Not available");
    assert.doesNotMatch(await card("alarm").textContent(), /smoke/);

    await tell("unplug the lamp");
    await shows(card("lamp"), /could not be read.*Not answering/);
    await press("1 needs attention");
    await shows(page.locator(".cell:first-child"), /^Needs attentionMock lamp/);
    await tell("plug the lamp in");
    await shows(card("lamp"), /Off.*Online/);
    await shows(feed(), "Mock lamp reported: off.");
    await tell("take the lamp away");
    await shows(card("lamp"), "Has left");
  },

  async leases() {
    await press("on", card("demo-switch"));
    await shows(feed(), "You switched Kitchen socket on.");
    await eventually(async () => (await tool("demo-switch__off")).ok);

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
    await shows(page.locator(".rule"), /to Notify.*Next run: to/);
    await press("Run now");
    await shows(page.locator("#messages"), "Message from you: <b>Tea</b> is ready");
    await pressAndConfirm("Cancel");
    await page.locator(".rule.away").waitFor();

    await page.reload();
    await shows(feed(), "You cancelled the rule “tea”.");
    await page.getByLabel("Kind of activity").selectOption("controls");
    await eventually(async () => (await feed().count()) === 2);
    assert.match((await feed().allTextContents()).join("|"), /^Today\|Agent 1 .* switched Kettle on\./);
  },

  async phone() {
    await page.setViewportSize({ width: 360, height: 700 });
    const touchscreen = await page.context().newCDPSession(page);
    await touchscreen.send("Emulation.setTouchEmulationEnabled", { enabled: true });
    await press("Pause agents");
    await shows(page.locator("#standing"), "Agents are paused");
    assert.ok((await page.locator("#standing").boundingBox()).height < 40, "the notice fits the bar");

    await open("ble-c2de00000001");
    const plot = page.locator(".plot", { hasText: "temperature" });
    await plot.locator(".area").scrollIntoViewIfNeeded();
    const box = await plot.locator(".area").boundingBox();
    const touchPoints = [{ x: box.x + box.width / 2, y: box.y + box.height / 2 }];
    await touchscreen.send("Input.dispatchTouchEvent", { type: "touchStart", touchPoints });
    await touchscreen.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
    await shows(plot.locator(".readout"), /°C.* in the 10 min from \w+ \d\d:\d\d/);

    const [download] = await Promise.all([page.waitForEvent("download"), press("Download CSV")]);
    assert.match(await readFile(await download.path(), "utf8"), /^\uFEFFtime,device,[^]*,number,temperature,/);
  },
};
