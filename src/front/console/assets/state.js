// What the page knows of the gateway, and of each device's readings.

import { read } from "./api.js";
import { sleep } from "./dom.js";

/**
 * @typedef {{ name: string, type: string, required?: boolean, description?: string, min?: number, max?: number,
 *   unit?: string, enum?: unknown[], default?: unknown, example?: unknown }} Arg
 * @typedef {{ name: string, description: string, arg: Arg | null }} QuickAction
 * @typedef {{ id: string, name: string, summary: string, type: string, model: string, room?: string, source: string,
 *   control: string, protocol: string | null, occupancy: string, state: string, online: boolean, fault?: string,
 *   id_conflict: boolean, holder: string | null, holder_is_viewer: boolean, held_by: string | null,
 *   time_left: number | null, last_seen_age_sec: number, serial: number, read_action?: string | null,
 *   has_history?: boolean, has_screen?: boolean, quick?: QuickAction[], units?: [string, string][],
 *   is_gone?: boolean }} Device
 * @typedef {{ event: string, device: string, time: number, name?: string, readings?: object,
 *   data?: object }} DeviceEvent
 * @typedef {{ value: number | boolean | string, unit: string, time: number }} Reading
 * @typedef {{ time: number, low: number, value: number, high: number }} Point
 * @typedef {{ unit: string, points: Point[], step?: number }} Series
 */

/**
 * @typedef {object} DeviceState
 * @property {Map<string, Reading>} readings the latest value of each reading
 * @property {Map<string, Series>} liveSeries the numbers that this page has seen
 * @property {Map<string, Series>} daySeries the last day, for a device that has a history
 * @property {Set<string>} reportedNames the readings that the device sends by itself
 * @property {number} readAt when the device was last read
 * @property {boolean} isStale true if it has to be read again
 * @property {string} readError why the last read failed, if it did
 */

const MAX_READINGS = 32;
const MAX_POINTS = 600;
const MAX_DEVICES = 2000;
const DAY_POINTS = 48;
/** Each read opens a connection to its device, so a page of cards is read a few at a time. */
const MAX_CONCURRENT_READS = 2;
/** After a read, the same device is not read again for this long. */
const READ_GAP_MS = 700;
const NOT_READINGS = new Set(["ok", "action", "device", "coerced", "event", "packet_id", "holder", "until", "busy"]);

export const gateway = { id: "", operatorId: "", hasBluetooth: false };
/** @type {Map<string, string>} */
export const deviceNames = new Map();
/** @type {Map<string, number>} */
export const signalStrengths = new Map();
/** Fires `change` when any of this module's state has changed between two views. */
export const stateChanges = new EventTarget();

/** @type {Map<string, DeviceState>} */
const states = new Map();
/** @type {Set<string>} */
const recentlyRead = new Set();
let activeReads = 0;

/**
 * Returns the state of a device, which starts empty and stale.
 * @param {string} id
 */
export function stateOf(id) {
  let state = states.get(id);
  if (!state) {
    state = {
      readings: new Map(),
      liveSeries: new Map(),
      daySeries: new Map(),
      reportedNames: new Set(),
      readAt: 0,
      isStale: true,
      readError: "",
    };
    if (states.size >= MAX_DEVICES) {
      const [oldest] = states.keys();
      states.delete(oldest);
    }
    states.set(id, state);
  }
  return state;
}

export function notifyChange() {
  stateChanges.dispatchEvent(new Event("change"));
}

/** @param {string} id a device that something may have changed */
export function markStale(id) {
  const state = states.get(id);
  if (state) state.isStale = true;
}

/** @param {number} ageMs */
export function markStaleIfOlder(ageMs) {
  for (const state of states.values()) {
    if (Date.now() - state.readAt >= ageMs) state.isStale = true;
  }
}

/**
 * Reads a device if its state is stale. Callers ask only for devices that the person can see.
 * @param {Device} device
 */
export async function refreshIfStale(device) {
  const { id, read_action } = device;
  const state = stateOf(id);
  if (!read_action || !state.isStale || device.is_gone) return;
  if (recentlyRead.has(id) || activeReads >= MAX_CONCURRENT_READS) return;

  activeReads++;
  recentlyRead.add(id);
  state.isStale = false;
  const reply = await read(id, read_action);
  state.readAt = Date.now();
  if (reply.ok) {
    state.readError = "";
    storeReadings(id, reply.readings ?? reply, state.readAt, device.units);
  } else {
    state.readError = reply.error ?? "";
  }
  if (device.has_history && state.daySeries.size === 0) {
    state.daySeries = await fetchHistory(id, "24h", DAY_POINTS);
  }
  activeReads--;
  notifyChange();

  await sleep(READ_GAP_MS);
  recentlyRead.delete(id);
}

/**
 * Stores the readings in an event. In a device's own event, a field is a reading only if its `status` has it too.
 * @param {DeviceEvent} deviceEvent
 */
export function applyEvent({ event, device, time, readings, data }) {
  const state = stateOf(device);
  let fields = readings;
  if (event !== "readings" || !fields) {
    fields = Object.fromEntries(Object.entries(data ?? {}).filter(([name]) => state.readings.has(name)));
  }
  storeReadings(device, fields, time * 1000);
  for (const name of Object.keys(fields)) {
    if (state.readings.has(name)) state.reportedNames.add(name);
  }
}

/**
 * Stores a `status` result, or the `readings` of a result or event.
 * @param {string} id
 * @param {Record<string, any>} fields
 * @param {number} now
 * @param {[string, string][]} [units] the unit that the device declares for each name
 */
function storeReadings(id, fields, now, units = []) {
  const { readings, liveSeries } = stateOf(id);
  for (const [name, field] of Object.entries(fields)) {
    const value = field?.value ?? field;
    if (NOT_READINGS.has(name) || typeof value === "object") continue;
    const previous = readings.get(name);
    if (!previous && readings.size >= MAX_READINGS) continue;
    const ageSeconds = Number(field.age_s) || 0;
    const time = now - 1000 * ageSeconds;
    // An event's time is in whole seconds, so one that seems up to a second older may be the newer.
    if (previous && previous.time > time + 1000) continue;

    const declaredUnit = units.find(([declaredName]) => declaredName === name)?.[1];
    const unit = String(field.unit ?? declaredUnit ?? previous?.unit ?? "");
    readings.set(name, { value, unit, time });
    if (typeof value === "number") {
      const earlier = liveSeries.get(name)?.points.filter((point) => point.time < time) ?? [];
      const points = [...earlier.slice(-MAX_POINTS), { time, low: value, value, high: value }];
      liveSeries.set(name, { unit, points });
    }
  }
}

/**
 * @param {string} id
 * @param {string} since
 * @param {number} maxPoints the limit for each reading
 * @returns {Promise<Map<string, Series>>}
 */
export async function fetchHistory(id, since, maxPoints) {
  const reply = await read(id, "history", { since, points: String(maxPoints) });
  const series = new Map();
  for (const [name, reading] of Object.entries(reply.readings ?? {}).slice(0, MAX_READINGS)) {
    const points = parsePoints(reading?.points);
    if (points.length > 0) series.set(name, { unit: String(reading.unit ?? ""), points, step: reply.step_s * 1000 });
  }
  return series;
}

/**
 * Returns the valid points among `rows`. Any device may have an operation named `history`, and answer with anything.
 * @param {unknown} rows
 * @returns {Point[]}
 */
function parsePoints(rows) {
  if (!Array.isArray(rows)) return [];
  return rows
    .slice(-MAX_POINTS)
    .filter(Array.isArray)
    .map(([start, low, value, high]) => ({ time: Date.parse(start), low, value, high }))
    .filter((point) => Object.values(point).every(Number.isFinite));
}
