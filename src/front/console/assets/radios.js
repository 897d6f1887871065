// The list of Bluetooth radios: this machine's adapters, and the proxies.

import { byId, h, redraw } from "./dom.js";
import { plainText } from "./format.js";

/**
 * @typedef {{ name: string, room?: string, state: "starting" | "scanning" | "down", problem?: string,
 *   free_slots?: number, slots?: number }} Radio
 */

/** @param {Radio[]} radios */
export function drawRadios(radios) {
  byId("radios").hidden = radios.length === 0;
  redraw(byId("radio-list"), radios, () => radios.map(radioRow));
}

/** @param {Radio} radio */
function radioRow(radio) {
  const title = radio.room ? `${radio.name} · ${radio.room}` : radio.name;
  const tone = radio.state === "down" ? "bad" : "quiet";
  return h("li", {}, h("h3", {}, plainText(title)), h("p", tone, describeState(radio)));
}

/** @param {Radio} radio */
function describeState({ state, problem, free_slots, slots }) {
  if (state === "starting") return "Starting";
  if (state === "down") return `Down: ${plainText(problem, 400)}`;
  return slots === 0 ? "Scanning, and cannot connect" : `Scanning, with ${free_slots} of ${slots} slots free`;
}
