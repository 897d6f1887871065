// The page of cards. A card keeps its place until the person searches or turns the page, even if its device leaves.

import { Card } from "./card.js";
import { byId, h, redraw, setText } from "./dom.js";
import { humanize } from "./format.js";
import { deviceNames, extendLiveSeries, loadDaySeries } from "./state.js";

/** @import { Device } from "./state.js" */

const grid = byId("cards");
const searchBox = /** @type {HTMLInputElement} */ (byId("query"));
const typeMenu = /** @type {HTMLSelectElement} */ (byId("type"));

/** @type {Map<string, Card>} */
const cards = new Map();
const visibility = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const card = cards.get(/** @type {HTMLElement} */ (target).dataset.id ?? "");
    if (card) card.isVisible = isIntersecting;
  }
  draw();
});
let offset = 0;
let pageSize = 0;
let isNewPage = true;

/** @param {() => void} pollNow */
export function start(pollNow) {
  /** @param {number} newOffset */
  const goTo = (newOffset) => {
    offset = Math.max(0, newOffset);
    isNewPage = true;
    pollNow();
  };
  searchBox.oninput = () => goTo(0);
  typeMenu.onchange = () => goTo(0);
  byId("previous").onclick = () => goTo(offset - pageSize);
  byId("next").onclick = () => goTo(offset + pageSize);
}

/** Makes the next update lay the cards out afresh. */
export function resetLayout() {
  isNewPage = true;
}

/** Returns the part of a request for a view that says which devices are wanted. */
export function query() {
  const shown = isNewPage ? [] : [...cards.keys()];
  const inSight = byId("devices").hidden ? [] : [...cards.keys()].filter((id) => cards.get(id)?.isVisible);
  return { query: searchBox.value, type: typeMenu.value, offset, shown, in_sight: inSight };
}

/** @param {import("./api.js").Reply} view */
export function update(view) {
  if (isNewPage) {
    visibility.disconnect();
    cards.clear();
    grid.replaceChildren();
    isNewPage = false;
  }
  pageSize = view.page;
  updateCards(view.devices);
  updateCount(view.total, view.known);
  updatePager(view.total);
  updateTypeMenu(view.types);
}

export function draw() {
  if (byId("devices").hidden || document.hidden) return;
  for (const card of cards.values()) {
    card.draw();
    if (card.isVisible) loadDaySeries(card.device);
  }
}

/** @param {Device[]} devices */
function updateCards(devices) {
  const present = new Map(devices.map((device) => [device.id, device]));
  for (const [id, card] of cards) {
    const previous = card.device;
    const device = present.get(id) ?? { ...previous, is_gone: true };
    // Some devices report whoever last read them as their holder, which would hide who last used them.
    if (device.holder_is_viewer) {
      device.holder = previous.holder;
      device.holder_is_viewer = previous.holder_is_viewer;
    }
    card.device = device;
  }
  for (const device of present.values()) {
    deviceNames.set(device.id, device.name);
    extendLiveSeries(device);
    if (!cards.has(device.id)) {
      const card = new Card(device);
      cards.set(device.id, card);
      grid.append(card.element);
      visibility.observe(card.element);
    }
  }
}

/**
 * @param {number} matching
 * @param {number} known
 */
function updateCount(matching, known) {
  setText(byId("count"), matching === known ? `${matching}` : `${matching} of ${known}`);
  byId("no-devices").hidden = cards.size > 0;
  const remedy = "No device has been found. Run “bmahs-mcp doctor” on the gateway's machine to see why.";
  setText(byId("no-devices"), known === 0 ? remedy : "No device matches.");
}

/** @param {number} total */
function updatePager(total) {
  byId("pages").hidden = offset === 0 && total <= pageSize;
  byId("previous").toggleAttribute("disabled", offset === 0);
  byId("next").toggleAttribute("disabled", offset + pageSize >= total);
  setText(byId("range"), `${Math.min(offset + 1, total)} to ${Math.min(offset + pageSize, total)} of ${total}`);
}

/** @param {[string, number][]} typeCounts */
function updateTypeMenu(typeCounts) {
  // The chosen type stays in the menu even when no device has it any more.
  const chosen = typeMenu.value;
  const present = typeCounts.map(([type]) => type);
  const types = [...new Set([...present, chosen])].filter(Boolean);
  redraw(typeMenu, types, () => [
    h("option", { value: "" }, "All types"),
    ...types.map((type) => h("option", { value: type, selected: type === chosen }, humanize(type))),
  ]);
}
