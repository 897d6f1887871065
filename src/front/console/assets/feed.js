// A list of sentences under the days on which they happened.

import { h, redraw } from "./dom.js";
import { formatDay, timeFormat } from "./format.js";

/**
 * @import { Sentence } from "./sentences.js"
 * @typedef {Sentence & { time: number, repeats?: { count: number, since: number } }} FeedItem
 */

/**
 * Makes one item of each run of equal sentences within a day, so that a call which is tried again and again does not
 * push all else out of sight.
 * @param {FeedItem[]} items newest first
 * @returns {FeedItem[]}
 */
export function foldRepeats(items) {
  /** @type {FeedItem[]} */
  const folded = [];
  for (const item of items) {
    const later = folded.at(-1);
    if (later?.text === item.text && formatDay(later.time) === formatDay(item.time)) {
      later.repeats = { count: (later.repeats?.count ?? 1) + 1, since: item.time };
    } else {
      folded.push({ ...item });
    }
  }
  return folded;
}

/**
 * @param {HTMLElement} list
 * @param {FeedItem[]} items newest first
 */
export function drawFeed(list, items) {
  // "Today" becomes "Yesterday" although the items stay the same.
  redraw(list, [items, new Date().toDateString()], () => {
    const rows = [];
    let lastDay = "";
    for (const { time, text, tone, repeats } of items) {
      const day = formatDay(time);
      if (day !== lastDay) rows.push(h("li", "day quiet", day));
      lastDay = day;
      const count = repeats && h("span", "quiet", ` ${repeats.count} times since ${timeFormat.format(repeats.since)}`);
      rows.push(h("li", `call ${tone}`, h("p", {}, text, count), h("time", "quiet", timeFormat.format(time))));
    }
    return rows;
  });
}
