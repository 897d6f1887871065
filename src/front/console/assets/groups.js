// The headings under which cards stand.

import { byId, h, setText } from "./dom.js";

/** @import { Device } from "./state.js" */

const NEEDS_ATTENTION = "Needs attention";
const RECOVERED = "No longer needs attention";

/** This is the last group's heading, in lower case. */
let lastKey = "";

export function clear() {
  byId("cards").replaceChildren();
  lastKey = "";
}

/**
 * Puts a card after all others, under a heading of its own unless the last group has that one. Groups share rows,
 * since many rooms have only a device or two.
 * @param {HTMLElement} card
 * @param {string} heading empty for none
 */
export function append(card, heading) {
  const key = heading.toLowerCase();
  // A group may go on in the next row, under another's column, so each of its cards says where it belongs.
  const label = key === lastKey ? h("div", "group-line quiet word", heading) : h("h2", "group-line word", heading);
  byId("cards").append(h("div", key === "" ? "cell" : "cell grouped", label, card));
  lastKey = key;
}

/**
 * Keeps the heading true of a card that stands among those that need attention. The card itself does not move.
 * @param {HTMLElement} card
 * @param {Device} device
 */
export function updateHeading(card, device) {
  const label = card.previousElementSibling;
  if (label && [NEEDS_ATTENTION, RECOVERED].includes(label.textContent ?? "")) {
    setText(label, needsAttention(device) || device.is_gone ? NEEDS_ATTENTION : RECOVERED);
  }
}

/**
 * Returns the heading of each device of a page, which the gateway has sorted by group.
 * @param {Device[]} devices
 */
export function headingsOf(devices) {
  const headings = devices.map((device) => (needsAttention(device) ? NEEDS_ATTENTION : (device.room ?? "")));
  if (headings.every((heading) => heading === "")) return headings;
  const hasRooms = devices.some((device) => device.room);
  return headings.map((heading) => heading || (hasRooms ? "No room" : "Other devices"));
}

/**
 * Returns the heading of a device that has turned up since the page was laid out. It cannot join an earlier group,
 * since that would move the cards below.
 * @param {Device} device
 */
export function headingOfNewcomer({ room }) {
  const fitsLastGroup = room ? lastKey === room.toLowerCase() : ["", "no room", "other devices"].includes(lastKey);
  return fitsLastGroup ? lastKey : "Just found";
}

/** @param {Device} device */
export function needsAttention({ need, ops_ready }) {
  return need === "missing" || (need !== null && ops_ready);
}
