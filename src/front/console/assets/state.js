// What the page knows of the gateway, and of each device's readings.

import { read } from "./api.js";
import { sleep } from "./dom.js";

/**
 * @typedef {{ name: string, type: string, required?: boolean, description?: string, min?: number, max?: number,
 *   unit?: string, enum?: unknown[], default?: unknown, example?: unknown }} Arg
 * @typedef {{ name: string, description: string, arg: Arg | null }} Quick
 * @typedef {{ id: string, name: string, summary: string, type: string, model: string, room?: string, source: string,
 *   control: string, protocol: string | null, occupancy: string, state: string, online: boolean, fault?: string,
 *   id_conflict: boolean, holder: string | null, held_by: string | null, time_left: number | null,
 *   last_seen_age_sec: number, serial: number, reader?: string | null, has_history?: boolean, has_screen?: boolean,
 *   quick?: Quick[], units?: [string, string][], is_gone?: boolean }} Device
 * @typedef {{ value: number | boolean | string, unit: string, time: number }} Reading
 * @typedef {{ time: number, low: number, value: number, high: number }} Point
 * @typedef {{ unit: string, points: Point[], step?: number }} Series
 * @typedef {{ readings: Map<string, Reading>, live: Map<string, Series>, day: Map<string, Series>, readAt: number,
 *   isStale: boolean, problem: string, reported: Set<string> }} Known
 */

const MAX_READINGS = 32;
const MAX_POINTS = 600;
const MAX_KNOWN = 2000;
/** Each read opens a connection to its device, so a page of cards is read a few at a time. */
const READERS = 2;
const READ_GAP_MS = 700;
const NOT_READINGS = new Set(["ok", "action", "device", "coerced", "event", "packet_id", "holder", "until", "busy"]);

export const gateway = { id: "", you: "", hasBluetooth: false };
/** @type {Map<string, string>} */
export const names = new Map();
/** @type {Map<string, number>} */
export const signals = new Map();
/** Fires `change` when anything above has changed between two views. */
export const changes = new EventTarget();

/** @type {Map<string, Known>} */
const all = new Map();
/** @type {Set<string>} */
const beingRead = new Set();
let readers = 0;

/** @param {string} id */
export function known(id) {
  let found = all.get(id);
  if (!found) {
    found = {
      readings: new Map(),
      live: new Map(),
      day: new Map(),
      reported: new Set(),
      readAt: 0,
      isStale: true,
      problem: "",
    };
    if (all.size >= MAX_KNOWN) all.delete(all.keys().next().value ?? "");
    all.set(id, found);
  }
  return found;
}

export function changed() {
  changes.dispatchEvent(new Event("change"));
}

/** @param {string} id of a device that something may have changed */
export function doubt(id) {
  const found = all.get(id);
  if (found) found.isStale = true;
}

/** @param {number} age in milliseconds */
export function doubtOlderThan(age) {
  all.forEach((found) => (found.isStale ||= Date.now() - found.readAt >= age));
}

/**
 * Reads a device that is in sight, if its state is in doubt.
 * @param {Device} device
 */
export async function freshen(device) {
  const { id, reader } = device;
  const state = known(id);
  if (!reader || !state.isStale || device.is_gone || beingRead.has(id) || readers >= READERS) return;
  readers++;
  beingRead.add(id);
  state.isStale = false;
  const reply = await read(id, reader);
  state.readAt = Date.now();
  state.problem = reply.ok ? "" : (reply.error ?? "");
  if (reply.ok) absorb(id, reply.readings ?? reply, state.readAt, device.units);
  if (device.has_history && state.day.size === 0) state.day = await history(id, "24h", 48);
  readers--;
  changed();
  await sleep(READ_GAP_MS);
  beingRead.delete(id);
}

/**
 * Takes in an event. Of a device's own, only what its `status` has too is a reading.
 * @param {{ event: string, device: string, time: number, readings?: object, data?: object }} happening
 */
export function hear({ event, device, time, readings, data }) {
  const state = known(device);
  const own = Object.entries(data ?? {}).filter(([name]) => state.readings.has(name));
  const fields = (event === "readings" && readings) || Object.fromEntries(own);
  absorb(device, fields, time * 1000);
  Object.keys(fields).forEach((name) => state.readings.has(name) && state.reported.add(name));
}

/**
 * A console's own reads are nobody's doing. An agent can choose its id only after two hyphens.
 * @param {string | null | undefined} agent
 */
export function isOnlooker(agent) {
  return Boolean(agent?.endsWith(".view") && !agent.includes("--"));
}

/**
 * Takes in a `status` result, or the `readings` of a result or event.
 * @param {string} id
 * @param {Record<string, any>} fields
 * @param {number} now
 * @param {[string, string][]} [units]
 */
function absorb(id, fields, now, units = []) {
  const { readings, live } = known(id);
  for (const [name, field] of Object.entries(fields)) {
    const value = field?.value ?? field;
    const old = readings.get(name);
    const time = now - 1000 * (Number(field?.age_s) || 0);
    if (NOT_READINGS.has(name) || typeof value === "object" || (!old && readings.size >= MAX_READINGS)) continue;
    // An event's time is in whole seconds.
    if (old && old.time > time + 1000) continue;
    const unit = String(field.unit ?? units.find(([own]) => own === name)?.[1] ?? old?.unit ?? "");
    readings.set(name, { value, unit, time });
    if (typeof value !== "number") continue;
    const earlier = live.get(name)?.points.filter((point) => point.time < time) ?? [];
    live.set(name, { unit, points: [...earlier.slice(-MAX_POINTS), { time, low: value, value, high: value }] });
  }
}

/**
 * @param {string} id
 * @param {string} since
 * @param {number} most points for each reading
 * @returns {Promise<Map<string, Series>>}
 */
export async function history(id, since, most) {
  const reply = await read(id, "history", { since, points: String(most) });
  const series = new Map();
  // Any device may have an operation of this name, and answer with anything.
  for (const [name, track] of Object.entries(reply.readings ?? {}).slice(0, MAX_READINGS)) {
    const rows = Array.isArray(track?.points) ? track.points.slice(-MAX_POINTS).filter(Array.isArray) : [];
    const points = rows
      .map((/** @type {any[]} */ [start, low, value, high]) => ({ time: Date.parse(start), low, value, high }))
      .filter((/** @type {Point} */ point) => Object.values(point).every(Number.isFinite));
    if (points.length > 0) series.set(name, { unit: String(track.unit ?? ""), points, step: reply.step_s * 1000 });
  }
  return series;
}
