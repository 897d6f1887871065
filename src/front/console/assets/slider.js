// A slider that a scrolling finger does not operate.

import { h } from "./dom.js";

/** @import { Arg } from "./state.js" */

/**
 * Creates a slider for a numeric argument.
 *
 * A browser moves the thumb as soon as a finger lands on the track, and reports a change even if the finger then
 * scrolls the page. This slider goes back instead, fires `undo`, and reports nothing more of that touch.
 * @param {Arg} arg
 * @param {string} label
 */
export function slider({ type, min = 0, max = 100 }, label) {
  // The step is a power of ten that gives the slider at least a hundred positions.
  const step = type === "int" ? 1 : 10 ** Math.floor(Math.log10((max - min || 1) / 100));
  // The value comes last, since the browser fits it to the limits and the step.
  const input = h("input", {
    type: "range",
    min: `${min}`,
    max: `${max}`,
    step: `${step}`,
    ariaLabel: label,
    value: `${min}`,
  });

  let valueBeforeTouch = input.value;
  let isScrolling = false;
  const endScroll = () => {
    isScrolling = false;
  };
  input.addEventListener("pointerdown", () => {
    valueBeforeTouch = input.value;
    isScrolling = false;
  });
  // The browser cancels the pointer when it takes the touch for a scroll or a pinch.
  input.addEventListener("pointercancel", () => {
    isScrolling = true;
    input.value = valueBeforeTouch;
    input.dispatchEvent(new Event("undo"));
  });
  // These listeners are the first, so they can keep an event from all others.
  for (const name of ["input", "change"]) {
    input.addEventListener(name, (event) => {
      if (!isScrolling) return;
      event.stopImmediatePropagation();
      input.value = valueBeforeTouch;
    });
  }
  // The touch's `change` comes after these events, in the same task.
  for (const name of ["touchend", "touchcancel"]) {
    input.addEventListener(name, () => setTimeout(endScroll));
  }
  input.addEventListener("keydown", endScroll);
  return input;
}
