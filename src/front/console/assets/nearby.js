// The list of Bluetooth peripherals in range. Its scans also give each card its signal strength.

import { call, gateway, read, showOutcome } from "./api.js";
import { button, byId, h, ignoreRepeats, redraw, runUnlessBusy, setChildren, setText } from "./dom.js";
import { formatDuration, plainText } from "./format.js";
import { deviceIcon, signalBars } from "./icons.js";
import { drawRadios } from "./radios.js";
import { notifyChange, signalStrengths } from "./state.js";

/**
 * @typedef {{ address: string, id?: string, name?: string, given_name?: string, rssi?: number, age_s: number,
 *   recognised?: string, radio?: string }} Peripheral
 * @typedef {{ element: HTMLElement, head: HTMLElement, signal: HTMLElement, action: HTMLElement,
 *   form: HTMLElement }} Row
 */

// The adapter listens anyway, so a scan costs only its line in the audit trail.
const SCAN_INTERVAL_MS = 4000;
const BACKGROUND_SCAN_INTERVAL_MS = 60_000;
const MAX_PERIPHERALS = 300;
/** The row of a peripheral that has gone stays, so there may be more rows than one scan gives. */
const MAX_ROWS = 2 * MAX_PERIPHERALS;
/** A peripheral that has been silent for longer shows its age in place of its signal strength. */
const FRESH_SECONDS = 30;

/**
 * A row keeps its place, so that "Add" never moves under a finger.
 * @type {Map<string, Row>}
 */
const rows = new Map();
let scannedAt = 0;
let isScanning = false;

/** Removes the rows, so that the next scan lays them out afresh. */
export function resetLayout() {
  rows.clear();
  byId("peripherals").replaceChildren();
  scannedAt = 0;
}

export async function scanIfDue() {
  if (!gateway.hasBluetooth) {
    drawRadios([]);
    const remedy = "No Bluetooth radio is working. Run “bmahs-mcp doctor” on the gateway's machine to see why.";
    setText(byId("nearby-note"), remedy);
    return;
  }
  const isListShown = !byId("setup").hidden;
  const interval = isListShown ? SCAN_INTERVAL_MS : BACKGROUND_SCAN_INTERVAL_MS;
  if (document.hidden || isScanning || Date.now() - scannedAt < interval) return;

  isScanning = true;
  const reply = await read("ble", "scan", { seconds: "1", limit: String(MAX_PERIPHERALS) });
  scannedAt = Date.now();
  isScanning = false;

  /** @type {Peripheral[]} */
  const peripherals = reply.peripherals ?? [];
  signalStrengths.clear();
  for (const { id, rssi } of peripherals) {
    if (id && typeof rssi === "number") signalStrengths.set(id, rssi);
  }
  notifyChange();
  if (isListShown) {
    drawRadios(reply.radios ?? []);
    updateRows(peripherals);
    setText(byId("nearby-note"), noteFor(reply));
  }
}

/** @param {import("./api.js").Reply} reply */
function noteFor(reply) {
  if (!reply.ok) return plainText(reply.error);
  if (rows.size === 0) return "Nothing has been heard yet.";
  return reply.left_out > 0 ? `${reply.left_out} weaker ones are left out.` : "";
}

/** @param {Peripheral[]} peripherals */
function updateRows(peripherals) {
  const addresses = new Set(peripherals.map(({ address }) => address));
  for (const [address, row] of rows) {
    row.element.classList.toggle("away", !addresses.has(address));
  }
  const hasRoom = rows.size < MAX_ROWS;
  for (const peripheral of peripherals) {
    const row = rows.get(peripheral.address);
    if (row) {
      drawRow(row, peripheral);
    } else if (hasRoom) {
      drawRow(addRow(peripheral.address), peripheral);
    }
  }
}

/** @param {string} address */
function addRow(address) {
  const head = h("div", "head");
  const signal = h("span", "signal quiet");
  const action = h("span");
  const form = h("div", "naming");
  const row = { element: h("li", "peripheral", head, signal, action, form), head, signal, action, form };
  rows.set(address, row);
  byId("peripherals").append(row.element);
  return row;
}

/**
 * @param {Row} row
 * @param {Peripheral} peripheral
 */
function drawRow(row, { address, id, name, given_name, rssi, age_s, recognised, radio }) {
  const label = plainText(given_name || name || "Unnamed", 80);
  const kind = recognised ? `${plainText(recognised)} · ` : "";
  const where = radio ? ` · near ${plainText(radio)}` : "";
  redraw(row.head, [label, kind, where], () => [
    deviceIcon(recognised ?? ""),
    h("div", {}, h("h3", {}, label), h("p", "quiet", kind, h("span", "address", plainText(address)), where)),
  ]);

  const hasRssi = typeof rssi === "number";
  const signalText = age_s > FRESH_SECONDS || !hasRssi ? `${formatDuration(age_s)} ago` : `${rssi} dBm`;
  redraw(row.signal, [signalText], () => (hasRssi ? [h("span", "wide", signalText), signalBars(rssi)] : [signalText]));

  const askForName = async () => showNamingForm(row, address, label);
  redraw(row.action, [id, label], () => {
    if (!id) return [button("Add", askForName, { ariaLabel: `Add ${label}` })];
    return [h("a", { href: `#settings=${encodeURIComponent(id)}`, ariaLabel: `Set up ${label}` }, "Set up")];
  });
}

/**
 * @param {Row} row
 * @param {string} address
 * @param {string} label
 */
function showNamingForm(row, address, label) {
  const input = h("input", { type: "text", maxLength: 64, ariaLabel: "Name", placeholder: "A name (optional)" });
  const submit = h("button", "primary", "Add device");
  const dismiss = button("Not now", async () => setChildren(row.form));
  const form = h("form", { className: "entry", ariaLabel: `Add ${label}` }, input, submit, dismiss);
  const add = async () => {
    /** @type {Record<string, string>} */
    const args = { peripheral: address };
    // The gateway takes the quotes off.
    if (input.value.trim()) args.name = JSON.stringify(input.value.trim());
    const reply = await showOutcome(`${label}, add`, call("ble", "add", args));
    if (reply.ok) setChildren(row.form);
    scannedAt = 0;
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    runUnlessBusy(submit, add);
  };
  ignoreRepeats(form);
  setChildren(row.form, form);
  input.focus();
}
