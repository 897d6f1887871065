// The axis of time that plots and timelines share.

import { h, setText } from "./dom.js";
import { clockFormat, dayFormat, timeFormat } from "./format.js";

/** @typedef {{ from: number, to: number }} Span */

const MINUTE_MS = 60_000;
const DAY_MS = 86_400_000;
/** Ticks are one of these numbers of minutes apart. */
const TICK_MINUTES = [0.25, 1, 5, 15, 60, 180, 360, 720, 1440, 2880, 10_080, 43_200, 129_600];
const MAX_TICKS = 5;

/**
 * Returns where a time lies in a span, in percent.
 * @param {Span} span
 * @param {number} time
 */
export function percentOf({ from, to }, time) {
  if (to <= from) return 50;
  return Math.min(100, Math.max(0, (100 * (time - from)) / (to - from)));
}

/**
 * Draws labels at round local times.
 * @param {Span} span
 */
export function ticks(span) {
  const length = span.to - span.from;
  const minutes = TICK_MINUTES.find((candidate) => length / (candidate * MINUTE_MS) <= MAX_TICKS);
  const step = minutes ? minutes * MINUTE_MS : length;
  const zoneOffset = new Date(span.to).getTimezoneOffset() * MINUTE_MS;
  const axis = h("div", "ticks quiet");
  if (step <= 0) return axis;
  const first = Math.ceil((span.from - zoneOffset) / step) * step + zoneOffset;
  for (let time = first; time <= span.to; time += step) {
    const percent = percentOf(span, time);
    // A label at the very edge would be cut.
    if (percent < 6 || percent > 94) continue;
    const tick = h("span", {}, formatForStep(step).format(time));
    tick.style.left = `${percent}%`;
    axis.append(tick);
  }
  return axis;
}

/**
 * Lets the person point at a time in `area`, and shows in `readout` what `describe` says of it. What a finger has
 * pointed at stays when it is lifted, since it hid the place until then.
 * @param {HTMLElement} area
 * @param {HTMLElement} readout
 * @param {Span} span
 * @param {(time: number) => { time: number, text: string }} describe
 */
export function enablePointing(area, readout, span, describe) {
  const restingText = readout.textContent ?? "";
  const cursor = h("span", { className: "cursor", hidden: true });
  area.append(cursor);
  const point = (/** @type {PointerEvent} */ event) => {
    const box = area.getBoundingClientRect();
    const fraction = Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
    const { time, text } = describe(span.from + fraction * (span.to - span.from));
    setText(readout, text);
    cursor.style.left = `${percentOf(span, time)}%`;
    cursor.hidden = false;
    area.dataset.pointedAt = String(Date.now());
  };
  area.onpointerdown = point;
  area.onpointermove = point;
  area.onpointerleave = (event) => {
    if (event.pointerType === "touch") return;
    setText(readout, restingText);
    cursor.hidden = true;
    delete area.dataset.pointedAt;
  };
}

/** @param {number} stepMs */
function formatForStep(stepMs) {
  if (stepMs >= DAY_MS) return dayFormat;
  return stepMs >= MINUTE_MS ? clockFormat : timeFormat;
}
