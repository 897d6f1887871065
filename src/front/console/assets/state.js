// What the page's modules share. The values of devices are the gateway's, and come anew with each view.

import { gateway, post } from "./api.js";

/**
 * @typedef {{ name: string, type: string, required?: boolean, description?: string, min?: number, max?: number,
 *   unit?: string, enum?: unknown[], default?: unknown, example?: unknown }} Arg
 * @typedef {{ name: string, description: string, arg: Arg | null }} QuickAction
 * @typedef {{ id: string, name: string, summary: string, type: string, model: string, room?: string, source: string,
 *   control: string, protocol: string | null, occupancy: string, state: string, online: boolean, fault?: string,
 *   id_conflict: boolean, holder: Actor | null, holder_is_viewer: boolean, held_by: Actor | null,
 *   time_left: number | null, last_seen_age_sec: number, serial: number, values: Reading[],
 *   read_error: string | null, is_being_read: boolean, is_peripheral: boolean, is_local_peripheral: boolean,
 *   need: Need | null, ops_ready: boolean, note?: string, has_screen?: boolean, has_controls?: boolean,
 *   quick?: QuickAction[], is_gone?: boolean }} Device
 * @typedef {"conflict" | "key" | "wrong_key" | "never_heard" | "radio_down" | "missing" | "not_answering"
 *   | "silent" | "alarm" | "low_battery"} Need
 * @typedef {{ agent_id: string, origin?: "mcp" | "command_line" | "console" | "lan", token_name?: string | null,
 *   client_name?: string | null, rule?: string | null }} Actor
 * @typedef {{ time: number, kind: string, name: string, value: any, means: string | null, outcome: string | null,
 *   by?: Actor, after?: number, device?: string, device_name?: string, room?: string | null }} HistoryEntry
 * @typedef {{ name: string, value: unknown, unit?: string, means?: string, age_s: number, measured: number,
 *   doubtful?: boolean, is_alarm?: boolean }} Reading
 * @typedef {{ time: number, low: number, value: number, high: number }} Point
 * @typedef {{ unit: string, points: Point[], step?: number, low_at?: number, high_at?: number }} Series
 * @typedef {{ from: number, to: number, curves: Map<string, Series>, states: HistoryEntry[], notes: string[],
 *   blind: { from: number, to: number }[] }} Past
 */

/**
 * @typedef {object} DeviceSeries
 * @property {Map<string, Series>} live the numbers that this page has seen
 * @property {Map<string, Series>} [day] the last day
 * @property {number} dayFetchedAt
 */

const MAX_POINTS = 600;
const MAX_DEVICES = 2000;
const DAY_POINTS = 48;
const DAY_SECONDS = 86_400;
const DAY_MAX_AGE_MS = 600_000;

/** @type {Map<string, number>} */
export const signalStrengths = new Map();
/**
 * Fires `change` when this module's state has changed between two views, `outdated` when a new view is needed, and
 * `refresh` when the devices in sight are to be read for it.
 */
export const stateChanges = new EventTarget();

/** @type {Map<string, DeviceSeries>} */
const seriesByDevice = new Map();
let isLoadingDay = false;

/**
 * Returns what there is to plot of a device.
 * @param {string} id
 */
export function seriesOf(id) {
  let series = seriesByDevice.get(id);
  if (!series) {
    series = { live: new Map(), dayFetchedAt: 0 };
    if (seriesByDevice.size >= MAX_DEVICES) {
      const [oldest] = seriesByDevice.keys();
      seriesByDevice.delete(oldest);
    }
    seriesByDevice.set(id, series);
  }
  return series;
}

/**
 * Returns a device as the page shows it. The gateway keeps no values of one that has left, so the last ones grow older.
 * @param {Device | null | undefined} device what the latest view has of it
 * @param {Device} previous
 * @returns {Device}
 */
export function latestOf(device, previous) {
  if (device && !device.is_gone) return device;
  const values = previous.values.map((reading) => {
    return { ...reading, age_s: Math.max(reading.age_s, (gateway.now - reading.measured) / 1000) };
  });
  return { ...previous, need: null, ...device, type: previous.type, is_gone: true, values };
}

export function notifyChange() {
  stateChanges.dispatchEvent(new Event("change"));
}

/** Asks for a new view at once, because a call has just changed what the last one showed. */
export function notifyOutdated() {
  stateChanges.dispatchEvent(new Event("outdated"));
}

export function requestRefresh() {
  stateChanges.dispatchEvent(new Event("refresh"));
}

/**
 * Adds the numbers in a device's latest view to its live series.
 * @param {Device} device
 */
export function extendLiveSeries({ id, values }) {
  const { live } = seriesOf(id);
  for (const name of live.keys()) {
    if (!values.some((reading) => reading.name === name)) live.delete(name);
  }
  for (const { name, value, unit = "", measured } of values) {
    const earlier = live.get(name)?.points ?? [];
    if (typeof value !== "number" || earlier.at(-1)?.time === measured) continue;
    const kept = earlier.filter((point) => point.time < measured).slice(-MAX_POINTS);
    live.set(name, { unit, points: [...kept, { time: measured, low: value, value, high: value }] });
  }
}

/**
 * Fetches the last day of a device, unless that has been done lately. One device is fetched at a time.
 * @param {string} id
 */
export async function loadDaySeries(id) {
  const series = seriesOf(id);
  if (isLoadingDay || Date.now() - series.dayFetchedAt < DAY_MAX_AGE_MS) return;
  isLoadingDay = true;
  const { past } = await fetchPast(id, DAY_SECONDS, DAY_POINTS);
  series.day = past?.curves;
  series.dayFetchedAt = Date.now();
  isLoadingDay = false;
  notifyChange();
}

/**
 * @param {string} device
 * @param {number} seconds how far back to go
 * @param {number} points the limit for each curve
 * @returns {Promise<{ past?: Past, error?: string }>}
 */
export async function fetchPast(device, seconds, points) {
  const reply = await post("plots", { device, seconds, points });
  if (!reply.ok) return { error: reply.error };
  const { from, to, step, states, notes } = reply;
  const curves = new Map();
  for (const curve of reply.curves) curves.set(curve.name, { ...curve, step });
  if (reply.is_cut) notes.push("Only the latest changes of state are shown.");
  return { past: { from, to, curves, states, notes, blind: reply.blind } };
}
