// What the page's modules share. The values of devices are the gateway's, and come anew with each view.

import { read } from "./api.js";

/**
 * @typedef {{ name: string, type: string, required?: boolean, description?: string, min?: number, max?: number,
 *   unit?: string, enum?: unknown[], default?: unknown, example?: unknown }} Arg
 * @typedef {{ name: string, description: string, arg: Arg | null }} QuickAction
 * @typedef {{ id: string, name: string, summary: string, type: string, model: string, room?: string, source: string,
 *   control: string, protocol: string | null, occupancy: string, state: string, online: boolean, fault?: string,
 *   id_conflict: boolean, holder: string | null, holder_is_viewer: boolean, held_by: string | null,
 *   time_left: number | null, last_seen_age_sec: number, serial: number, values: Reading[],
 *   read_error: string | null, is_being_read: boolean, has_history?: boolean, has_screen?: boolean,
 *   quick?: QuickAction[], is_gone?: boolean }} Device
 * @typedef {{ event: string, device: string, time: number, name?: string, readings?: object,
 *   data?: object }} DeviceEvent
 * @typedef {{ name: string, value: unknown, unit?: string, means?: string, age_s: number, measured: number,
 *   doubtful?: boolean }} Reading
 * @typedef {{ time: number, low: number, value: number, high: number }} Point
 * @typedef {{ unit: string, points: Point[], step?: number }} Series
 */

/**
 * @typedef {object} DeviceSeries
 * @property {Map<string, Series>} live the numbers that this page has seen
 * @property {Map<string, Series>} [day] the last day, for a device that has a history
 */

const MAX_READINGS = 32;
const MAX_POINTS = 600;
const MAX_DEVICES = 2000;
const DAY_POINTS = 48;

export const gateway = { id: "", operatorId: "", hasBluetooth: false };
/** @type {Map<string, string>} */
export const deviceNames = new Map();
/** @type {Map<string, number>} */
export const signalStrengths = new Map();
/** Fires `change` when this module's state has changed between two views, and `outdated` when a new view is needed. */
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
    series = { live: new Map() };
    if (seriesByDevice.size >= MAX_DEVICES) {
      const [oldest] = seriesByDevice.keys();
      seriesByDevice.delete(oldest);
    }
    seriesByDevice.set(id, series);
  }
  return series;
}

export function notifyChange() {
  stateChanges.dispatchEvent(new Event("change"));
}

/** Asks for a new view at once, because a call has just changed what the last one showed. */
export function notifyOutdated() {
  stateChanges.dispatchEvent(new Event("outdated"));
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
 * Fetches the last day of a device that has a history, unless that has been done. One device is fetched at a time.
 * @param {Device} device
 */
export async function loadDaySeries({ id, has_history }) {
  const series = seriesOf(id);
  if (!has_history || series.day || isLoadingDay) return;
  isLoadingDay = true;
  series.day = await fetchHistory(id, "24h", DAY_POINTS);
  isLoadingDay = false;
  notifyChange();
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
