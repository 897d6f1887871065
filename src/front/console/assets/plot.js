// Numbers over time.

import { enablePointing, percentOf, ticks } from "./axis.js";
import { h, svg } from "./dom.js";
import { formatAmount, formatDuration, formatMoment, humanize, timeFormat } from "./format.js";

/**
 * @import { Span } from "./axis.js"
 * @import { Point, Series } from "./state.js"
 */

/**
 * Draws a series without labels, in whatever room it is given. A band shows the lowest and highest values.
 * @param {Series} series
 * @param {Span} [span]
 */
export function sparkline(series, span = spanOf(series)) {
  const { low, high } = extremesOf(series.points);
  const x = (/** @type {number} */ time) => percentOf(span, time).toFixed(2);
  // A margin of 6 above and below keeps the line from being clipped.
  const y = (/** @type {number} */ value) => (high > low ? 94 - (88 * (value - low)) / (high - low) : 50).toFixed(2);
  let meanPath = "";
  let bandPath = "";
  for (const segment of splitAtGaps(series)) {
    const means = segment.map(({ time, value }) => `${x(time)} ${y(value)}`);
    const highs = segment.map((point) => `${x(point.time)} ${y(point.high)}`);
    const lows = segment.map((point) => `${x(point.time)} ${y(point.low)}`);
    // The tiny last step makes a segment of one point visible.
    meanPath += `M${means.join("L")}h0.3`;
    bandPath += `M${[...highs, ...lows.reverse()].join("L")}z`;
  }
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none", class: "line", "aria-hidden": "true" };
  return svg("svg", frame, svg("path", { d: bandPath, class: "band" }), svg("path", { d: meanPath, class: "mean" }));
}

/**
 * Draws a series with its name, its extremes and an axis. Pointing at it shows a value.
 * @param {string} name
 * @param {Series} series
 * @param {Span} [span]
 */
export function plot(name, series, span = spanOf(series)) {
  const { points, unit } = series;
  const { low, high } = extremesOf(points);
  const range = low === high ? formatAmount(low, unit) : `${formatAmount(low)} to ${formatAmount(high, unit)}`;
  const readout = h("p", "readout quiet", describeExtremes(series));
  const area = h("div", "area", sparkline(series, span));
  enablePointing(area, readout, span, (time) => {
    const nearest = nearestPoint(points, time);
    return { time: nearest.time, text: describePoint(series, nearest) };
  });
  const caption = h("figcaption", {}, h("strong", "word", humanize(name)), h("span", "quiet", range));
  return h("figure", "plot", caption, readout, area, ticks(span));
}

/** @param {Series} series */
function describeExtremes({ points, low_at, high_at }) {
  const { low, high } = extremesOf(points);
  if (low === high || low_at === undefined || high_at === undefined) return "";
  return `Lowest about ${formatMoment(low_at)}, highest about ${formatMoment(high_at)}`;
}

/**
 * @param {Series} series
 * @param {Point} point
 */
function describePoint({ unit, step }, { time, low, value, high }) {
  if (step === undefined) return `${formatAmount(value, unit)} at ${timeFormat.format(time)}`;
  const period = `${formatDuration(step / 1000)} from ${formatMoment(time)}`;
  if (low === high) return `${formatAmount(value, unit)} in the ${period}`;
  return `Mean ${formatAmount(value, unit)} (${formatAmount(low)} to ${formatAmount(high)}) in the ${period}`;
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

/** @param {Series} series */
function spanOf({ points }) {
  return { from: points[0].time, to: points[points.length - 1].time };
}

/** @param {Point[]} points */
function extremesOf(points) {
  return { low: Math.min(...points.map((point) => point.low)), high: Math.max(...points.map((point) => point.high)) };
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
