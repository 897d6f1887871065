// A state over time, such as whether a door was open.

import { enablePointing, percentOf, ticks } from "./axis.js";
import { h } from "./dom.js";
import { formatMoment, formatState, humanize } from "./format.js";

/**
 * @import { Span } from "./axis.js"
 * @import { Device, HistoryEntry } from "./state.js"
 * @typedef {Span & { entry: HistoryEntry }} Stretch
 */

/** The style sheet has this many colours for values other than true and false. Further values share one look. */
const COLOURS = 5;

/**
 * Draws the changes of one state as a band, which is empty wherever the state is not known.
 * @param {string} name
 * @param {HistoryEntry[]} changes oldest first
 * @param {Span} span
 * @param {Device} device
 * @param {Span[]} blindSpells oldest first
 */
export function timeline(name, changes, span, device, blindSpells) {
  const end = knownUntil(changes[changes.length - 1], device, span);
  const stretches = stretchesOf(changes, span, end).flatMap((stretch) => watchedParts(stretch, blindSpells));
  /** @type {Map<string, string>} */
  const classByText = new Map();
  const isBoolean = stretches.every(({ entry }) => typeof entry.value === "boolean");
  const area = h("div", "area states");
  for (const { from, to, entry } of stretches) {
    const { text } = formatState(entry);
    const label = classByText.has(text) || classByText.size < COLOURS ? text : "other";
    const className = classByText.get(label) ?? `is-${isBoolean ? entry.value : classByText.size}`;
    classByText.set(label, className);
    const bar = h("span", `stretch ${className}`);
    // A state that has only just begun would lie outside.
    bar.style.left = `min(${percentOf(span, from)}%, 100% - 2px)`;
    bar.style.width = `${percentOf(span, to) - percentOf(span, from)}%`;
    area.append(bar);
  }

  const readout = h("p", "readout quiet", describeChange(changes[changes.length - 1]));
  enablePointing(area, readout, span, (time) => {
    const stretch = stretches.find(({ from, to }) => from <= time && time <= to);
    return { time, text: stretch ? describeStretch(stretch, span) : `Not known at ${formatMoment(time)}` };
  });
  const legend = h("span", "legend quiet");
  for (const [text, className] of classByText) {
    legend.append(h("span", `swatch ${className}`), text);
  }
  const caption = h("figcaption", {}, h("strong", "word", humanize(name)), legend);
  return h("figure", "plot", caption, readout, area, ticks(span));
}

/**
 * Returns the time up to which the last change is known to have held. The history does not say when a value ended.
 * @param {HistoryEntry} last
 * @param {Device} device
 * @param {Span} span
 */
function knownUntil(last, { values, need, read_error, is_gone }, span) {
  const reading = values.find(({ name }) => name === last.name);
  if (!reading || JSON.stringify(reading.value) !== JSON.stringify(last.value)) return last.time;
  const isOutOfTouch = is_gone || read_error || ![null, "alarm", "low_battery"].includes(need);
  return isOutOfTouch || reading.doubtful ? Math.max(last.time, reading.measured) : span.to;
}

/**
 * Returns the times for which each value is known to have held.
 * @param {HistoryEntry[]} changes
 * @param {Span} span
 * @param {number} end when the last value was last known
 * @returns {Stretch[]}
 */
function stretchesOf(changes, span, end) {
  const stretches = [];
  for (const [index, entry] of changes.entries()) {
    const next = changes.at(index + 1);
    // Where a change was only noticed later, the old value is known just up to when it was last seen.
    const to = next ? (next.after ?? next.time) : end;
    if (to >= span.from) stretches.push({ from: entry.time, to, entry });
  }
  return stretches;
}

/**
 * Cuts out the times when nobody was watching. The state may have changed and changed back in those.
 * @param {Stretch} stretch
 * @param {Span[]} blindSpells
 * @returns {Stretch[]}
 */
function watchedParts({ from, to, entry }, blindSpells) {
  const parts = [];
  let start = from;
  for (const spell of blindSpells.filter((candidate) => candidate.to > from && candidate.from < to)) {
    parts.push({ from: start, to: Math.max(start, spell.from), entry });
    start = spell.to;
  }
  if (start <= to) parts.push({ from: start, to, entry });
  return parts;
}

/** @param {HistoryEntry} entry */
function describeChange(entry) {
  return `Latest: ${formatState(entry).text.toLowerCase()}, from ${formatMoment(entry.time)}`;
}

/**
 * @param {Stretch} stretch
 * @param {Span} span
 */
function describeStretch({ from, to, entry }, span) {
  const end = to < span.to ? ` to ${formatMoment(to)}` : "";
  return `${formatState(entry).text} from ${formatMoment(from)}${end}`;
}
