// A list of sentences under the days on which they happened.

import { h, redraw } from "./dom.js";
import { formatDay, timeFormat } from "./format.js";

/**
 * @import { Sentence } from "./sentences.js"
 * @typedef {Sentence & { time: number }} FeedItem
 */

/**
 * @param {HTMLElement} list
 * @param {FeedItem[]} items newest first
 */
export function drawFeed(list, items) {
  // "Today" becomes "Yesterday" although the items stay the same.
  redraw(list, [items, new Date().toDateString()], () => {
    const rows = [];
    let lastDay = "";
    for (const { time, text, tone } of items) {
      const day = formatDay(time);
      if (day !== lastDay) rows.push(h("li", "day quiet", day));
      lastDay = day;
      rows.push(h("li", `call ${tone}`, h("p", {}, text), h("time", "quiet", timeFormat.format(time))));
    }
    return rows;
  });
}
