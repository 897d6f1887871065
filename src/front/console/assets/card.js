// One device at a glance. A card's elements last as long as it does, so that focus and a dragged slider survive.

import { call, showOutcome } from "./api.js";
import { button, h, redraw, setText } from "./dom.js";
import { formatAmount, formatDuration, formatReadings, humanize, plainText } from "./format.js";
import { HolderLine } from "./holder.js";
import { deviceIcon, signalBars } from "./icons.js";
import { sparkline } from "./plot.js";
import { slider } from "./slider.js";
import { markStale, notifyChange, signalStrengths, stateOf } from "./state.js";

/**
 * @import { FormattedReading } from "./format.js"
 * @import { Arg, Device, DeviceState, QuickAction } from "./state.js"
 */

/** A reading that is older than this says its age. */
const FRESH_SECONDS = 60;

export class Card {
  #head = h("div", "head");
  #signal = h("span", "signal");
  #values = h("div", "values");
  #spark = h("div", "spark");
  #controls = h("div", "controls");
  #holderLine = new HolderLine();
  /**
   * Moves the card's slider to the device's state, if the card has one.
   * @type {((state: DeviceState) => void) | undefined}
   */
  #syncSlider;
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
    const state = stateOf(device.id);
    const readings = formatReadings(state.readings, device.source === "ble");
    this.#drawHead();
    this.#drawValues(state, readings);
    this.#drawSparkline(state, readings.at(0));

    const quickActions = device.is_gone ? [] : (device.quick ?? []);
    redraw(this.#controls, [device.quick, device.is_gone], () => this.#createControls(quickActions));
    this.#syncSlider?.(state);
    this.#holderLine.draw(device);

    const isOn = ["on", "power"].some((name) => state.readings.get(name)?.value === true);
    this.element.classList.toggle("lit", isOn);
    this.element.classList.toggle("away", Boolean(device.is_gone) || !device.online);
  }

  #drawHead() {
    const { id, name, type, room } = this.device;
    redraw(this.#head, [name, type, room], () => {
      const href = `#device=${encodeURIComponent(id)}`;
      const link = h("a", { href, title: `${name} (${plainText(id)})` }, name || plainText(id));
      const subtitle = h("p", "quiet", `${room ?? humanize(type)} · ${plainText(id)}`);
      return [deviceIcon(type), h("div", {}, h("h2", {}, link), subtitle)];
    });
    const rssi = signalStrengths.get(id);
    redraw(this.#signal, [rssi], () => (rssi === undefined ? [] : [signalBars(rssi)]));
  }

  /**
   * Shows the first reading large and the others small, or the device's summary if it has none.
   * @param {DeviceState} state
   * @param {FormattedReading[]} readings
   */
  #drawValues(state, readings) {
    const { summary } = this.device;
    const [first, ...others] = readings;
    if (!first) {
      redraw(this.#values, [summary], () => [h("p", "quiet summary", summary)]);
      return;
    }
    const otherTexts = others.map(({ label, text }) => `${label} ${text}`.trim());
    const details = [freshnessNote(state, first.name), ...otherTexts].filter(Boolean).join(" · ");
    redraw(this.#values, [first, details], () => [
      h("p", "big", first.text, h("span", "quiet", first.label)),
      h("p", "quiet", details),
    ]);
  }

  /**
   * @param {DeviceState} state
   * @param {FormattedReading | undefined} reading
   */
  #drawSparkline(state, reading) {
    const series = reading && (state.daySeries.get(reading.name) ?? state.liveSeries.get(reading.name));
    if (series && series.points.length > 2) {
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
    let hasUnsentValue = false;

    input.onpointerdown = () => {
      labelBeforeTouch = label.textContent ?? "";
    };
    input.oninput = () => {
      isDragging = true;
      setText(label, formatAmount(input.valueAsNumber, arg.unit));
    };
    input.onblur = () => {
      isDragging = false;
    };
    input.addEventListener("undo", () => {
      isDragging = false;
      setText(label, labelBeforeTouch);
    });
    // Arrow keys change it many times a second. One call runs at a time, and the next takes the latest value.
    input.onchange = async () => {
      isDragging = false;
      hasUnsentValue = true;
      if (isSending) return;
      isSending = true;
      while (hasUnsentValue) {
        hasUnsentValue = false;
        const reply = await this.#run(name, { [arg.name]: input.value });
        if (!reply.ok) break;
      }
      isSending = false;
    };

    this.#syncSlider = ({ readings, isStale }) => {
      if (isDragging || isSending || isStale) return;
      const reading = readings.get(arg.name) ?? readings.get(name.replace(/^set_/, ""));
      if (typeof reading?.value === "number") {
        input.valueAsNumber = reading.value;
        setText(label, formatAmount(reading.value, arg.unit));
      } else {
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
    const { id, name } = this.device;
    const label = [`${name},`, humanize(action), ...Object.values(args)].join(" ");
    const reply = await showOutcome(label, call(id, action, args));
    markStale(id);
    notifyChange();
    return reply;
  }
}

/**
 * Returns a warning that a reading may be out of date, or an empty text if it is fresh.
 * @param {DeviceState} state
 * @param {string} name
 */
function freshnessNote(state, name) {
  if (state.readError) return "could not be read";
  const measuredAt = state.readings.get(name)?.time ?? 0;
  const ageSeconds = (Date.now() - measuredAt) / 1000;
  return ageSeconds > FRESH_SECONDS ? `${formatDuration(ageSeconds)} ago` : "";
}
