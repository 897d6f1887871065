// The line that says whether a device answers, who holds it and for how long.

import { actorLabel, shortActorLabel } from "./agents.js";
import { post, showOutcome } from "./api.js";
import { button, h, redraw, setText } from "./dom.js";
import { formatCountdown, formatDuration } from "./format.js";

/** @import { Device, Need } from "./state.js" */

/** @type {Record<Need, string>} */
const NEEDS = {
  conflict: "Two devices claim this id",
  key: "Needs its key",
  wrong_key: "Its key does not fit",
  never_heard: "Never heard",
  radio_down: "Its radio is down",
  missing: "Missing",
  not_answering: "Not answering",
  alarm: "Alarm",
  silent: "Silent",
  low_battery: "Low battery",
};

export class HolderLine {
  #text = h("span");
  #timeLeft = h("span", "time-left");
  #action = h("span");
  element = h("div", "holder", this.#text, this.#timeLeft, this.#action);

  /** @param {() => void} [beforeRelease] */
  constructor(beforeRelease) {
    this.beforeRelease = beforeRelease;
  }

  /** @param {Device} device */
  draw(device) {
    const { className, text, title, timeLeft = "" } = statusOf(device);
    this.element.className = `holder ${className}`;
    this.#text.title = title ?? device.fault ?? "";
    setText(this.#text, text);
    setText(this.#timeLeft, timeLeft);

    const release = () => {
      this.beforeRelease?.();
      return showOutcome(`${device.name}, release`, post("release", { device: device.id }));
    };
    const canRelease = device.held_by !== null && !device.is_gone;
    redraw(this.#action, [canRelease], () => (canRelease ? [button("Release", release, { className: "plain" })] : []));
  }
}

/**
 * @param {Device} device
 * @returns {{ className: string, text: string, title?: string, timeLeft?: string }}
 */
function statusOf(device) {
  if (device.need === "missing") return { className: "bad", text: NEEDS.missing };
  if (device.is_gone) return { className: "off", text: "Has left or is hidden" };
  if (device.need === "not_answering") {
    const lastHeard = formatDuration(device.last_seen_age_sec);
    return { className: "bad", text: `${NEEDS.not_answering}, last heard ${lastHeard} ago` };
  }
  const isExclusive = device.occupancy === "exclusive";
  if (device.need && !(device.held_by && isExclusive)) return { className: "bad", text: NEEDS[device.need] };

  const reportedHolder = device.holder_is_viewer ? null : device.holder;
  const holder = device.held_by ?? reportedHolder;
  if (!holder) return { className: "free", text: isExclusive ? "Free" : "Online" };
  const title = actorLabel(holder);
  if (!isExclusive) return { className: "free", text: `Last command: ${shortActorLabel(holder)}`, title };
  const timeLeft = device.time_left ? formatCountdown(device.time_left) : "";
  const text = `Held by ${shortActorLabel(holder)}`;
  if (device.need) return { className: "bad", text: `${NEEDS[device.need]} · ${text}`, title, timeLeft };
  return { className: "held", text, title, timeLeft };
}
