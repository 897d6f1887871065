// The activity feed, which shows every process's calls from the audit trail, and devices' own events.

import { byId, h, setText } from "./dom.js";
import { agentLabel, plainText, timeFormat } from "./format.js";
import { deviceNames } from "./state.js";

/**
 * @import { DeviceEvent } from "./state.js"
 * @typedef {{ time: string, owner?: string, owner_is_viewer?: boolean, device: string, action: string, args: unknown,
 *   outcome: string, reason?: string, lost?: number, damaged?: number }} AuditRecord
 */

const MAX_ROWS = 200;
/** One update adds at most this many events, so that a talkative device does not push the calls out. */
const MAX_NEW_EVENTS = 10;
/** The audit trail gives this as the device when the operator acted on the gateway itself. */
const GATEWAY = "*";

const feed = byId("feed");

/** @param {import("./api.js").Reply} view */
export function update(view) {
  /** @type {AuditRecord[]} */
  const allRecords = view.activity;
  /** @type {DeviceEvent[]} */
  const allEvents = view.events;
  const records = allRecords.filter((record) => !record.owner_is_viewer);
  const events = allEvents.filter(({ event }) => event === "reported");

  if (view.has_gap && feed.childElementCount > 0) {
    feed.prepend(noticeRow("Too many to show here. “bmahs-mcp audit” has them all."));
  }
  const callRows = records.slice(-MAX_ROWS).map(callRow);
  const eventRows = events.slice(-MAX_NEW_EVENTS).map(eventRow);
  feed.prepend(...[...callRows, ...eventRows].reverse());
  while (feed.childElementCount > MAX_ROWS) {
    feed.lastElementChild?.remove();
  }

  const hint = feed.childElementCount > 0 ? "" : "Calls appear here as they are made.";
  setText(byId("activity-note"), view.no_activity ?? hint);
}

export function clear() {
  feed.replaceChildren();
}

/** @param {AuditRecord} record */
function callRow({ time, owner = "", device, action, args, outcome, reason, lost, damaged }) {
  if (lost) return noticeRow(`${lost} records were lost while the disk refused them.`);
  if (damaged) return noticeRow(`${damaged} damaged lines of the audit trail could not be read.`);
  const chip = h("span", `chip ${outcomeClass(outcome)}`, plainText(reason ?? outcome, 40));
  return row(Date.parse(time), agentLabel(owner), device, action, args, chip);
}

/** @param {string} outcome */
function outcomeClass(outcome) {
  if (outcome === "ok") return "good";
  if (outcome === "sent" || outcome === "outcome-unknown") return "unsure";
  return "bad";
}

/** @param {DeviceEvent} event */
function eventRow({ time, device, name = "", data }) {
  return row(Date.parse(time), "the device", device, name, data, h("span", "chip", "event"));
}

/** @param {string} text */
function noticeRow(text) {
  return h("li", "quiet", text);
}

/**
 * @param {number} time
 * @param {string} who
 * @param {string} device
 * @param {string} action
 * @param {unknown} args
 * @param {HTMLElement} chip
 */
function row(time, who, device, action, args, chip) {
  const what = h("p", {}, h("strong", {}, plainText(action, 80)), " ", plainText(formatArgs(device, args), 160));
  const where = device === GATEWAY ? "" : `${plainText(deviceNames.get(device) || device, 80)} · `;
  const origin = h("p", { className: "quiet", title: plainText(device) }, `${where}by ${who}`);
  const timeText = Number.isFinite(time) ? timeFormat.format(time) : "";
  const when = h("time", { className: "quiet", title: new Date(time).toString() }, timeText);
  return h("li", "call", what, chip, origin, when);
}

/**
 * @param {string} device
 * @param {unknown} args
 */
function formatArgs(device, args) {
  if (typeof args === "string") return args;
  if (!args || typeof args !== "object") return "";
  const parts = [];
  for (const [name, value] of Object.entries(args)) {
    if (device === GATEWAY && name === "agent") {
      parts.push(`for ${agentLabel(String(value))}`);
    } else {
      parts.push(`${name} ${plainText(value)}`);
    }
  }
  return parts.join(", ");
}
