// One device at a glance. A card's elements last as long as it does, so that focus and a dragged slider survive.

import { call, showOutcome } from "./api.js";
import { button, cutInMiddle, h, redraw, setText } from "./dom.js";
import { formatAmount, formatReadings, humanize, plainText } from "./format.js";
import { HolderLine } from "./holder.js";
import { deviceIcon, signalBars } from "./icons.js";
import { sparkline } from "./plot.js";
import { slider } from "./slider.js";
import { loadDaySeries, notifyOutdated, seriesOf, signalStrengths } from "./state.js";

/**
 * @import { FormattedReading } from "./format.js"
 * @import { Arg, Device, QuickAction } from "./state.js"
 */

/** A released slider reports its value within this time, if it has changed. */
const CHANGE_DELAY_MS = 200;

export class Card {
  #head = h("div", "head");
  #signal = h("span", "signal");
  #values = h("div", "values");
  #spark = h("div", "spark");
  #controls = h("div", "controls");
  #holderLine = new HolderLine();
  /**
   * Moves the card's slider to the device's state, if the card has one.
   * @type {(() => void) | undefined}
   */
  #syncSlider;
  /**
   * This is the view of the device from before the card's last call.
   * @type {Device | undefined}
   */
  #outdatedDevice;
  /** The slider has been moved since its last call began. A press of a button takes that back, since it came later. */
  #hasUnsentValue = false;
  isVisible = false;

  /** @param {Device} device */
  constructor(device) {
    this.device = device;
    const top = h("div", "top", this.#head, this.#signal);
    const middle = h("div", "middle", this.#values, this.#spark);
    this.element = h("article", "card panel", top, middle, this.#controls, this.#holderLine.element);
    this.element.dataset.id = device.id;
  }

  draw() {
    const { device } = this;
    const readings = formatReadings(device.values);
    this.#drawHead();
    this.#drawValues(readings);
    this.#drawSparkline(readings.at(0));

    const quickActions = device.is_gone ? [] : (device.quick ?? []);
    redraw(this.#controls, [device.quick, device.is_gone], () => this.#createControls(quickActions));
    this.#syncSlider?.();
    this.#holderLine.draw(device);

    const isOn = device.values.some(({ name, value }) => ["on", "power"].includes(name) && value === true);
    this.element.classList.toggle("lit", isOn);
    this.element.classList.toggle("away", Boolean(device.is_gone) || !device.online);
  }

  #drawHead() {
    const { id, name, type, room } = this.device;
    redraw(this.#head, [name, type, room], () => {
      const href = `#device=${encodeURIComponent(id)}`;
      const link = h("a", { href, title: `${name} (${plainText(id)})` }, cutInMiddle(name || plainText(id)));
      const subtitle = h("p", "quiet", cutInMiddle([room ?? humanize(type), plainText(id)].filter(Boolean).join(" · ")));
      return [deviceIcon(type), h("div", {}, h("h3", {}, link), subtitle)];
    });
    const rssi = signalStrengths.get(id);
    redraw(this.#signal, [rssi], () => (rssi === undefined ? [] : [signalBars(rssi)]));
  }

  /**
   * Shows the first reading large and the others small, or the device's summary if it has none.
   * @param {FormattedReading[]} readings
   */
  #drawValues(readings) {
    const { summary, read_error, is_being_read, is_gone } = this.device;
    const [first, ...others] = readings;
    if (!first) {
      const text = is_being_read && !read_error ? "Reading…" : summary;
      redraw(this.#values, [text], () => [h("p", "quiet summary", text)]);
      return;
    }
    const notes = [is_gone ? "before it left" : "", read_error ? "could not be read" : "", first.caveat];
    for (const { label, text, caveat } of others) {
      const ownCaveat = caveat && caveat !== first.caveat ? `(${caveat})` : "";
      notes.push(`${label} ${text} ${ownCaveat}`.trim());
    }
    const details = notes.filter(Boolean).join(" · ");
    const age = first.caveat ? "" : first.age;
    redraw(this.#values, [first, age, details], () => [
      h("div", "first", h("p", "big", first.text), h("p", "quiet label", first.label), h("span", "quiet age", age)),
      h("p", "quiet", details),
    ]);
  }

  /** @param {FormattedReading | undefined} reading */
  #drawSparkline(reading) {
    const { id, values, quick } = this.device;
    const isNumber = values.some(({ name, value }) => name === reading?.name && typeof value === "number");
    // A card with controls has no room for it.
    if (isNumber && this.isVisible && !quick?.length) loadDaySeries(id);
    const { day, live } = seriesOf(id);
    const candidates = reading ? [day?.get(reading.name), live.get(reading.name)] : [];
    const series = candidates.find((candidate) => candidate && candidate.points.length > 2);
    if (series) {
      redraw(this.#spark, [series.points.length, series.points.at(-1)], () => [sparkline(series)]);
    } else {
      redraw(this.#spark, [], () => []);
    }
  }

  /**
   * Returns three buttons at most, or two and a slider.
   * @param {QuickAction[]} actions
   */
  #createControls(actions) {
    this.#syncSlider = undefined;
    const sliderAction = actions.find(({ arg }) => arg);
    const buttonActions = actions.filter(({ arg }) => !arg).slice(0, sliderAction ? 2 : 3);
    /** @type {HTMLElement[]} */
    const controls = buttonActions.map(({ name, description }) =>
      button(humanize(name), () => this.#run(name), { className: "word", title: description }),
    );
    if (sliderAction?.arg) controls.push(this.#createSlider(sliderAction, sliderAction.arg));
    return controls;
  }

  /**
   * @param {QuickAction} action
   * @param {Arg} arg
   */
  #createSlider({ name, description }, arg) {
    const input = slider(arg, `${this.device.name}: ${humanize(name)}`);
    const label = h("span", "amount");
    let labelBeforeTouch = "";
    let isDragging = false;
    let isSending = false;

    // A step from a place that the device never had would send anything but a step.
    input.onkeydown = (event) => {
      const isStep = /^(Arrow|Page)/.test(event.key);
      if (isStep && input.classList.contains("unknown")) event.preventDefault();
    };
    input.onpointerdown = () => {
      labelBeforeTouch = label.textContent ?? "";
    };
    input.oninput = () => {
      isDragging = true;
      input.classList.remove("unknown");
      setText(label, formatAmount(input.valueAsNumber, arg.unit));
    };
    const endDrag = () => {
      isDragging = false;
    };
    input.onblur = endDrag;
    // A thumb that is dragged back to where it was reports no change.
    input.onpointerup = () => setTimeout(endDrag, CHANGE_DELAY_MS);
    input.addEventListener("undo", () => {
      isDragging = false;
      setText(label, labelBeforeTouch);
    });
    // Arrow keys change it many times a second. One call runs at a time, and the next takes the latest value.
    input.onchange = async () => {
      isDragging = false;
      this.#hasUnsentValue = true;
      if (isSending) return;
      isSending = true;
      while (this.#hasUnsentValue) {
        const reply = await this.#run(name, { [arg.name]: input.value });
        if (!reply.ok) break;
      }
      isSending = false;
    };

    this.#syncSlider = () => {
      const { values, is_being_read } = this.device;
      const named = (/** @type {string} */ wanted) => values.find((candidate) => candidate.name === wanted);
      const reading = named(arg.name) ?? named(name.replace(/^set_/, ""));
      const isAboutToChange = this.device === this.#outdatedDevice || (reading?.doubtful && is_being_read);
      if (isDragging || isSending || isAboutToChange) return;
      input.classList.toggle("unknown", typeof reading?.value !== "number");
      if (typeof reading?.value === "number") {
        input.valueAsNumber = reading.value;
        setText(label, formatAmount(reading.value, arg.unit));
      } else {
        input.value = input.min;
        setText(label, humanize(name));
      }
    };
    return h("div", { className: "range", title: description }, input, label);
  }

  /**
   * @param {string} action
   * @param {Record<string, string>} [args]
   */
  async #run(action, args = {}) {
    this.#hasUnsentValue = false;
    const { id, name } = this.device;
    const label = [`${name},`, humanize(action), ...Object.values(args)].join(" ");
    const reply = await showOutcome(label, call(id, action, args));
    this.#outdatedDevice = this.device;
    notifyOutdated();
    return reply;
  }
}
