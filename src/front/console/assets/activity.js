// The activity feed. The history says what devices did and were told. The audit trail adds what never reached one.

import { post } from "./api.js";
import { byId, setText } from "./dom.js";
import { drawFeed, foldRepeats } from "./feed.js";
import { formatMoment, plainText } from "./format.js";
import { describeEntry, describeRecord } from "./sentences.js";

/**
 * @import { AuditRecord, Sentence } from "./sentences.js"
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
/** The history may have entries from before this time. Of those, `entries` has only what the gateway's search found. */
let cutAt = 0;
/** This is true if the page has fallen behind the audit trail at some time. */
let hasGap = false;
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
  searchBox.oninput = () => {
    draw();
    refilter();
  };
}

/**
 * @param {import("./api.js").Reply} view
 * @param {boolean} isFirst true if the view's records begin anew, and do not follow those of the last
 */
export function update(view, isFirst) {
  if (isFirst) records = [];
  const endedCalls = view.ended_calls ?? [];
  records = records.filter(({ call }) => !endedCalls.includes(call));
  for (const record of view.activity) {
    const millis = Date.parse(record.time);
    records.push({ ...record, millis: Number.isFinite(millis) ? millis : (records.at(-1)?.millis ?? Date.now()) });
  }
  records = records.slice(-MAX_ROWS);
  auditProblem = view.no_activity ?? "";
  hasGap = !isFirst && (hasGap || view.has_gap);
  if (view.has_new_calls || view.has_new_events) isOutdated = true;
  if (view.activity.length > 0 || endedCalls.length > 0) draw();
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
    cutAt = reply.cut_at ?? 0;
  }
  draw();
}

function draw() {
  const words = foldForSearch(searchBox.value).split(/\s+/);
  /** @type {(source: HistoryEntry | AuditRecord, sentence: Sentence) => boolean} */
  const isMatch = ({ device, device_name, room }, { text }) => {
    const searched = foldForSearch([text, device, device_name, room].join(" "));
    return words.every((word) => searched.includes(word));
  };
  const matching = [];
  const shownRuns = new Set();
  for (const entry of entries) {
    const sentence = describeEntry(entry);
    // The history has a rule's run once for each of its devices.
    const key = `${entry.time} ${sentence.text}`;
    if (!isMatch(entry, sentence) || shownRuns.has(key)) continue;
    if (entry.kind === "run") shownRuns.add(key);
    matching.push({ time: entry.time, ...sentence });
  }
  for (const record of records.toReversed()) {
    const sentence = describeRecord(record);
    // A refusal from before the cut would stand in a stretch of the feed that lacks all else.
    const isInSpan = record.millis >= cutAt || isSearching();
    if (isInSpan && isWantedKind(record) && isMatch(record, sentence)) {
      matching.push({ time: record.millis, ...sentence });
    }
  }
  matching.sort((a, b) => b.time - a.time);
  drawFeed(byId("feed"), foldRepeats(matching).slice(0, MAX_ROWS));
  setText(byId("activity-note"), note(matching.length));
}

/**
 * Says why the feed is empty or incomplete, if it is.
 * @param {number} count how many items it has
 */
function note(count) {
  if (historyProblem || auditProblem) return historyProblem || auditProblem;
  if (isSearching() && cutAt > 0 && count < MAX_ROWS) {
    return `Before ${formatMoment(cutAt)}, only the names of devices, actions and agents are searched.`;
  }
  if (hasGap) return "Some refusals may be missing. “bmahs-mcp audit” has them all.";
  if (count > 0) return "";
  return kindMenu.value !== "everything" || isSearching() ? "Nothing matches." : "Nothing has happened yet.";
}

/** @param {string} text */
function foldForSearch(text) {
  return text.normalize().toLowerCase();
}

function isSearching() {
  return searchBox.value.trim() !== "";
}

/** @param {AuditRecord} record */
function isWantedKind({ outcome }) {
  return kindMenu.value === "everything" || (kindMenu.value === "problems" && outcome !== "ok");
}
