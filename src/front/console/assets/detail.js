// The page of one device, with its readings, screen, past, settings and all of its operations.

import { post } from "./api.js";
import { h, redraw, setChildren, sleep } from "./dom.js";
import { formatDuration, formatReadings, plainText } from "./format.js";
import { operationForm } from "./forms.js";
import { HistoryPanel } from "./history.js";
import { HolderLine } from "./holder.js";
import { deviceIcon } from "./icons.js";
import { Screen } from "./screen.js";
import { SettingsPanel } from "./settings.js";
import { extendLiveSeries, latestOf, requestRefresh, signalStrengths } from "./state.js";

/**
 * @import { FormattedReading } from "./format.js"
 * @import { Settings } from "./settings.js"
 * @import { Device } from "./state.js"
 */

const EVENTS_INTERVAL_MS = 1000;
const RETRY_DELAY_MS = 2000;

export class DetailPage {
  #closing = new AbortController();
  #head = h("div", "head");
  #tiles = h("div", "tiles");
  #forms = h("section", "panel operations");
  #facts = h("dl", "panel facts");
  #holderLine = new HolderLine(() => this.#screen.stop());
  #screen;
  #history;
  #settings;
  /** @type {Device | undefined} */
  #device;
  /**
   * The operations were last asked for when the device had this serial, which changes with its hello.
   * @type {number | undefined}
   */
  #loadedSerial;

  /**
   * @param {string} id
   * @param {HTMLElement} container
   * @param {boolean} showsSettings true if the settings are unfolded from the start
   */
  constructor(id, container, showsSettings) {
    this.id = id;
    this.#screen = new Screen(id);
    this.#screen.element.hidden = true;
    this.#history = new HistoryPanel(id);
    this.#settings = new SettingsPanel(id);
    this.#settings.element.open = showsSettings;
    this.#settings.element.hidden = true;
    this.#history.element.hidden = true;
    const back = h("a", { href: "#devices", className: "back" }, "← All devices");
    const refresh = h("button", { type: "button", title: "Read the device again", onclick: requestRefresh }, "Refresh");
    const top = h("div", "top", this.#head, this.#holderLine.element, refresh);
    const panels = [this.#settings.element, this.#screen.element, this.#history.element, this.#forms, this.#facts];
    setChildren(container, back, top, this.#tiles, ...panels);
    back.focus();
  }

  close() {
    this.#closing.abort();
    this.#screen.close();
  }

  /** Stops viewing the screen. While nobody is looking, the device need not be held. */
  hide() {
    this.#screen.close();
  }

  /**
   * @param {Device | null} device null if the gateway does not have it
   * @param {Settings} settings
   */
  update(device, settings) {
    const previous = this.#device;
    this.#device = previous ? latestOf(device, previous) : (device ?? undefined);
    if (!this.#device) redraw(this.#head, [], () => [h("h1", {}, "This device is not here")]);
    if (!device) return;
    extendLiveSeries(device);
    this.#settings.element.hidden = false;
    this.#settings.draw(device, settings);
    if (!device.is_gone && device.serial !== this.#loadedSerial) this.#loadOperations(device);
    if (!previous) {
      this.#followEvents();
      if (device.need === "key" || device.need === "wrong_key") this.#settings.element.open = true;
    }
  }

  draw() {
    const device = this.#device;
    if (!device) return;
    const { id, name, type, summary, note } = device;
    redraw(this.#head, [name, type, summary, note], () => [
      deviceIcon(type),
      h("div", {}, h("h1", {}, name || plainText(id)), h("p", "quiet", summary), note && h("p", {}, note)),
    ]);
    this.#holderLine.draw(device);
    // A tap would be refused until the operations are known.
    this.#screen.element.hidden = !device.has_screen || !this.#screen.actions;
    this.#forms.hidden = Boolean(device.is_gone);

    this.#drawTiles(formatReadings(device.values), device);
    this.#history.element.hidden = false;
    this.#history.draw(device);
    this.#drawFacts(device);
  }

  /**
   * @param {FormattedReading[]} readings
   * @param {Device} device
   */
  #drawTiles(readings, { read_error, is_gone }) {
    redraw(this.#tiles, [readings, read_error, is_gone], () => {
      const tiles = readings.map(({ label, text, age, caveat }) => {
        const warning = is_gone ? `before it left, ${age}` : caveat;
        const note = warning ? h("span", "quiet", warning) : h("span", "quiet age", age);
        return h("p", "panel tile", h("span", "quiet word", label || "state"), h("span", "big", text), note);
      });
      if (read_error) tiles.push(h("p", "panel tile bad", plainText(read_error, 600)));
      return tiles;
    });
  }

  /** @param {Device} device */
  #drawFacts(device) {
    const rssi = signalStrengths.get(device.id);
    const facts = Object.entries({
      Id: plainText(device.id),
      Type: device.type,
      Model: device.model,
      Room: device.room,
      "Found by": device.source,
      Address: device.control,
      Protocol: device.protocol,
      Occupancy: device.occupancy,
      State: device.is_gone ? "" : device.state,
      Signal: rssi === undefined ? "" : `${rssi} dBm`,
      "Last heard": device.control && !device.is_gone ? `${formatDuration(device.last_seen_age_sec)} ago` : "",
      Fault: device.fault,
    }).filter(([, value]) => value);
    redraw(this.#facts, facts, () => facts.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]));
  }

  /** @param {Device} device */
  async #loadOperations({ is_peripheral, serial }) {
    this.#loadedSerial = serial;
    const reply = await post("operations", { device: this.id }, this.#closing.signal);
    /** @type {import("./forms.js").Operation[]} */
    const operations = reply.operations ?? [];
    const controls = operations.filter((operation) => !operation.read_only);
    // A peripheral's `history` gives as JSON what the page plots.
    const reads = operations.filter(({ name, read_only }) => read_only && !(is_peripheral && name === "history"));
    this.#screen.actions = operations.map(({ name }) => name);
    redraw(this.#forms, reply, () => {
      if (operations.length === 0) {
        return [h("p", "empty", reply.ok ? "It offers no operation." : plainText(reply.error))];
      }
      return [...controls, ...reads].map((operation) => operationForm(this.id, operation));
    });
    if (!reply.ok) {
      await sleep(RETRY_DELAY_MS);
      this.#loadedSerial = undefined;
    }
  }

  /** Waits for the device's events until the page is closed, since a LAN device sends them only to a listener. */
  async #followEvents() {
    const { signal } = this.#closing;
    let cursor = "0";
    while (!signal.aborted) {
      if (!document.hidden && !this.#device?.is_gone) {
        const reply = await post("events", { device: this.id, cursor }, signal);
        cursor = reply.cursor ?? cursor;
      }
      await sleep(EVENTS_INTERVAL_MS);
    }
  }
}
