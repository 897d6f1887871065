// The console does only what the person meant, and can always stop the agents.
import assert from "node:assert/strict";

import {
  asPhone,
  button,
  card,
  crashGateway,
  eventually,
  link,
  newTab,
  open,
  page,
  press,
  scrollToMiddle,
  shows,
  tell,
  tool,
} from "./browser.mjs";

const origin = new URL(link).origin;

/** Returns a list that grows by each request of the page to `route`, but for the page's own reads. */
function sentTo(route) {
  const sent = [];
  page.on("request", (request) => {
    if (!request.url().endsWith(`/console/${route}`)) return;
    const body = request.postDataJSON();
    if (route !== "call" || body.once) sent.push(body);
  });
  return sent;
}

/** Puts a finger on a slider's track, well away from its thumb, and moves it by so many pixels. */
async function swipe(touchscreen, slider, right, down) {
  await scrollToMiddle(slider);
  const box = await slider.boundingBox();
  const touch = (type, share) => {
    const point = { x: box.x + 0.7 * box.width + share * right, y: box.y + box.height / 2 + share * down };
    return touchscreen.send("Input.dispatchTouchEvent", { type, touchPoints: type === "touchEnd" ? [] : [point] });
  };
  await touch("touchStart", 0);
  for (let step = 1; step <= 10; step++) await touch("touchMove", step / 10);
  await touch("touchEnd", 1);
}

/** Presses twice with a gap, timed inside the page so that a busy machine does not stretch it. */
function pressTwice(target, gap) {
  return target.evaluate(async (element, gap) => {
    element.click();
    await new Promise((resolve) => setTimeout(resolve, gap));
    element.click();
  }, gap);
}

async function holdEnter(target, whenIdle) {
  await target.focus();
  for (let repeat = 0; repeat < 3; repeat++) {
    await page.keyboard.down("Enter");
    await whenIdle();
  }
  await page.keyboard.up("Enter");
}

export const scenarios = {
  async crash() {
    const lost = tool("demo-switch__on").catch(() => {});
    await shows(page.locator(".question"), '"on" on demo-switch');
    // This console looks again only once the new gateway has a question of its own.
    const views = [];
    const answers = sentTo("answer");
    await page.route("**/console/view", (view) => views.push(view));
    await eventually(() => views.length > 0);
    const code = (await crashGateway()).split("#code=")[1];
    await lost;
    const ask = async (route, secret, data) => {
      const headers = { authorization: `Bearer ${secret}` };
      return (await page.request.post(`${origin}/console/${route}`, { headers, data })).json();
    };
    const { key } = await ask("sign-in", code, {});
    await ask("view", key, {});
    const unlocking = tool("demo-lock__unlock");
    await eventually(async () => (await ask("view", key, {})).approvals.length === 1);

    await page.evaluate((key) => localStorage.setItem("bmahs-console-key", key), key);
    await press("Approve");
    await shows(page.locator(".toast"), "no longer waiting");
    assert.equal((await ask("view", key, {})).approvals.length, 1);

    await page.unroute("**/console/view");
    await Promise.allSettled(views.map((view) => view.abort()));
    await shows(page.locator(".question"), '"unlock" on demo-lock');
    assert.equal(await page.locator(".question").count(), 1);
    await press("Refuse");
    assert.equal((await unlocking).reason, "approval");
    assert.notEqual(answers[0].id, answers[1].id);
  },

  async scroll() {
    const calls = sentTo("call");
    const touchscreen = await asPhone(page, { width: 390, height: 420 });
    const slider = card("lamp").getByRole("slider");
    const label = card("lamp").locator(".amount");
    const before = await label.textContent();
    for (const down of [-120, 120]) {
      await swipe(touchscreen, slider, 3, down);
      assert.equal(await slider.inputValue(), "0");
    }
    assert.equal(await label.textContent(), before);
    await swipe(touchscreen, slider, -60, 3);
    await shows(page.locator(".toast"), "done");
    assert.equal(calls.length, 1);
    assert.ok(Number(calls[0].args.level) > 0);
    assert.ok(calls[0].view_time > 0, "the gateway can tell if the press comes late");
    // The lamp has no `status` that could bear the new level out.
    await card("lamp").locator("input.unknown").waitFor();

    await open("lamp");
    const form = page.getByRole("form", { name: "dim" });
    await scrollToMiddle(form.getByRole("slider"));
    const top = await page.evaluate(() => scrollY);
    await swipe(touchscreen, form.getByRole("slider"), 0, 120);
    await page.waitForFunction((top) => scrollY < top, top);
    assert.equal(await form.getByRole("spinbutton").inputValue(), "");
  },

  async doubleClick() {
    const calls = sentTo("call");
    const whenIdle = () => eventually(async () => (await page.locator("[aria-busy=true]").count()) === 0);
    const on = button("on", card("lamp"));
    await pressTwice(on, 150);
    await whenIdle();
    assert.equal(calls.length, 1);
    // The system says that these are one double click, however slow.
    await on.hover();
    for (const clickCount of [1, 2]) {
      await page.mouse.down({ clickCount });
      await page.mouse.up({ clickCount });
      await whenIdle();
    }
    await holdEnter(on, whenIdle);
    assert.equal(calls.length, 3);

    await open("lamp");
    const form = page.getByRole("form", { name: "brightness" });
    await form.getByRole("spinbutton").fill("40");
    await pressTwice(button("Run", form), 150);
    await whenIdle();
    await holdEnter(form.getByRole("spinbutton"), whenIdle);
    assert.equal(calls.length, 5);
  },

  async slowCalls() {
    for (let number = 0; number < 8; number++) await press("on", card(`slow-${number}`));
    await eventually(async () => (await page.locator(".question").count()) === 8);
    await shows(page.locator("#approvals-count"), "8 calls are waiting");
    await page.locator("#devices-title").focus();
    for (const key of ["Tab", "Enter"]) await page.keyboard.press(key);
    assert.equal(await page.evaluate(() => document.activeElement.id), "approvals");
    await press("Pause agents");
    await shows(page.locator("#standing"), "Agents are paused");
    assert.equal((await tool("lamp__on")).reason, "paused");
    await press("on", card("lamp"));
    await shows(page.locator(".toast"), "Mock lamp, on: done");
    assert.equal(await page.locator(".question").count(), 8, "the slow calls are still under way");

    await press("Approve", page.locator(".question", { hasText: "slow-3" }));
    await eventually(async () => (await button("on", card("slow-3")).getAttribute("aria-busy")) === "false");
    // Calls whose page has gone are cancelled, well before their questions would lapse.
    await page.reload();
    await shows(page.locator("#standing"), "Agents are paused");
    await eventually(async () => (await page.locator("#feed li", { hasText: "cancelled" }).count()) === 7);
    assert.equal(await page.locator(".question").count(), 0);
  },

  async lateTap() {
    await asPhone(page);
    const unlocking = tool("demo-lock__unlock");
    // The page is examined as soon as the question has ended, so that a busy machine cannot make this late.
    await button("Approve").evaluate((approve) => {
      const observer = new MutationObserver(() => {
        if (document.querySelector(".question")) return;
        observer.disconnect();
        const isCovered = document.elementFromPoint(box.x + 5, box.y + 5)?.closest("#approvals") !== null;
        window.afterEnd = { isCovered, isDisabled: approve.matches(":disabled") };
      });
      const box = approve.getBoundingClientRect();
      observer.observe(document.body, { subtree: true, childList: true, attributes: true });
    });
    await press("Pause agents");
    assert.equal((await unlocking).reason, "paused");
    await page.locator("#approvals article").waitFor({ state: "detached" });
    assert.deepEqual(await page.evaluate(() => window.afterEnd), { isCovered: true, isDisabled: true });
  },

  async lateSlider() {
    const sent = sentTo("call");
    const held = [];
    await page.route("**/console/call", (request) => held.push(request), { times: 1 });
    const slider = card("demo-light").getByRole("slider");
    await shows(card("demo-light").locator(".amount"), /\d/);
    await slider.fill("72");
    await slider.fill("28");
    await press("off", card("demo-light"));
    await shows(page.locator(".toast"), "off: done");
    await held[0].continue();
    await shows(page.locator(".toast"), "72: done");
    await press("on", card("demo-light"));
    await shows(page.locator(".toast"), "on: done");
    assert.deepEqual(sent.map(({ action }) => action), ["brightness", "off", "on"]);
  },

  async secondPress() {
    const sent = sentTo("pause");
    const other = await newTab();
    await other.goto(origin);
    await shows(other.locator("#standing"), "Agents can control devices");
    // A second operator presses just as the button changes under the finger.
    await other.locator("#pause").evaluate((pause) => {
      const observer = new MutationObserver(() => {
        observer.disconnect();
        pause.click();
      });
      observer.observe(pause, { childList: true });
    });
    await pressTwice(page.locator("#pause"), 600);
    for (const tab of [page, other]) await button("Resume agents", tab).click({ trial: true });
    assert.ok(sent.every(({ paused }) => paused));
    assert.equal((await tool("demo-light__on")).reason, "paused");
    await press("Resume agents");
    await shows(other.locator("#standing"), "Agents can control devices");
  },

  async damagedTokens() {
    await press("Sign out");
    await page.getByLabel("Operator's token").fill(await tell("make a token"));
    await press("Sign in");
    await shows(page.locator("#standing"), "Agents can control devices");
    await tell("damage the tokens");
    await shows(page.locator("#standing"), "The gateway has a problem");
    await shows(page.locator("#gateway-problem"), "cannot read its tokens");
  },

  async tabs() {
    const other = await newTab();
    await other.goto(origin);
    await other.locator(".card").first().waitFor();
    await page.route("**/console/sign-out", (request) => request.abort(), { times: 1 });
    await press("Sign out");
    await shows(page.locator(".toast"), "You are still signed in");
    await press("Sign out");
    await other.getByRole("heading", { name: "Sign in to the console" }).waitFor();
    assert.ok(await other.locator("#app").isHidden());

    await page.goto(await crashGateway());
    await press("Pause agents");
    await shows(other.locator("#standing"), "Agents are paused");
  },
};
