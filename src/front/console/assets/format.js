// Values and times as a person reads them.

/** @import { Reading } from "./state.js" */

/**
 * @typedef {object} FormattedReading
 * @property {string} name
 * @property {string} label empty where the text speaks for itself
 * @property {string} text
 * @property {string} age
 * @property {string} caveat why it may be out of date; empty if it is fresh
 */

/** These are the words for true and for false, by the name of the reading. */
const STATE_WORDS = new Map([
  ["on", ["On", "Off"]],
  ["power", ["On", "Off"]],
  ["locked", ["Locked", "Unlocked"]],
  ["open", ["Open", "Closed"]],
  ["motion", ["Motion", "No motion"]],
  ["smoke", ["Smoke", "No smoke"]],
  ["wet", ["Wet", "Dry"]],
  ["leak", ["Leak", "No leak"]],
  ["heating", ["Heating", "Not heating"]],
  ["moving", ["Moving", "Not moving"]],
]);
const OPENINGS = ["door", "window", "opening", "garage_door"];
const SHOWN_FIRST = ["on", "locked", "open", ...OPENINGS, "motion", "power", "temperature", "heart_rate", "position"];
const SHOWN_LAST = ["battery", "voltage", "calibrated"];
/** The age of a reading that is older than this is a caveat. */
const FRESH_SECONDS = 60;
/** A fresh reading's age moves in steps of this length, so that a page of cards does not flicker. */
const AGE_STEP_SECONDS = 10;

const numberFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 7, useGrouping: false });
export const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
export const clockFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
export const dayFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const fullDayFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const NEAR_DAYS = new Map([
  [-1, "yesterday"],
  [0, "today"],
  [1, "tomorrow"],
]);

/**
 * Returns a value as one line of text, without the invisible characters that could reorder or hide what is around them.
 * @param {unknown} value
 * @param {number} [maxLength]
 */
export function plainText(value, maxLength = 300) {
  const text = typeof value === "string" ? value : (JSON.stringify(value) ?? "");
  const cut = text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
  return cut.replace(/\s/g, " ").replace(/[\p{Cc}\p{Bidi_Control}]/gu, "\uFFFD");
}

/**
 * Turns an identifier such as `heart_rate` into words.
 * @param {string} name
 */
export function humanize(name) {
  return plainText(name, 80).replaceAll("_", " ");
}

/**
 * @param {number} value
 * @param {string} [unit]
 */
export function formatAmount(value, unit = "") {
  const number = Number.isInteger(value) ? value : numberFormat.format(value);
  return `${number} ${plainText(unit, 20)}`.trim();
}

/**
 * Formats a device's readings, and puts the most telling first.
 * @param {Reading[]} readings
 * @returns {FormattedReading[]}
 */
export function formatReadings(readings) {
  const sorted = [...readings].sort((a, b) => sortRank(a) - sortRank(b));
  return sorted.map((reading) => ({
    name: reading.name,
    age: formatAge(reading.age_s),
    caveat: caveatOf(reading),
    ...formatState(reading),
  }));
}

/** @param {Reading} reading */
function sortRank({ name, is_alarm }) {
  if (is_alarm) return -1;
  if (SHOWN_FIRST.includes(name)) return SHOWN_FIRST.indexOf(name);
  if (SHOWN_LAST.includes(name)) return SHOWN_FIRST.length + 1 + SHOWN_LAST.indexOf(name);
  return SHOWN_FIRST.length;
}

/**
 * Returns a value as text, and a label unless the text speaks for itself.
 * @param {{ name: string, value: unknown, unit?: string, means?: string | null }} reading
 */
export function formatState({ name, value, unit, means }) {
  const label = humanize(name);
  if (value === null) return { label, text: "Not available" };
  if (typeof value === "number") return { label, text: formatAmount(value, unit) };
  if (typeof value !== "boolean") return { label, text: plainText(value, 80) };
  if (means) return { label: OPENINGS.includes(name) ? "" : label, text: capitalize(means) };
  const words = STATE_WORDS.get(name);
  if (!words) return { label, text: value ? "yes" : "no" };
  const [whenTrue, whenFalse] = words;
  return { label: "", text: value ? whenTrue : whenFalse };
}

/** @param {Reading} reading */
function caveatOf({ age_s, doubtful }) {
  const age = age_s > FRESH_SECONDS ? formatAge(age_s) : "";
  return [doubtful ? "may have changed" : "", age].filter(Boolean).join(", ");
}

/** @param {number} seconds */
function formatAge(seconds) {
  if (seconds < AGE_STEP_SECONDS) return "just now";
  return `${formatDuration(seconds - (seconds % AGE_STEP_SECONDS))} ago`;
}

/** @param {number} seconds */
export function formatCountdown(seconds) {
  if (seconds >= 3600) return formatDuration(seconds);
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
}

/** @param {number} seconds */
export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
}

/**
 * Returns a day as a heading, such as "Today".
 * @param {number} time
 */
export function formatDay(time) {
  return capitalize(nearDay(time) ?? fullDayFormat.format(time));
}

/**
 * Returns a day with a time, such as "yesterday 22:10".
 * @param {number} time
 */
export function formatMoment(time) {
  const isThisYear = new Date(time).getFullYear() === new Date().getFullYear();
  const day = nearDay(time) ?? (isThisYear ? dayFormat : fullDayFormat).format(time);
  return `${day} ${clockFormat.format(time)}`;
}

/** @param {number} time */
function nearDay(time) {
  const days = (new Date(time).setHours(0, 0, 0, 0) - new Date().setHours(0, 0, 0, 0)) / 86_400_000;
  // A day on which the clocks change is an hour shorter or longer.
  return NEAR_DAYS.get(Math.round(days));
}

/** @param {string} text */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
