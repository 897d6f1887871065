// Who acted, in words.

import { gateway } from "./api.js";
import { plainText } from "./format.js";

/** @import { Actor } from "./state.js" */

// These follow gateway/src/agent.rs. A device and the audit trail may give nothing but an id.
/** A gateway's id is this by default. Its last part changes with each start. */
const DEFAULT_GATEWAY_ID = /^bmahs-mcp-(?:(?!--).)*?-[0-9a-f]{6}(?=-|$)/;
const RULE_SEPARATOR = "--rule:";
const RELAYED_PREFIX = "lan:";

/**
 * Says who acted. Nothing is decided by the result. A name that an agent or its token supplies is always quoted and
 * called an agent's, so that none can read like a person. Only the part in brackets is the caller's own word.
 * @param {Actor} actor
 */
export function actorLabel(actor) {
  const label = labelUnlessAgent(actor);
  if (label) return label;
  const ownWord = actor.client_name ? ` (calls itself ${quote(actor.client_name)})` : "";
  return `${agentLabel(actor)}${ownWord}`;
}

/**
 * Says who acted in the few words that fit on a card. An agent without a token goes by what it calls itself.
 * @param {Actor} actor
 */
export function shortActorLabel(actor) {
  const name = actor.token_name ?? actor.client_name;
  return labelUnlessAgent(actor) ?? (name ? `agent ${quote(name)}` : agentLabel(actor));
}

/**
 * Returns the label of a person or a rule, and nothing for an agent.
 * @param {Actor} actor
 */
function labelUnlessAgent({ agent_id: id, origin, token_name, rule }) {
  if (id.startsWith(RELAYED_PREFIX)) return undefined;
  if (rule) return `rule ${quote(rule)}`;
  const ruleAt = id.indexOf(RULE_SEPARATOR);
  if (ruleAt >= 0) return `rule ${quote(id.slice(ruleAt + RULE_SEPARATOR.length))}`;
  if (id === gateway.operatorId) return "you";
  if (origin === "command_line" || id === "bmahs-mcp-cli") return "the command line";
  if (origin === "console") return token_name ? `operator ${quote(token_name)}` : "the operator";

  const rest = afterGatewayId(id);
  if (rest === "-console") return "the operator";
  if (rest?.startsWith("-console-")) return `operator ${quote(rest.slice("-console-".length))}`;
  return undefined;
}

/** @param {Actor} actor */
function agentLabel({ agent_id: id, token_name }) {
  if (id.startsWith(RELAYED_PREFIX)) return "an agent on the LAN";
  if (token_name) return `agent ${quote(token_name)}`;
  const rest = afterGatewayId(id);
  if (rest === undefined) return `agent ${quote(id)}`;
  if (rest === "") return "a local agent";
  if (rest === "-http") return "an agent";
  if (/^-s\d+$/.test(rest)) return `agent ${rest.slice("-s".length)}`;
  return `agent ${quote(rest.replace(/^(-http)?--?/, "").replace("--", " / "))}`;
}

/**
 * Returns what follows a gateway's id in an agent id, or nothing if it begins with none.
 * @param {string} id
 */
function afterGatewayId(id) {
  const gatewayId = id.startsWith(`${gateway.id}-`) ? gateway.id : DEFAULT_GATEWAY_ID.exec(id)?.[0];
  return gatewayId === undefined ? undefined : id.slice(gatewayId.length);
}

/** @param {string} name */
function quote(name) {
  // A name must not close the quotation and go on in the page's own voice.
  return `“${plainText(name, 140).replace(/[“”]/g, '"')}”`;
}
