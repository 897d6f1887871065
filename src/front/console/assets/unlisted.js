// The devices that have settings, but are hidden or away.

import { post, showOutcome } from "./api.js";
import { button, byId, confirmButton, h, setChildren } from "./dom.js";
import { plainText } from "./format.js";
import { changeDevice, FORGET_QUESTION, forgetDevice } from "./settings.js";

/** @import { Settings } from "./settings.js" */

const MAX_ROWS = 300;

export async function load() {
  const reply = await post("device", { action: "list" });
  /** @type {Settings[]} */
  const devices = reply.devices ?? [];
  const unlisted = devices.filter(({ hidden, absent }) => hidden || absent).slice(0, MAX_ROWS);
  byId("unlisted-section").hidden = unlisted.length === 0;
  setChildren(byId("unlisted"), ...unlisted.map(row));
}

/** @param {Settings} settings */
function row({ id, name, room, hidden }) {
  const label = plainText(name || id, 80);
  const show = async () => {
    await showOutcome(`${label}, show`, changeDevice(id, { hidden: false }));
    await load();
  };
  const forget = async () => {
    await showOutcome(`${label}, forget`, forgetDevice(id));
    await load();
  };
  const details = [hidden ? "Hidden" : "Not here now", room, id].filter(Boolean).join(" · ");
  const action = hidden
    ? button("Show", show, { ariaLabel: `Show ${label}` })
    : confirmButton("Forget", FORGET_QUESTION, forget);
  return h("li", "item", h("div", {}, h("h3", {}, label), h("p", "quiet", plainText(details))), action);
}
