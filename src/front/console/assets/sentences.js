// What happened, in sentences.

import { actorLabel } from "./agents.js";
import { capitalize, formatMoment, formatState, humanize, plainText } from "./format.js";

/**
 * @import { HistoryEntry } from "./state.js"
 * @typedef {{ time?: string, owner?: string, token_name?: string, client_name?: string, device: string,
 *   device_name: string, action: string, args: any, outcome: string, reason?: string, duration_ms?: number,
 *   call?: string, room?: string | null, lost?: number, damaged?: number }} AuditRecord
 * @typedef {{ text: string, tone: "" | "bad" | "unsure" | "message" }} Sentence
 */

/** The audit trail gives this as the device when something was done to the gateway itself. */
const GATEWAY = "*";
const NOTIFIER = "notify";
/** The audit trail has a change of settings under these actions. Unlike a call to a device, it takes no time. */
const SETTINGS_ACTIONS = ["configure", "label"];
/** A call that was refused for want of approval after this long had waited in vain for an answer. */
const UNANSWERED_MS = 45_000;

/** These are the verbs of everyday actions, and the word that follows the device's name. */
const DEEDS = new Map([
  ["on", { present: "switch", past: "switched", after: " on" }],
  ["off", { present: "switch", past: "switched", after: " off" }],
  ["toggle", { present: "toggle", past: "toggled", after: "" }],
  ["lock", { present: "lock", past: "locked", after: "" }],
  ["unlock", { present: "unlock", past: "unlocked", after: "" }],
  ["open", { present: "open", past: "opened", after: "" }],
  ["close", { present: "close", past: "closed", after: "" }],
  ["stop", { present: "stop", past: "stopped", after: "" }],
  ["press", { present: "press", past: "pressed", after: "" }],
  ["tap", { present: "tap the screen of", past: "tapped the screen of", after: "" }],
  ["ui.start", { present: "view the screen of", past: "began to view the screen of", after: "" }],
  ["ui.stop", { present: "stop viewing the screen of", past: "stopped viewing the screen of", after: "" }],
]);
/** These say why the gateway sent nothing, by its reason. */
const REASONS = new Map([
  ["policy", "Policy forbids it"],
  ["approval", "It was not approved"],
  ["paused", "Agents were paused"],
  ["revoked", "The token had been revoked"],
  ["cancelled", "The call was cancelled"],
  ["conflict", "Two devices claim that id"],
  ["unreachable", "The device could not be reached"],
]);
/** These say what went wrong, by the code of the failure. */
const FAILURES = new Map([
  ["occupied", "Someone else held the device."],
  ["bad-arg", "The request was not valid."],
  ["denied", "It was denied."],
  ["busy", "The device was busy."],
  ["late", "The press reached the gateway too late, so nothing was sent."],
  ["bad-state", "It could not be done just then."],
]);
/** The history has only the runs that went wrong. */
const RUN_PROBLEMS = new Map([
  ["missed", "was missed"],
  ["switched-off", "was switched off"],
]);
const RULE_DEEDS = new Map([
  ["add", "added"],
  ["cancel", "cancelled"],
  ["run", "ran"],
]);

/**
 * @param {HistoryEntry} entry
 * @returns {Sentence}
 */
export function describeEntry(entry) {
  const { kind, name, value, outcome } = entry;
  const device = plainText(entry.device_name || entry.device, 80);
  if (kind === "control") return describeControl(entry, device);
  if (kind === "state") return describeChange(entry, device);
  if (kind === "run") {
    const rule = `Rule “${plainText(entry.by?.rule ?? name, 80)}”`;
    const why = typeof value?.why === "string" ? plainText(value.why) : "";
    return { text: `${rule} ${RUN_PROBLEMS.get(outcome ?? "") ?? "failed"}. ${why}`.trim(), tone: "bad" };
  }
  if (entry.device === NOTIFIER && name === "message") {
    const { from, token_name, calls_itself } = value ?? {};
    const sender = from ? ` from ${actorLabel({ agent_id: from, token_name, client_name: calls_itself })}` : "";
    return { text: `Message${sender}: ${plainText(value?.text ?? value, 2000)}`, tone: "message" };
  }
  return { text: `${device} reported ${formatAction(name, value)}.`, tone: "" };
}

/**
 * @param {AuditRecord} record
 * @returns {Sentence}
 */
export function describeRecord(record) {
  const { owner = "", token_name, client_name, action, args, outcome, lost, damaged } = record;
  if (lost) return { text: `${lost} records were lost while the disk refused them.`, tone: "bad" };
  if (damaged) return { text: `${damaged} damaged lines of the audit trail could not be read.`, tone: "bad" };
  const actor = actorLabel({ agent_id: owner, token_name, client_name });
  const who = capitalize(actor);
  const id = record.device === GATEWAY ? args?.device : record.device;
  const device = plainText(record.device_name || id || "the gateway", 80);
  if (SETTINGS_ACTIONS.includes(action) && record.duration_ms === 0) return describeSettingsChange(record, who, device);
  if (outcome === "sent") {
    const doubt = "No answer has come, so it is not known whether it was carried out.";
    return { text: `${who} sent ${formatAction(action, args)} to ${device}. ${doubt}`, tone: "unsure" };
  }
  if (outcome !== "ok") {
    // An agent can give an argument of this name too, so the sentence names the owner in either case.
    const request = args?.automatic
      ? `${formatAction(action)} was tried on ${device} for ${actor}`
      : `${who} asked for ${formatAction(action, args)} on ${device}`;
    return { text: `${request}. ${describeFailure(record)}`, tone: "bad" };
  }
  if (record.device === GATEWAY) {
    return { text: `${who} ${describeOperatorAction(record, device)}.`, tone: "" };
  }
  if (action === "add") return { text: `${who} added ${device}.`, tone: "" };
  return { text: `${who} forgot ${args?.name ? plainText(args.name, 80) : device}.`, tone: "" };
}

/**
 * @param {AuditRecord} record
 * @param {string} who
 * @param {string} device
 * @returns {Sentence}
 */
function describeSettingsChange({ args, outcome }, who, device) {
  const changes = Object.entries(args ?? {}).map(([name, value]) => describeSetting(name, value));
  const settings = `the settings of ${device}${changes.length > 0 ? ` (${changes.join(", ")})` : ""}`;
  if (outcome === "ok") return { text: `${who} changed ${settings}.`, tone: "" };
  if (outcome === "overridden") {
    return { text: `${who} changed ${settings}, but the config file overrides that.`, tone: "bad" };
  }
  return { text: `${who} tried to change ${settings}, which was refused.`, tone: "bad" };
}

/**
 * @param {string} name
 * @param {unknown} value
 */
function describeSetting(name, value) {
  if (name === "allow_writes") return value ? "control allowed" : "control no longer allowed";
  if (name === "hidden") return value ? "hidden" : "shown";
  if (value === null || value === "") return `no ${humanize(name)}`;
  if (name === "key") return "a new key";
  return `${humanize(name)} “${plainText(value, 200)}”`;
}

/**
 * Returns a call that is still to be made, such as "switch Desk lamp off".
 * @param {{ id: string, name: string }} device
 * @param {string} action
 * @param {Record<string, unknown>} args
 */
export function describePlannedCall({ id, name }, action, args) {
  if (id === NOTIFIER && typeof args.text === "string") return `send the message “${plainText(args.text)}”`;
  const deed = DEEDS.get(action);
  if (!deed) return `send ${formatAction(action, args)} to ${name}`;
  return `${deed.present} ${name}${deed.after}${formatArgs(args)}`;
}

/**
 * Returns an action or an event with its arguments, such as `“brightness” (level 35)`.
 * @param {string} name
 * @param {unknown} [args]
 */
function formatAction(name, args) {
  return `“${humanize(name)}”${formatArgs(args)}`;
}

/**
 * @param {HistoryEntry} entry
 * @param {string} device
 * @returns {Sentence}
 */
function describeControl({ name, value, by, outcome }, device) {
  const who = by ? capitalize(actorLabel(by)) : "Someone";
  const sending = `${who} sent ${formatAction(name, value)} to ${device}.`;
  if (outcome) return { text: `${sending} It is not known whether it was carried out.`, tone: "unsure" };
  const deed = DEEDS.get(name);
  if (!deed) return { text: sending, tone: "" };
  return { text: `${who} ${deed.past} ${device}${deed.after}${formatArgs(value)}.`, tone: "" };
}

/**
 * @param {HistoryEntry} entry
 * @param {string} device
 * @returns {Sentence}
 */
function describeChange(entry, device) {
  const { label, text } = formatState(entry);
  const state = label ? `${label} became ${text}` : text.toLowerCase();
  const when = entry.after === undefined ? "" : ` It changed at some time after ${formatMoment(entry.after)}.`;
  return { text: `${device} reported: ${state}.${when}`, tone: "" };
}

/** @param {AuditRecord} record */
function describeFailure({ outcome, reason = "", duration_ms = 0 }) {
  if (reason === "approval" && duration_ms > UNANSWERED_MS) return "Nobody approved it in time, so nothing was sent.";
  if (outcome === "outcome-unknown") return "It is not known whether it was carried out.";
  if (REASONS.has(reason)) return `${REASONS.get(reason)}, so nothing was sent.`;
  return FAILURES.get(outcome) ?? `It failed with “${plainText(outcome, 64)}”.`;
}

/**
 * @param {AuditRecord} record
 * @param {string} device
 */
function describeOperatorAction({ owner, action, args = {} }, device) {
  const agent = actorLabel({ agent_id: String(args.agent), token_name: args.token_name, client_name: args.client_name });
  switch (action) {
    case "pause":
      return args.only_this_gateway ? "paused the agents of this gateway only" : "paused the agents";
    case "resume":
      return "let the agents resume";
    case "release":
      return `took ${device} back from ${agent}`;
    case "approve":
    case "refuse": {
      const call = args.action ? `${formatAction(String(args.action))} on ${device}` : "a call";
      const others = args.calls > 1 ? ` and ${args.calls - 1} more` : "";
      return `${action}d ${call}${others}${args.agent === owner ? "" : ` for ${agent}`}`;
    }
    case "rules":
      return `${RULE_DEEDS.get(args.action) ?? "changed"} the rule “${plainText(args.name, 80)}”`;
    default:
      return `did ${formatAction(action, args)}`;
  }
}

/**
 * Returns arguments in brackets after a space, or nothing if there are none to show.
 * @param {unknown} args
 */
function formatArgs(args) {
  if (!args || typeof args !== "object") return "";
  const parts = [];
  for (const [name, value] of Object.entries(args)) {
    if (value === "[hidden]") continue;
    parts.push(`${humanize(name)} ${value === null ? "none" : plainText(value)}`);
  }
  return parts.length > 0 ? ` (${plainText(parts.join(", "), 200)})` : "";
}
