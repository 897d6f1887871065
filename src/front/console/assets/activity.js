// The feed: every process's calls from the audit trail, and devices' own events.

import { byId, h, write } from "./dom.js";
import { doubt, isOnlooker, names } from "./state.js";
import { agent, clock, plain } from "./words.js";

/**
 * @typedef {{ time: string, owner?: string, device: string, action: string, args: unknown, outcome: string,
 *   reason?: string, lost?: number, damaged?: number }} Call
 * @typedef {{ event: string, device: string, time: number, name?: string, data?: unknown }} Happening
 */

const MOST = 200;
const feed = byId("feed");

/** @param {import("./api.js").Reply} view */
export function take({ activity, events, has_gap, no_activity }) {
  const calls = activity.filter((/** @type {Call} */ call) => !isOnlooker(call.owner));
  calls.forEach((/** @type {Call} */ call) => ["ok", "outcome-unknown"].includes(call.outcome) && doubt(call.device));
  const reports = events.filter((/** @type {Happening} */ happening) => happening.event === "reported");
  reports.forEach((/** @type {Happening} */ report) => doubt(report.device));
  if (has_gap && feed.childElementCount > 0)
    feed.prepend(remark("Too many to show here. “bmahs-mcp audit” has them all."));
  feed.prepend(...[...calls.slice(-MOST).map(called), ...reports.slice(-10).map(reported)].reverse());
  while (feed.childElementCount > MOST) feed.lastElementChild?.remove();
  write(
    byId("activity-note"),
    no_activity ?? (feed.childElementCount > 0 ? "" : "Calls appear here as they are made."),
  );
}

export function clear() {
  feed.replaceChildren();
}

/** @param {Call} call */
function called({ time, owner = "", device, action, args, outcome, reason, lost, damaged }) {
  if (lost) return remark(`${lost} records were lost while the disk refused them.`);
  if (damaged) return remark(`${damaged} damaged lines of the audit trail could not be read.`);
  const mood = outcome === "ok" ? "good" : ["sent", "outcome-unknown"].includes(outcome) ? "unsure" : "bad";
  return row(
    Date.parse(time),
    agent(owner),
    device,
    action,
    args,
    h("span", `chip ${mood}`, plain(reason ?? outcome, 40)),
  );
}

/** @param {Happening} report */
function reported({ time, device, name = "", data }) {
  return row(time * 1000, "the device", device, name, data, h("span", "chip", "event"));
}

/**
 * @param {number} time
 * @param {string} who
 * @param {string} device
 * @param {string} action
 * @param {unknown} args
 * @param {HTMLElement} verdict
 */
function row(time, who, device, action, args, verdict) {
  const pairs = args && typeof args === "object" ? Object.entries(args) : [];
  const isAgent = (/** @type {string} */ name) => device === "*" && name === "agent";
  const given = pairs.map(([name, value]) =>
    isAgent(name) ? `for ${agent(String(value))}` : `${name} ${plain(value)}`,
  );
  const what = h(
    "p",
    {},
    h("strong", {}, plain(action, 80)),
    " ",
    plain(typeof args === "string" ? args : given.join(", "), 160),
  );
  const where = device === "*" ? "" : `${plain(names.get(device) || device, 80)} · `;
  const when = h(
    "time",
    { className: "quiet", title: new Date(time).toString() },
    Number.isFinite(time) && clock.format(time),
  );
  return h(
    "li",
    "call",
    what,
    verdict,
    h("p", { className: "quiet", title: plain(device) }, `${where}by ${who}`),
    when,
  );
}

/** @param {string} text */
function remark(text) {
  return h("li", "quiet", text);
}
