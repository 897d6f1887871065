// Telling like devices apart: the person handles one, and sees which of them changes.

import { post } from "./api.js";
import { byId, h, setChildren, setText, sleep } from "./dom.js";
import { formatAmount, formatState, humanize, plainText } from "./format.js";

/**
 * @typedef {{ name: string, value: unknown, unit: string }} ObservedValue
 * @typedef {{ id: string, name: string, values: ObservedValue[], signal: number | null,
 *   events: string[] }} ObservedDevice
 * @typedef {{ element: HTMLElement, changes: HTMLElement, signal: HTMLElement, first: Map<string, ObservedValue>,
 *   changed: Map<string, string>, lastEvent: string }} Row
 */

const LOOK_INTERVAL_MS = 1000;
/** Watching reads each LAN device every second, so it ends by itself. */
const MAX_LOOKS = 180;
/** These change by themselves, and say nothing of which device is handled. */
const IGNORED_VALUES = ["packet_id", "sequence", "uptime", "battery", "voltage", "tx_power"];

const searchBox = /** @type {HTMLInputElement} */ (byId("identify-query"));
/** @type {AbortController | undefined} */
let watching;

export function start() {
  byId("identify").onsubmit = (event) => {
    event.preventDefault();
    if (watching) {
      stop();
    } else {
      watch(searchBox.value);
    }
  };
}

export function stop() {
  watching?.abort();
  watching = undefined;
  setText(byId("identify-toggle"), "Watch");
}

/** @param {string} words */
async function watch(words) {
  watching = new AbortController();
  const { signal } = watching;
  setText(byId("identify-toggle"), "Stop");
  setChildren(byId("observed"));
  /** @type {Map<string, Row>} */
  const rows = new Map();
  let cursor;
  for (let look = 0; look < MAX_LOOKS; look++) {
    const reply = await post("device", { action: "observe", words, cursor }, signal);
    if (signal.aborted) return;
    if (!reply.ok) {
      setText(byId("identify-note"), plainText(reply.error));
      break;
    }
    cursor = reply.cursor;
    for (const device of reply.devices) {
      const row = rows.get(device.id) ?? addRow(device);
      rows.set(device.id, row);
      drawRow(row, device);
    }
    setText(byId("identify-note"), rows.size === 0 ? "No device has that in its name, type or id." : "");
    await sleep(LOOK_INTERVAL_MS);
  }
  if (!signal.aborted) stop();
}

/**
 * @param {ObservedDevice} device
 * @returns {Row}
 */
function addRow({ id, name }) {
  const changes = h("p");
  const signal = h("span");
  const text = h("div", {}, h("h3", {}, plainText(name, 80)), h("p", "quiet", plainText(id), signal), changes);
  const link = h("a", { href: `#settings=${encodeURIComponent(id)}`, ariaLabel: `Name ${plainText(id)}` }, "Name it");
  const element = h("li", "item", text, link);
  byId("observed").append(element);
  return { element, changes, signal, first: new Map(), changed: new Map(), lastEvent: "" };
}

/**
 * @param {Row} row
 * @param {ObservedDevice} device
 */
function drawRow(row, { values, signal, events }) {
  row.lastEvent = events.at(-1) ?? row.lastEvent;
  for (const now of values.filter(({ name }) => !IGNORED_VALUES.includes(name))) {
    const first = row.first.get(now.name) ?? now;
    row.first.set(now.name, first);
    const from = formatState(first).text;
    const to = formatState(now).text;
    if (from !== to) {
      row.changed.set(now.name, `went from ${from} to ${to}`);
    } else if (row.changed.has(now.name)) {
      row.changed.set(now.name, `changed, and is back at ${to}`);
    }
  }
  const changes = row.lastEvent ? [`sent “${humanize(row.lastEvent)}”`] : [];
  for (const [name, change] of row.changed) changes.push(`${humanize(name)} ${change}`);
  setText(row.signal, signal === null ? "" : ` · ${formatAmount(signal, "dBm")}`);
  setText(row.changes, changes.join(", ") || "No change yet");
  row.changes.className = changes.length > 0 ? "unsure" : "quiet";
}
