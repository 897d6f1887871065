// The page of one device, with its readings, plots, screen and all of its operations.

import { post } from "./api.js";
import { h, redraw, setChildren, sleep } from "./dom.js";
import { formatDuration, formatReadings, humanize, plainText } from "./format.js";
import { operationForm } from "./forms.js";
import { HolderLine } from "./holder.js";
import { deviceIcon } from "./icons.js";
import { plot } from "./plot.js";
import { Screen } from "./screen.js";
import { extendLiveSeries, fetchHistory, notifyChange, seriesOf, signalStrengths } from "./state.js";

/**
 * @import { FormattedReading } from "./format.js"
 * @import { Device, Series } from "./state.js"
 */

const EVENTS_INTERVAL_MS = 1000;
const PLOT_POINTS = 160;
const TIME_RANGES = [
  { since: "", label: "Live" },
  { since: "1h", label: "Hour" },
  { since: "24h", label: "Day" },
  { since: "7d", label: "Week" },
];

export class DetailPage {
  #closing = new AbortController();
  #head = h("div", "head");
  #tiles = h("div", "tiles");
  #rangeButtons = h("div", { className: "segments", role: "group", ariaLabel: "Span of time" });
  #plots = h("div", "plots");
  #plotsPanel = h(
    "section",
    { className: "panel", hidden: true },
    h("div", "heading", h("h2", {}, "Readings"), this.#rangeButtons),
    this.#plots,
  );
  #forms = h("section", "panel operations");
  #facts = h("dl", "panel facts");
  #holderLine = new HolderLine(() => this.#screen.stop());
  #screen;
  /** This is how far back the plots go. It is empty while they are live. */
  #since = "";
  /** A device counts as a sensor if all of its operations are reads. */
  #isSensor = false;
  /**
   * The device sends these readings by itself.
   * @type {Set<string>}
   */
  #reportedNames = new Set();
  /** @type {Map<string, Series>} */
  #history = new Map();
  /** @type {Device | undefined} */
  #device;

  /**
   * @param {string} id
   * @param {HTMLElement} container
   */
  constructor(id, container) {
    this.id = id;
    this.#screen = new Screen(id);
    this.#screen.element.hidden = true;
    const back = h("a", { href: "#", className: "back" }, "← All devices");
    const top = h("div", "top", this.#head, this.#holderLine.element);
    setChildren(container, back, top, this.#tiles, this.#screen.element, this.#plotsPanel, this.#forms, this.#facts);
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

  /** @param {Device | null} device null if the gateway does not have it */
  update(device) {
    const previous = this.#device;
    if (!device) {
      if (previous) {
        this.#device = { ...previous, is_gone: true };
      } else {
        redraw(this.#head, [], () => [h("h1", {}, "This device is not here")]);
      }
      return;
    }
    this.#device = device;
    extendLiveSeries(device);
    if (device.serial !== previous?.serial) this.#loadOperations();
    if (!previous) {
      this.#followEvents();
      if (device.has_history) this.#selectRange("24h");
    }
  }

  draw() {
    const device = this.#device;
    if (!device) return;
    const { id, name, type, summary } = device;
    redraw(this.#head, [name, type, summary], () => [
      deviceIcon(type),
      h("div", {}, h("h1", {}, name || plainText(id)), h("p", "quiet", summary)),
    ]);
    this.#holderLine.draw(device);
    this.#screen.element.hidden = !device.has_screen;

    const readings = formatReadings(device.values);
    this.#drawTiles(readings, device.read_error);
    this.#drawPlots(device, readings);
    this.#drawRangeButtons(device);
    this.#drawFacts(device);
  }

  /**
   * @param {FormattedReading[]} readings
   * @param {string | null} readError
   */
  #drawTiles(readings, readError) {
    redraw(this.#tiles, [readings, readError], () => {
      const tiles = readings.map(({ name, text, caveat }) => {
        const tile = h("p", "panel tile", h("span", "quiet word", humanize(name)), h("span", "big", text));
        if (caveat) tile.append(h("span", "quiet", caveat));
        return tile;
      });
      if (readError) tiles.push(h("p", "panel tile bad", plainText(readError, 600)));
      return tiles;
    });
  }

  /**
   * @param {Device} device
   * @param {FormattedReading[]} readings whose order the plots take
   */
  #drawPlots(device, readings) {
    // A line between two reads of a lamp's level would show a fade that never happened.
    const measured = [...seriesOf(this.id).live].filter(([name]) => this.#isSensor || this.#reportedNames.has(name));
    const available = this.#since ? [...this.#history] : measured;
    const plotted = available.filter(([, { points }]) => points.length > 1);
    const order = readings.map(({ name }) => name);
    plotted.sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));

    this.#plotsPanel.hidden = plotted.length === 0 && !device.has_history;
    const latestPoints = plotted.map(([name, { points }]) => [name, points.length, points.at(-1)]);
    redraw(this.#plots, [this.#since, latestPoints], () => {
      if (plotted.length === 0) return [h("p", "empty", "Nothing to plot yet.")];
      return plotted.map(([name, series]) => plot(name, series));
    });
  }

  /** @param {Device} device */
  #drawRangeButtons(device) {
    const ranges = device.has_history ? TIME_RANGES : [];
    redraw(this.#rangeButtons, [device.has_history], () =>
      ranges.map(({ since, label }) =>
        h("button", { type: "button", value: since, onclick: () => this.#selectRange(since) }, label),
      ),
    );
    for (const choice of this.#rangeButtons.querySelectorAll("button")) {
      choice.ariaPressed = String(choice.value === this.#since);
    }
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
      State: device.state,
      Signal: rssi === undefined ? "" : `${rssi} dBm`,
      "Last heard": device.control ? `${formatDuration(device.last_seen_age_sec)} ago` : "",
      Fault: device.fault,
    }).filter(([, value]) => value);
    redraw(this.#facts, facts, () => facts.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]));
  }

  async #loadOperations() {
    const reply = await post("operations", { device: this.id }, this.#closing.signal);
    /** @type {import("./forms.js").Operation[]} */
    const operations = reply.operations ?? [];
    const controls = operations.filter((operation) => !operation.read_only);
    const reads = operations.filter((operation) => operation.read_only);
    this.#isSensor = reads.length > 0 && controls.length === 0;
    this.#screen.actions = operations.map(({ name }) => name);
    redraw(this.#forms, reply, () => {
      if (operations.length === 0) {
        return [h("p", "empty", reply.ok ? "It offers no operation." : plainText(reply.error))];
      }
      return [...controls, ...reads].map((operation) => operationForm(this.id, operation));
    });
  }

  /** @param {string} since */
  async #selectRange(since) {
    this.#since = since;
    const history = since ? await fetchHistory(this.id, since, PLOT_POINTS) : new Map();
    // The person may have chosen another range meanwhile.
    if (this.#since === since) this.#history = history;
    notifyChange();
  }

  /** Waits for the device's events until the page is closed, since a LAN device sends them only to a listener. */
  async #followEvents() {
    const { signal } = this.#closing;
    let cursor = "0";
    while (!signal.aborted) {
      if (!document.hidden) {
        const reply = await post("events", { device: this.id, cursor }, signal);
        cursor = reply.cursor ?? cursor;
        for (const event of reply.events ?? []) {
          for (const name of Object.keys(event.readings ?? {})) this.#reportedNames.add(name);
        }
      }
      await sleep(EVENTS_INTERVAL_MS);
    }
  }
}
