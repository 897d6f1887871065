// The page of rules, and the messages that rules and agents have sent.

import { actorLabel } from "./agents.js";
import { markOfPress, post, showOutcome } from "./api.js";
import { button, byId, confirmButton, h, redraw, setText } from "./dom.js";
import { drawFeed } from "./feed.js";
import { capitalize, formatMoment, formatState, humanize, plainText } from "./format.js";
import { describeEntry, describePlannedCall } from "./sentences.js";

/**
 * @import { Actor, HistoryEntry } from "./state.js"
 * @typedef {{ at: string, outcome: string, why?: string }} Run
 * @typedef {{ name: string, when: string, calls: string[], maker: Actor, next?: string, last?: Run, problem?: Run,
 *   off?: boolean, reading?: { unit?: string | null, true_means?: string, false_means?: string } }} Rule
 */

const FETCH_INTERVAL_MS = 2000;
// These follow gateway/src/rules/when.rs.
const READING_TRIGGER = /^when "([^"]*)" of (\S+) (rises above|falls below|becomes) (".*"|\S+)(.*)$/;
const EVENT_TRIGGER = /^when (\S+) sends "([^"]*)"$/;
const AT_DATE_AND_TIME = /at (\d{4}-\d\d-\d\dT[\d:]{8}[+-]\d\d:\d\d)/;
const SCHEDULE = /^by the schedule "[^"]*" \((.+), ([^,]+)\)$/;
const OUTCOMES = new Map([
  ["running", "is under way"],
  ["ok", "went well"],
  ["failed", "failed"],
  ["missed", "was missed"],
  ["switched-off", "switched the rule off"],
]);

/**
 * A rule keeps its place while the page is open, even once it is gone, so that no button moves under a finger.
 * @type {Map<string, HTMLElement>}
 */
const rows = new Map();
/** @type {Map<string, string>} */
let deviceNames = new Map();
let fetchedAt = 0;
let isFetching = false;

export function resetLayout() {
  rows.clear();
  byId("rule-list").replaceChildren();
  fetchedAt = 0;
}

export async function fetchIfDue() {
  if (byId("rules").hidden || document.hidden || isFetching || Date.now() - fetchedAt < FETCH_INTERVAL_MS) return;
  isFetching = true;
  const [list, messages] = await Promise.all([post("rules", { action: "list" }), post("feed", { only: "messages" })]);
  isFetching = false;
  fetchedAt = Date.now();

  setText(byId("rules-note"), plainText(list.ok ? list.damaged.join(" ") : list.error, 2000));
  if (list.ok) {
    deviceNames = new Map(Object.entries(list.names));
    drawRules(list.rules);
  }
  if (messages.ok) drawMessages(messages.entries);
}

/** @param {Rule[]} rules */
function drawRules(rules) {
  for (const [name, row] of rows) {
    const isGone = !rules.some((rule) => rule.name === name);
    row.classList.toggle("away", isGone);
    row.inert = isGone;
  }
  for (const rule of rules) {
    const row = rows.get(rule.name) ?? byId("rule-list").appendChild(h("li", "item rule"));
    rows.set(rule.name, row);
    redraw(row, [rule, [...deviceNames]], () => [describeRule(rule), buttonsOf(rule)]);
  }
  byId("no-rules").hidden = rows.size > 0;
}

/** @param {HistoryEntry[]} entries */
function drawMessages(entries) {
  const items = entries.map((entry) => ({ time: entry.time, ...describeEntry(entry) }));
  drawFeed(byId("messages"), items);
  byId("no-messages").hidden = items.length > 0;
}

/** @param {Rule} rule */
function describeRule(rule) {
  const { name, calls, maker, next, last, problem, off } = rule;
  const title = h("h3", {}, plainText(name, 80), off && h("span", "chip bad", "switched off"));
  const facts = [`Made by ${actorLabel(maker)}.`];
  if (next) facts.push(`Next run: ${formatMoment(Date.parse(next))}.`);
  facts.push(last ? describeLastRun(last) : "It has not run yet.");
  const otherProblem = problem && problem.at !== last?.at ? describeProblem(problem) : "";
  const wentWrong = last && !["ok", "running"].includes(last.outcome);
  return h(
    "div",
    {},
    title,
    h("p", {}, plainText(`${capitalize(describeWhen(rule))}: ${calls.map(describeCall).join(", then ")}.`, 4000)),
    h("p", wentWrong ? "bad" : "quiet", facts.join(" ")),
    otherProblem && h("p", "bad", otherProblem),
  );
}

/**
 * Returns when a rule runs, with the names and units that a person knows.
 * @param {Rule} rule
 */
function describeWhen({ when, reading = {} }) {
  const schedule = SCHEDULE.exec(when);
  if (schedule) return `${schedule[1]} (${schedule[2]})`;
  const event = EVENT_TRIGGER.exec(when);
  if (event) return `when ${nameOf(event[1])} reports “${humanize(event[2])}”`;
  const trigger = READING_TRIGGER.exec(when);
  if (!trigger) return when.replace(AT_DATE_AND_TIME, (_, time) => formatMoment(Date.parse(time)));

  const [, name, id, change, limit, hold] = trigger;
  const value = parseOrKeep(limit);
  const means = value ? reading.true_means : reading.false_means;
  const { label, text } = formatState({ name, value, unit: reading.unit ?? "", means });
  if (!label) return `when ${nameOf(id)} reports “${text.toLowerCase()}”${hold}`;
  return `when ${label} of ${nameOf(id)} ${change} ${text}${hold}`;
}

/** @param {string} json */
function parseOrKeep(json) {
  try {
    return JSON.parse(json);
  } catch {
    return json;
  }
}

/** @param {string} id */
function nameOf(id) {
  return deviceNames.get(id) ?? id;
}

/**
 * A problem need not be a run's. A rule also has one while it cannot watch its device.
 * @param {Run} problem
 */
function describeProblem({ at, outcome, why }) {
  return `A problem, ${formatMoment(Date.parse(at))}: ${plainText(why || humanize(outcome), 600)}`;
}

/** @param {Run} run */
function describeLastRun({ at, outcome, why = "" }) {
  const moment = formatMoment(Date.parse(at));
  return `The last run, ${moment}, ${OUTCOMES.get(outcome) ?? outcome}. ${plainText(why, 600)}`.trim();
}

/** @param {string} line a device's id, an action, and perhaps its arguments as JSON, which may have been cut */
function describeCall(line) {
  const [, id, action, json = "{}"] = /^(\S+) (\S+)(?: (\{.*))?$/.exec(line) ?? [];
  if (!id) return line;
  try {
    return describePlannedCall({ id, name: nameOf(id) }, action, JSON.parse(json));
  } catch {
    return line;
  }
}

/** @param {Rule} rule */
function buttonsOf({ name, calls, problem }) {
  /** @param {{ action: string, calls?: string[] }} request */
  const send = async (request) => {
    await showOutcome(`${plainText(name, 80)}, ${request.action}`, post("rules", { ...request, name }));
    fetchedAt = 0;
  };
  return h(
    "div",
    "controls",
    problem && button("Dismiss problem", () => send({ action: "dismiss" })),
    button("Run now", () => send({ action: "run", calls, ...markOfPress() })),
    confirmButton("Cancel", "Remove it?", () => send({ action: "cancel" })),
  );
}
