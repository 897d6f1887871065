// The browser, an agent, and the steps that scenarios are made of.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(`${process.env.INTEROP_TOOLS}/`);
const { chromium, firefox } = require("playwright-core");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

export const [link, url] = process.argv.slice(3);
export const mishaps = [];

// This channel drives a stock Firefox, where the default needs Playwright's own build. Playwright 1.66 sends
// a command that Firefox ESR 153 lacks, which is why package.json has an earlier one.
const browser = process.env.FIREFOX
  ? await firefox.launch({ executablePath: process.env.FIREFOX, channel: "moz-firefox" })
  : await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu"] });
const profile = await browser.newContext({ viewport: { width: 1440, height: 1200 } });
profile.setDefaultTimeout(40_000);
let client = await connect();

export const page = await newTab();

export async function newTab() {
  const tab = await profile.newPage();
  tab.on("pageerror", (error) => mishaps.push(error));
  tab.on("dialog", (dialog) => mishaps.push(`a dialog: ${dialog.message()}`));
  tab.on("console", (line) => {
    if (/Content Security|Trusted/.test(line.text())) mishaps.push(line.text());
  });
  tab.on("request", (request) => {
    if (new URL(request.url()).origin !== new URL(link).origin) mishaps.push(request.url());
  });
  return tab;
}

/** Makes a tab as small as a phone, and returns its touchscreen. Only Chromium can. */
export async function asPhone(tab, viewport = { width: 360, height: 700 }) {
  await tab.setViewportSize(viewport);
  const touchscreen = await profile.newCDPSession(tab);
  await touchscreen.send("Emulation.setTouchEmulationEnabled", { enabled: true });
  return touchscreen;
}

/** Brings an element out from under the bars at the top and the bottom. */
export function scrollToMiddle(target) {
  return target.evaluate((element) => element.scrollIntoView({ block: "center" }));
}

export async function tap(touchscreen, target) {
  await scrollToMiddle(target);
  let box = null;
  // A plot has no box at the moment in which it is drawn anew.
  while (!box) box = await target.boundingBox();
  const touchPoints = [{ x: box.x + box.width / 2, y: box.y + box.height / 2 }];
  await touchscreen.send("Input.dispatchTouchEvent", { type: "touchStart", touchPoints });
  await touchscreen.send("Input.dispatchTouchEvent", { type: "touchEnd", touchPoints: [] });
}

export const card = (id, tab = page) => tab.locator(`.card[data-id="${id}"]`);
export const feed = (tab = page) => tab.locator("#feed li");
export const button = (name, within = page) => within.getByRole("button", { name, exact: true });
export const press = (name, within = page) => button(name, within).click();
export const shows = (within, text) => within.filter({ hasText: text }).first().waitFor();
export const open = (id) => card(id).getByRole("link").click();

/** Calls a tool as an agent. */
export async function tool(name, args = {}) {
  return JSON.parse((await client.callTool({ name, arguments: args })).content[0].text);
}

export async function eventually(check) {
  for (let tries = 0; !(await check()); tries++) {
    assert.ok(tries < 400, `never true: ${check}`);
    await page.waitForTimeout(100);
  }
}

/** Presses a button that asks for a second press, and then gives that. */
export async function pressAndConfirm(name) {
  await press(name);
  await page.locator("button.asking[aria-busy=false]").press("Enter");
}

/** Has the test that runs us do something. Returns its answer. */
export async function tell(order) {
  const input = createInterface({ input: process.stdin });
  console.log(order);
  const [answer] = await once(input, "line");
  input.close();
  return answer;
}

/** Has the gateway killed and another started. Returns the new one's sign-in link. */
export async function crashGateway() {
  const newLink = await tell("crash the gateway");
  await client.close();
  client = await connect();
  return newLink;
}

export async function close() {
  await Promise.all([client.close(), browser.close()]);
}

async function connect() {
  const agent = new Client({ name: "interop", version: "1" });
  await agent.connect(new StreamableHTTPClientTransport(new URL(url)));
  return agent;
}
