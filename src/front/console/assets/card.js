// One device at a glance. A card's elements last as long as it does, so that focus and a dragged slider survive.

import { call, post, told } from "./api.js";
import { button, h, redraw, write } from "./dom.js";
import { bars, icon } from "./icons.js";
import { line } from "./plot.js";
import { slider } from "./slider.js";
import { changed, doubt, isOnlooker, known, signals } from "./state.js";
import { agent, amount, countdown, phrases, plain, span, spoken } from "./words.js";

/** @import { Arg, Device, Known, Quick } from "./state.js" */

/** In seconds. An older reading says its age. */
const FRESH = 60;

export class Card {
  /** @type {((state: Known) => void)[]} */
  #followers = [];
  #head = h("div", "head");
  #signal = h("span", "signal");
  #values = h("div", "values");
  #spark = h("div", "spark");
  #controls = h("div", "controls");
  isInSight = false;

  /** @param {Device} device */
  constructor(device) {
    this.device = device;
    this.holder = new Holder();
    const [top, middle] = [h("div", "top", this.#head, this.#signal), h("div", "middle", this.#values, this.#spark)];
    this.element = h("article", "card panel", top, middle, this.#controls, this.holder.element);
    this.element.dataset.id = device.id;
  }

  draw() {
    const { device } = this;
    const { id, name, type, room, summary } = device;
    const state = known(id);
    redraw(this.#head, [name, type, room], () => {
      const link = h(
        "a",
        { href: `#device=${encodeURIComponent(id)}`, title: `${name} (${plain(id)})` },
        name || plain(id),
      );
      return [icon(type), h("div", {}, h("h2", {}, link), h("p", "quiet", `${room ?? spoken(type)} · ${plain(id)}`))];
    });
    const rssi = signals.get(id);
    redraw(this.#signal, [rssi], () => [rssi !== undefined && bars(rssi)]);

    const [first, ...rest] = phrases(state.readings, device.source === "ble");
    const age = first ? (Date.now() - (state.readings.get(first.name)?.time ?? 0)) / 1000 : 0;
    const others = rest.map(({ label, text }) => `${label} ${text}`.trim());
    const note = state.problem ? "could not be read" : age > FRESH ? `${span(age)} ago` : "";
    redraw(this.#values, [first, others, note, summary], () => [
      first && h("p", "big", first.text, h("span", "quiet", first.label)),
      h("p", first ? "quiet" : "quiet summary", first ? [note, ...others].filter(Boolean).join(" · ") : summary),
    ]);
    const series = first && (state.day.get(first.name) ?? state.live.get(first.name));
    const isLine = series && series.points.length > 2;
    redraw(this.#spark, isLine && [series.points.length, series.points.at(-1)], () => [isLine && line(series)]);

    redraw(this.#controls, [device.quick, device.is_gone], () =>
      this.#quick(device.is_gone ? [] : (device.quick ?? [])),
    );
    this.#followers.forEach((follow) => follow(state));
    this.holder.draw(device);
    this.element.classList.toggle(
      "lit",
      [state.readings.get("on"), state.readings.get("power")].some((it) => it?.value === true),
    );
    this.element.classList.toggle("away", Boolean(device.is_gone) || !device.online);
  }

  /** @param {Quick[]} operations */
  #quick(operations) {
    this.#followers = [];
    const ranged = operations.find(({ arg }) => arg);
    const buttons = operations.filter(({ arg }) => !arg).slice(0, ranged ? 2 : 3);
    return [
      ...buttons.map(({ name, description }) =>
        button(spoken(name), () => this.#run(name), { className: "word", title: description }),
      ),
      ranged?.arg && this.#range(ranged, ranged.arg),
    ];
  }

  /**
   * @param {Quick} operation
   * @param {Arg} arg
   */
  #range({ name, description }, arg) {
    const [input, shown] = [slider(arg, `${this.device.name}: ${spoken(name)}`), h("span", "amount")];
    let [isHeld, isSending, isNewer] = [false, false, false];
    input.oninput = () => {
      isHeld = true;
      write(shown, amount(input.valueAsNumber, arg.unit));
    };
    input.onblur = () => (isHeld = false);
    let before = "";
    input.onpointerdown = () => {
      before = shown.textContent ?? "";
    };
    input.addEventListener("undo", () => {
      isHeld = false;
      write(shown, before);
    });
    // Arrow keys change it many times a second. One call runs at a time, and the next takes the latest value.
    input.onchange = async () => {
      [isHeld, isNewer] = [false, true];
      if (isSending) return;
      isSending = true;
      while (isNewer) {
        isNewer = false;
        const { ok } = await this.#run(name, { [arg.name]: input.value });
        if (!ok) break;
      }
      isSending = false;
    };
    this.#followers.push(({ readings, isStale }) => {
      const value = (readings.get(arg.name) ?? readings.get(name.replace(/^set_/, "")))?.value;
      if (isHeld || isSending || isStale) return;
      if (typeof value === "number") input.valueAsNumber = value;
      write(shown, typeof value === "number" ? amount(value, arg.unit) : spoken(name));
    });
    return h("div", { className: "range", title: description }, input, shown);
  }

  /**
   * @param {string} action
   * @param {Record<string, string>} [args]
   */
  async #run(action, args = {}) {
    const { id, name } = this.device;
    const reply = await told([`${name},`, spoken(action), ...Object.values(args)].join(" "), call(id, action, args));
    doubt(id);
    changed();
    return reply;
  }
}

/** Whether a device answers, who has it and for how long. */
export class Holder {
  #text = h("span");
  #action = h("span");
  element = h("div", "holder", this.#text, this.#action);

  /** @param {() => void} [beforeRelease] */
  constructor(beforeRelease) {
    this.beforeRelease = beforeRelease;
  }

  /** @param {Device} device */
  draw(device) {
    const [mood, text] = standing(device);
    this.element.className = `holder ${mood}`;
    this.#text.title = device.fault ?? "";
    write(this.#text, text);
    const release = () => {
      this.beforeRelease?.();
      return told(`${device.name}, release`, post("release", { device: device.id }));
    };
    const isOurs = device.held_by !== null && !device.is_gone;
    redraw(this.#action, [isOurs], () => [isOurs && button("Release", release, { className: "plain" })]);
  }
}

/** @param {Device} device */
function standing({ is_gone, id_conflict, online, occupancy, holder, held_by, time_left, last_seen_age_sec }) {
  const who = held_by ?? (isOnlooker(holder) ? null : holder);
  if (is_gone) return ["off", "Has left"];
  if (id_conflict) return ["bad", "Two devices claim this id"];
  if (!online) return ["bad", `Not answering, last heard ${span(last_seen_age_sec)} ago`];
  if (who && occupancy === "exclusive") {
    return ["held", `Held by ${agent(who)}${time_left ? ` · ${countdown(time_left)} left` : ""}`];
  }
  return ["free", who ? `Last used by ${agent(who)}` : occupancy === "exclusive" ? "Free" : "Online"];
}
