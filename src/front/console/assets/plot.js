// Readings over time.

import { h, setText, svg } from "./dom.js";
import { formatAmount, humanize, timeFormat } from "./format.js";

/** @import { Point, Series } from "./state.js" */

const DAY_MS = 86_400_000;
const weekdayFormat = new Intl.DateTimeFormat(undefined, {
  weekday: "short",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});
const dateFormat = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

/**
 * Draws a series without labels, in whatever room it is given. A band shows the lowest and highest values.
 * @param {Series} series
 */
export function sparkline(series) {
  const { x, y } = scalesOf(series.points);
  let meanPath = "";
  let bandPath = "";
  for (const segment of splitAtGaps(series)) {
    const means = segment.map(({ time, value }) => `${x(time)} ${y(value)}`);
    const highs = segment.map(({ time, high }) => `${x(time)} ${y(high)}`);
    const lows = segment.map(({ time, low }) => `${x(time)} ${y(low)}`);
    // The tiny last step makes a segment of one point visible.
    meanPath += `M${means.join("L")}h0.01`;
    bandPath += `M${[...highs, ...lows.reverse()].join("L")}z`;
  }
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: "line", "aria-hidden": "true" };
  return svg("svg", frame, svg("path", { d: bandPath, class: "band" }), svg("path", { d: meanPath, class: "mean" }));
}

/**
 * Draws a series with its name and axes. Pointing at it shows a value.
 * @param {string} name
 * @param {Series} series
 */
export function plot(name, series) {
  const { points, unit } = series;
  const { x, from, to, low, high } = scalesOf(points);
  const axisFormat = formatForSpan(to - from);
  const range = low === high ? formatAmount(low, unit) : `${formatAmount(low)} to ${formatAmount(high, unit)}`;
  const readout = h("span", "quiet", range);
  const cursor = h("span", { className: "cursor", hidden: true });
  const area = h("div", "area", sparkline(series), cursor);
  area.onpointermove = (event) => {
    const box = area.getBoundingClientRect();
    const fraction = (event.clientX - box.left) / box.width;
    const nearest = nearestPoint(points, from + fraction * (to - from));
    setText(readout, `${formatAmount(nearest.value, unit)} at ${axisFormat.format(nearest.time)}`);
    cursor.style.left = `${x(nearest.time)}%`;
    cursor.hidden = false;
  };
  area.onpointerleave = () => {
    setText(readout, range);
    cursor.hidden = true;
  };
  const caption = h("figcaption", {}, h("strong", "word", humanize(name)), readout);
  const axis = h("div", "ends quiet", h("span", {}, axisFormat.format(from)), h("span", {}, axisFormat.format(to)));
  return h("figure", "plot", caption, area, axis);
}

/** @param {number} spanMs */
function formatForSpan(spanMs) {
  if (spanMs > 3 * DAY_MS) return dateFormat;
  if (spanMs > DAY_MS / 4) return weekdayFormat;
  return timeFormat;
}

/**
 * @param {Point[]} points
 * @param {number} time
 */
function nearestPoint(points, time) {
  let nearest = points[0];
  for (const point of points) {
    if (Math.abs(point.time - time) < Math.abs(nearest.time - time)) nearest = point;
  }
  return nearest;
}

/**
 * Returns the extent of the points, and the functions `x` and `y` that place a time and a value in a box of 100 by 100.
 * @param {Point[]} points
 */
function scalesOf(points) {
  const from = points[0].time;
  const to = points[points.length - 1].time;
  const low = Math.min(...points.map((point) => point.low));
  const high = Math.max(...points.map((point) => point.high));
  const x = (/** @type {number} */ time) => (to > from ? (100 * (time - from)) / (to - from) : 50).toFixed(2);
  // A margin of 6 above and below keeps the line from being clipped.
  const y = (/** @type {number} */ value) => (high > low ? 94 - (88 * (value - low)) / (high - low) : 50).toFixed(2);
  return { x, y, from, to, low, high };
}

/**
 * Splits a series where a point is missing, so that no line is drawn through a time when nothing was heard.
 * @param {Series} series
 */
function splitAtGaps({ points, step = Infinity }) {
  /** @type {Point[][]} */
  const segments = [];
  for (const [index, point] of points.entries()) {
    const startsSegment = index === 0 || point.time - points[index - 1].time > 1.5 * step;
    if (startsSegment) segments.push([]);
    segments[segments.length - 1].push(point);
  }
  return segments;
}
