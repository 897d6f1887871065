// Who acted, in words.

import { plainText } from "./format.js";
import { gateway } from "./state.js";

/** A gateway's id is this by default. Its last part changes with each start. */
const DEFAULT_GATEWAY_ID = /^bmahs-mcp-(?:(?!--).)*?-[0-9a-f]{6}(?=-|$)/;
const RULE_SEPARATOR = "--rule:";

/**
 * Says who made a call that the history holds. Only the part in brackets is the caller's own word.
 * @param {import("./state.js").Actor} actor
 */
export function actorLabel({ agent_id, origin, token_name, client_name, rule }) {
  if (rule) return `rule ${quote(rule)}`;
  if (origin === "command_line") return "the command line";
  if (origin === "console") {
    if (agent_id === gateway.operatorId) return "you";
    return token_name ? `operator ${quote(token_name)}` : "the operator";
  }
  const ownWord = client_name ? ` (calls itself ${quote(client_name)})` : "";
  if (origin === "lan") return `an agent on the LAN${ownWord}`;
  // A card and the audit trail know an agent without a token by its id alone, so the feed calls it the same.
  const agent = token_name ? `agent ${quote(token_name)}` : agentLabel(agent_id);
  return `${agent}${ownWord}`;
}

/**
 * Says who an agent id stands for. Nothing is decided by the result. A name that an agent or its token supplies is
 * always quoted and called an agent's, so that none can read like a person.
 * @param {string} id
 * @returns {string}
 */
export function agentLabel(id) {
  if (id === gateway.operatorId) return "you";
  if (id === "bmahs-mcp-cli") return "the command line";
  const ruleAt = id.indexOf(RULE_SEPARATOR);
  if (ruleAt >= 0) return `rule ${quote(id.slice(ruleAt + RULE_SEPARATOR.length))}`;

  const gatewayId = id.startsWith(`${gateway.id}-`) ? gateway.id : DEFAULT_GATEWAY_ID.exec(id)?.[0];
  if (!gatewayId) return `agent ${quote(id)}`;
  const rest = id.slice(gatewayId.length);
  if (rest === "") return "a local agent";
  if (rest === "-console") return "the operator";
  if (rest === "-http") return "an agent";
  if (rest.startsWith("-console-")) return `operator ${quote(rest.slice("-console-".length))}`;
  if (/^-s\d+$/.test(rest)) return `agent ${rest.slice("-s".length)}`;
  return `agent ${quote(rest.replace(/^(-http)?--?/, "").replace("--", " / "))}`;
}

/** @param {string} name */
function quote(name) {
  // A name must not close the quotation and go on in the page's own voice.
  return `“${plainText(name, 140).replace(/[“”]/g, '"')}”`;
}
