// What the page says of devices that lag, leave and change by themselves.
import assert from "node:assert/strict";

import { asPhone, button, card, eventually, feed, newTab, open, page, press, shows, tap, tell } from "./browser.mjs";

const DAY_MS = 86_400_000;

export const scenarios = {
  async cards() {
    const phone = await newTab();
    const touchscreen = await asPhone(phone);
    await phone.goto(page.url());
    const bothShow = async (id, text) => {
      for (const tab of [page, phone]) await shows(card(id, tab), text);
    };

    await bothShow("alarm", /smoke.*Alarm/i);
    await shows(card("slow"), "Reading…");
    await bothShow("lamp", /Off.*Online/);
    await tap(touchscreen, button("on", card("lamp", phone)));
    for (const tab of [page, phone]) await shows(card("lamp", tab).locator(".big"), /^On$/);

    // The lamp's status has no `level`, so there is nothing to step from.
    const slider = card("lamp").locator("input.unknown");
    await slider.press("ArrowRight");
    assert.equal(await slider.inputValue(), "0");

    await tell("clear the alarm");
    await press("Refresh");
    await bothShow("alarm", "Not available");
    assert.doesNotMatch(await card("alarm").textContent(), /smoke/);

    await tell("make smoke");
    await press("Refresh");
    await bothShow("alarm", /Smoke(just now|\d+ s ago).*Alarm/);
    await press("1 needs attention");
    await shows(page.locator(".cell:first-child"), /^Needs attentionMock alarm/);
    await tell("air the room");
    await press("Refresh");
    await shows(card("alarm"), /No smoke.*Online/);
    await press("Refresh");

    await tell("unplug the lamp");
    await bothShow("lamp", /(may have changed|could not be read).*Not answering/);
    await press("1 needs attention");
    await shows(page.locator(".cell:first-child"), /^Needs attentionMock lamp/);
    await tell("plug the lamp in");
    await bothShow("lamp", /Off.*Online/);
    await shows(page.locator(".cell:first-child"), /^No longer needs attentionMock lamp/);
    await shows(feed(), "Mock lamp reported: off.");
    await tell("take the lamp away");
    await bothShow("lamp", /before it left.*Has left/);

    const age = await card("lamp").locator(".values").textContent();
    await eventually(async () => (await card("lamp").locator(".values").textContent()) !== age);

    await page.clock.setSystemTime(Date.now() + 3 * DAY_MS);
    await page.reload();
    await shows(feed(), "You switched Mock lamp on.");
    assert.match(await feed().first().textContent(), /\b\d{4}\b/, "an old row stands under its date");
  },

  async devicePage() {
    await asPhone(page);
    await page.route("**/console/plots", (request) => request.abort());
    await open("lock");
    const tiles = page.locator(".tiles");
    await shows(tiles, /Locked(just now|\d+ s ago)/);
    await shows(page.locator(".footer"), "The history could not be fetched");
    await page.unroute("**/console/plots");

    await tell("turn the knob");
    await shows(tiles, "Unlocked");
    await shows(page.locator(".plot .legend"), "LockedUnlocked");

    // A timeline that ends hours from now shows whether a state is drawn up to its end.
    let isBlind = false;
    await page.route("**/console/plots", async (request) => {
      const past = await (await request.fetch({ headers: { ...request.request().headers(), prefer: "" } })).json();
      const to = past.to + DAY_MS / 2;
      await request.fulfill({ json: { ...past, to, blind: isBlind ? [{ from: past.to, to }] : [] } });
    });
    await press("Week");
    const widthOfLastState = () => page.locator(".stretch").last().evaluate((bar) => parseFloat(bar.style.width));
    await eventually(async () => (await widthOfLastState()) > 5);
    isBlind = true;
    await press("Day");
    await eventually(async () => (await widthOfLastState()) < 1);
    isBlind = false;
    await press("Week");
    await eventually(async () => (await widthOfLastState()) > 5);

    await tell("unplug the lock");
    await press("Refresh");
    await shows(page.locator("#detail .holder"), "Not answering");
    await eventually(async () => (await widthOfLastState()) < 1);
    await page.unrouteAll({ behavior: "wait" });
    await shows(tiles, /may have changed/);
    await tell("plug the lock in");
    await shows(tiles, /Locked.*battery3(?!\d)/);
    assert.equal(await tiles.locator(".bad").count(), 0);

    const form = page.getByRole("form", { name: "enrol" });
    await shows(form, "Give at least one of: pin, country code.");
    const country = form.getByLabel("country code");
    assert.equal(await country.getAttribute("type"), "text");
    assert.equal(await form.getByLabel("pin").getAttribute("type"), "password");
    assert.ok((await button("Run", form).boundingBox()).y > (await country.boundingBox()).y, "Run follows the fields");
    await country.fill("NZ");
    await press("Run", form);
    await shows(form.locator("output"), "Done");
    await country.fill("AU");
    assert.equal(await form.locator("output").textContent(), "");

    await page.getByText("Name, room and settings").click();
    await page.getByLabel("Name", { exact: true }).fill("Front door");
    await press("Save");
    await shows(page.locator("details output"), "Saved");
    await tell("take the lock away");
    await shows(page.locator("#detail"), /Missing.*Lockedbefore it left/);
    await page.reload();
    await shows(page.locator("#detail"), /Front door.*Missing.*Download CSV/);
    await page.locator(".plot .legend").waitFor();
    await page.locator("#to-devices").click();
    await shows(page.locator(".cell"), /^Needs attentionFront door.*Missing/);
    await tell("plug the lock in");
    await shows(card("lock"), /Locked.*Low battery/);
  },
};
