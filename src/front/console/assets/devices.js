// The page of cards. A card keeps its place until the person searches or turns the page, even if its device leaves.

import { Card } from "./card.js";
import { byId, h, redraw, setText } from "./dom.js";
import { humanize } from "./format.js";
import * as groups from "./groups.js";
import { extendLiveSeries, latestOf } from "./state.js";

/** @import { Device } from "./state.js" */

/** The search and the page are kept under this name, so that a reload returns to them. */
const STORAGE_NAME = "bmahs-console-list";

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
/** This says which cards were laid out, and under which headings. */
let layout = "";
/**
 * These devices stood under the heading of those that need attention.
 * @type {Set<string>}
 */
let neededAttention = new Set();

/** @param {() => void} pollNow */
export function start(pollNow) {
  const saved = JSON.parse(sessionStorage.getItem(STORAGE_NAME) ?? "{}");
  searchBox.value = saved.query ?? "";
  offset = saved.offset ?? 0;

  /** @param {number} newOffset */
  const goTo = (newOffset) => {
    offset = Math.max(0, newOffset);
    isNewPage = true;
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify({ query: searchBox.value, offset }));
    scrollTo(0, 0);
    pollNow();
  };
  byId("attention").onclick = () => goTo(0);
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
  return { list: { query: searchBox.value, type: typeMenu.value, offset, shown }, in_sight: inSight };
}

/** @param {import("./api.js").Reply} view */
export function update(view) {
  if (isNewPage) layOut(view.devices);
  isNewPage = false;
  pageSize = view.page;
  updateCards(view.devices);
  updateAttention(view.devices);
  updateRoomSuggestions(view.devices);
  updateCount(view.total, view.known);
  updatePager(view.total);
  updateTypeMenu(view.types);
}

export function draw() {
  if (byId("devices").hidden || document.hidden) return;
  for (const card of cards.values()) card.draw();
}

/**
 * Puts the cards in the order of `devices`, and drops all others.
 * @param {Device[]} devices
 */
function layOut(devices) {
  // A search is ordered by how well each device fits, so its cards form no groups.
  const headings = searchBox.value.trim() ? devices.map(() => "") : groups.headingsOf(devices);
  const ids = devices.map(({ id }) => id);
  neededAttention = new Set(devices.filter(groups.needsAttention).map(({ id }) => id));
  const newLayout = JSON.stringify([ids, headings]);
  if (newLayout === layout) return;
  layout = newLayout;

  for (const [id, card] of cards) {
    if (ids.includes(id)) continue;
    visibility.unobserve(card.element);
    cards.delete(id);
  }
  groups.clear();
  for (const [index, device] of devices.entries()) {
    const card = cards.get(device.id) ?? addCard(device);
    groups.append(card.element, headings[index]);
  }
}

/** @param {Device} device */
function addCard(device) {
  const card = new Card(device);
  cards.set(device.id, card);
  visibility.observe(card.element);
  return card;
}

/** @param {Device[]} devices */
function updateCards(devices) {
  const present = new Map(devices.map((device) => [device.id, device]));
  for (const [id, card] of cards) {
    const previous = card.device;
    const device = latestOf(present.get(id), previous);
    // Some devices report whoever last read them as their holder, which would hide who last used them.
    if (device.holder_is_viewer) {
      device.holder = previous.holder;
      device.holder_is_viewer = previous.holder_is_viewer;
    }
    card.device = device;
    groups.updateHeading(card.element, device);
  }
  for (const device of present.values()) {
    extendLiveSeries(device);
    if (!cards.has(device.id)) {
      groups.append(addCard(device).element, groups.headingOfNewcomer(device));
      layout = "";
    }
  }
}

/**
 * Offers to bring to the top the devices that have come to need attention. They do not move by themselves.
 * @param {Device[]} devices
 */
function updateAttention(devices) {
  const count = devices.filter((device) => groups.needsAttention(device) && !neededAttention.has(device.id)).length;
  byId("attention").classList.toggle("unseen", count === 0);
  setText(byId("attention"), count === 1 ? "1 needs attention" : `${count} need attention`);
}

/** @param {Device[]} devices */
function updateRoomSuggestions(devices) {
  const rooms = [...new Set(devices.flatMap(({ room }) => room ?? []))];
  redraw(byId("rooms"), rooms, () => rooms.map((value) => h("option", { value })));
}

/**
 * @param {number} matching
 * @param {number} known
 */
function updateCount(matching, known) {
  setText(byId("count"), matching === known ? `${matching}` : `${matching} of ${known}`);
  byId("no-match").hidden = cards.size > 0 || known === 0;
  byId("no-devices").hidden = cards.size > 0 || known > 0;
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
