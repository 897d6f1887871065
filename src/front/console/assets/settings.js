// The panel in which a device gets its name, room, note, key and grant, or is hidden or forgotten.

import { post } from "./api.js";
import { confirmButton, h, ignoreRepeats, redraw, runUnlessBusy, setChildren, setText, toast } from "./dom.js";
import { formatDuration, plainText } from "./format.js";
import { notifyOutdated } from "./state.js";

/**
 * @import { Reply } from "./api.js"
 * @import { Device } from "./state.js"
 * @typedef {{ id: string, name?: string, own_name?: string, room?: string, note?: string, has_key?: boolean,
 *   allow_writes?: boolean, hidden?: boolean, absent?: boolean, fault?: string, by_agent?: string[] }} Settings
 */

/** @type {{ key: "name" | "room" | "note", label: string, maxLength: number }[]} */
const LABELS = [
  { key: "name", label: "Name", maxLength: 64 },
  { key: "room", label: "Room", maxLength: 64 },
  { key: "note", label: "Note for agents", maxLength: 200 },
];

export const FORGET_QUESTION = "Erase its settings and history?";

export class SettingsPanel {
  #fields = LABELS.map(({ key, label, maxLength }) => {
    const input = h("input", { type: "text", maxLength, ariaLabel: label, autocomplete: "off" });
    return { key, label, input, author: h("small", "quiet"), isEdited: false };
  });
  #keyInput = h("input", { type: "password", ariaLabel: "Key", autocomplete: "off", placeholder: "Hex digits" });
  #keyStatus = h("small", "quiet");
  #keyRow = field("Key", this.#keyInput, this.#keyStatus);
  #grant = h("div", "field");
  #removal = h("div", "controls");
  #output = h("output");

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    const save = h("button", "primary", "Save");
    const rows = this.#fields.map(({ label, input, author }) => field(label, input, author));
    const form = h("form", { className: "settings", ariaLabel: "Settings" }, ...rows, this.#keyRow, save);
    form.onsubmit = (event) => {
      event.preventDefault();
      runUnlessBusy(save, () => this.#save());
    };
    ignoreRepeats(form);
    for (const entry of this.#fields) {
      entry.input.oninput = () => {
        entry.isEdited = true;
        setChildren(this.#output);
      };
      if (entry.key === "room") entry.input.setAttribute("list", "rooms");
    }
    const body = h("div", "settings", form, this.#output, this.#grant, this.#removal);
    this.element = h("details", "panel", h("summary", {}, "Name, room and settings"), body);
  }

  /**
   * @param {Device} device
   * @param {Settings} settings
   */
  draw(device, settings) {
    for (const { key, input, author, isEdited } of this.#fields) {
      const stored = settings[key] ?? "";
      if (!isEdited && input.value !== stored) input.value = stored;
      setText(author, settings.by_agent?.includes(key) ? "An agent gave this." : "");
    }
    this.#keyRow.hidden = !device.is_local_peripheral;
    setText(this.#keyStatus, describeKey(device, settings));
    // A grant that stands can always be taken back.
    this.#grant.hidden = !device.is_local_peripheral || !(device.has_controls || settings.allow_writes);
    redraw(this.#grant, [settings.allow_writes], () => this.#grantElements(Boolean(settings.allow_writes)));
    redraw(this.#removal, [settings.has_key], () => this.#removalButtons(settings));
  }

  /** Sends only what the person has edited, so that it undoes nothing that someone else has changed meanwhile. */
  async #save() {
    /** @type {Record<string, string | null>} */
    const change = {};
    for (const { key, input, isEdited } of this.#fields) {
      if (isEdited) change[key] = input.value.trim() || null;
    }
    if (this.#keyInput.value) change.key = this.#keyInput.value.trim();
    const reply = await this.#change(change);
    if (!reply.ok) return;
    this.#keyInput.value = "";
    for (const entry of this.#fields) {
      // What was typed while the request was under way has yet to be saved.
      if (change[entry.key] === (entry.input.value.trim() || null)) entry.isEdited = false;
    }
  }

  /** @param {Record<string, unknown>} change */
  async #change(change) {
    setChildren(this.#output, h("p", "quiet", change.key ? "Trying the key on the sensor…" : "Saving…"));
    const reply = await changeDevice(this.id, change);
    const outcome = reply.ok ? h("p", "good", "Saved") : h("p", "bad", plainText(reply.error, 1000));
    setChildren(this.#output, outcome, notesOf(reply) && h("p", {}, notesOf(reply)));
    notifyOutdated();
    return reply;
  }

  /** @param {boolean} isGranted */
  #grantElements(isGranted) {
    const toggle = () => this.#change({ allow_writes: !isGranted });
    const control = isGranted
      ? confirmButton("Stop allowing control", "Press again to stop", toggle)
      : confirmButton("Allow control", "Press again to allow", toggle);
    const status = isGranted
      ? "You and agents can control it through its operations."
      : "Nobody can control it until you allow that.";
    return [h("span", {}, "Control"), h("span", "entry", control), h("small", "quiet", status)];
  }

  /** @param {Settings} settings */
  #removalButtons({ has_key }) {
    return [
      has_key && confirmButton("Remove key", "Press again to remove", () => this.#change({ key: null })),
      confirmButton("Hide", "Hide from everyone?", () => this.#leaveAfter(changeDevice(this.id, { hidden: true }))),
      confirmButton("Forget", FORGET_QUESTION, () => this.#leaveAfter(forgetDevice(this.id))),
    ];
  }

  /**
   * Goes back to the list once a request has taken the device away.
   * @param {Promise<Reply>} request
   */
  async #leaveAfter(request) {
    const reply = await request;
    toast(reply.ok ? `Done. ${notesOf(reply)}` : plainText(reply.error, 1000), reply.ok);
    if (reply.ok && this.element.isConnected) location.hash = "devices";
  }
}

/**
 * @param {string} device
 * @param {Record<string, unknown>} change in which null removes a setting
 */
export function changeDevice(device, change) {
  return post("device", { action: "set", device, change });
}

/** @param {string} device */
export function forgetDevice(device) {
  return post("device", { action: "forget", device });
}

/** @param {Reply} reply */
function notesOf(reply) {
  return plainText((reply.notes ?? []).join(" "), 2000);
}

/**
 * @param {Device} device
 * @param {Settings} settings
 */
function describeKey({ need, values }, { has_key }) {
  if (need === "key") return "The sensor encrypts its readings, and cannot be read without its key.";
  if (need === "wrong_key") return "The stored key does not fit the sensor's packets.";
  if (!has_key) return "Only a sensor that encrypts its readings needs one.";
  if (values.length === 0) return "A key is stored, but no reading has come yet to show that it works.";
  const age = Math.min(...values.map((reading) => reading.age_s));
  return `A key is stored, and no packet has failed it. The last reading came ${formatDuration(age)} ago.`;
}

/**
 * @param {string} label
 * @param {HTMLElement} input
 * @param {HTMLElement} hint
 */
function field(label, input, hint) {
  return h("div", "field", h("span", {}, label), h("span", "entry", input), hint);
}
