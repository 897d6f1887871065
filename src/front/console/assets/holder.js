// The line that says whether a device answers, who holds it and for how long.

import { agentLabel } from "./agents.js";
import { post, showOutcome } from "./api.js";
import { button, h, redraw, setText } from "./dom.js";
import { formatCountdown, formatDuration } from "./format.js";

/** @import { Device } from "./state.js" */

export class HolderLine {
  #text = h("span");
  #action = h("span");
  element = h("div", "holder", this.#text, this.#action);

  /** @param {() => void} [beforeRelease] */
  constructor(beforeRelease) {
    this.beforeRelease = beforeRelease;
  }

  /** @param {Device} device */
  draw(device) {
    const { className, text } = statusOf(device);
    this.element.className = `holder ${className}`;
    this.#text.title = device.fault ?? "";
    setText(this.#text, text);

    const release = () => {
      this.beforeRelease?.();
      return showOutcome(`${device.name}, release`, post("release", { device: device.id }));
    };
    const canRelease = device.held_by !== null && !device.is_gone;
    redraw(this.#action, [canRelease], () => (canRelease ? [button("Release", release, { className: "plain" })] : []));
  }
}

/** @param {Device} device */
function statusOf(device) {
  if (device.is_gone) return { className: "off", text: "Has left" };
  if (device.need === "Not answering") {
    return { className: "bad", text: `Not answering, last heard ${formatDuration(device.last_seen_age_sec)} ago` };
  }
  if (device.need && !device.held_by) return { className: "bad", text: device.need };

  const reportedHolder = device.holder_is_viewer ? null : device.holder;
  const holder = device.held_by ?? reportedHolder;
  const isExclusive = device.occupancy === "exclusive";
  if (!holder) return { className: "free", text: isExclusive ? "Free" : "Online" };
  if (!isExclusive) return { className: "free", text: `Last used by ${agentLabel(holder)}` };
  const timeLeft = device.time_left ? ` · ${formatCountdown(device.time_left)} left` : "";
  return { className: "held", text: `Held by ${agentLabel(holder)}${timeLeft}` };
}
