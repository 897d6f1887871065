// Drives the console in a headless browser: node main.mjs SCENARIO SIGN_IN_LINK MCP_URL
import assert from "node:assert/strict";

import { close, link, mishaps, page, shows } from "./browser.mjs";
import * as changes from "./changes.mjs";
import * as features from "./features.mjs";
import * as house from "./house.mjs";
import * as safety from "./safety.mjs";

try {
  await page.goto(link);
  await shows(page.locator("#count"), /\d/);
  await { ...changes.scenarios, ...features.scenarios, ...house.scenarios, ...safety.scenarios }[process.argv[2]]();
  assert.deepEqual(mishaps, []);
} catch (error) {
  console.error(`The page says:\n${await page.locator("body").innerText()}`);
  throw error;
} finally {
  await close();
}
