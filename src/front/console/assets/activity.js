// The activity feed. The history says what devices did and were told. The audit trail adds what never reached one.

import { post } from "./api.js";
import { byId, setText } from "./dom.js";
import { drawFeed } from "./feed.js";
import { plainText } from "./format.js";
import { describeEntry, describeRecord } from "./sentences.js";

/**
 * @import { AuditRecord } from "./sentences.js"
 * @import { HistoryEntry } from "./state.js"
 */

const MAX_ROWS = 200;
/** The history is fetched this often in any case, since a change of state comes unannounced. */
const FETCH_INTERVAL_MS = 4000;
const MIN_FETCH_INTERVAL_MS = 500;

const kindMenu = /** @type {HTMLSelectElement} */ (byId("feed-kind"));
const searchBox = /** @type {HTMLInputElement} */ (byId("feed-query"));

/** @type {(AuditRecord & { millis: number })[]} */
let records = [];
/** @type {HistoryEntry[]} */
let entries = [];
/** This is true if the history has older entries than these. */
let isCut = false;
let historyProblem = "";
let auditProblem = "";
let fetchedAt = 0;
let isFetching = false;
let isOutdated = true;

export function start() {
  const refilter = () => {
    isOutdated = true;
    fetchedAt = 0;
    fetchIfDue();
  };
  kindMenu.onchange = refilter;
  searchBox.oninput = refilter;
}

/**
 * @param {import("./api.js").Reply} view
 * @param {boolean} isFirst true if the view's records begin anew, and do not follow those of the last
 */
export function update(view, isFirst) {
  if (isFirst) records = [];
  for (const record of view.activity) {
    const millis = Date.parse(record.time);
    records.push({ ...record, millis: Number.isFinite(millis) ? millis : (records.at(-1)?.millis ?? Date.now()) });
  }
  records = records.slice(-MAX_ROWS);
  auditProblem = view.no_activity ?? "";
  if (view.has_gap && !isFirst) auditProblem = "Some refusals may be missing. “bmahs-mcp audit” has them all.";
  if (view.has_new_calls || view.has_new_events) isOutdated = true;
  if (view.activity.length > 0) draw();
  fetchIfDue();
}

export function clear() {
  records = [];
  entries = [];
  isOutdated = true;
  draw();
}

async function fetchIfDue() {
  const interval = isOutdated ? MIN_FETCH_INTERVAL_MS : FETCH_INTERVAL_MS;
  const isShown = !document.hidden && byId("activity").offsetParent !== null;
  if (!isShown || isFetching || Date.now() - fetchedAt < interval) return;

  isFetching = true;
  isOutdated = false;
  const reply = await post("feed", { only: kindMenu.value, words: searchBox.value });
  isFetching = false;
  fetchedAt = Date.now();
  historyProblem = reply.ok ? "" : `The history could not be fetched. ${plainText(reply.error)}`;
  if (reply.ok) {
    entries = reply.entries;
    isCut = reply.is_cut;
  }
  draw();
}

function draw() {
  const items = entries.map((entry) => ({ time: entry.time, ...describeEntry(entry) }));
  // A refusal from before the oldest entry would stand in a stretch of the feed that lacks all else.
  const oldest = isCut ? (entries.at(-1)?.time ?? 0) : 0;
  for (const record of records.toReversed()) {
    const item = { time: record.millis, ...describeRecord(record) };
    if (item.time >= oldest && passesFilter(record, item.text)) items.push(item);
  }
  items.sort((a, b) => b.time - a.time);
  drawFeed(byId("feed"), items.slice(0, MAX_ROWS));

  const isFiltered = kindMenu.value !== "everything" || searchBox.value !== "";
  const whyEmpty = isFiltered ? "Nothing matches." : "Nothing has happened yet.";
  setText(byId("activity-note"), historyProblem || auditProblem || (items.length > 0 ? "" : whyEmpty));
}

/**
 * @param {AuditRecord} record
 * @param {string} sentence
 */
function passesFilter({ outcome, device }, sentence) {
  const isWantedKind = kindMenu.value === "everything" || (kindMenu.value === "problems" && outcome !== "ok");
  const text = `${sentence} ${device}`.toLowerCase();
  const words = searchBox.value.toLowerCase().split(/\s+/);
  return isWantedKind && words.every((word) => text.includes(word));
}
