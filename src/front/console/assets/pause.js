// The button that pauses agents and resumes them.

import { gateway, post } from "./api.js";
import { byId, h, redraw, setText, toast } from "./dom.js";

/** A press that comes this soon after the pause, or after another such press, was still meant to pause. */
const RESUME_DELAY_MS = 2000;

const button = byId("pause");
let isPaused = false;
let isPausing = false;
let resumeTimer = 0;

/** @param {() => void} pollNow */
export function start(pollNow) {
  button.onclick = async (click) => {
    if (button.ariaDisabled === "true") {
      delayResume();
      return;
    }
    // This is the second click of a double click on Resume, which must not pause again.
    if (click.detail > 1) return;
    const paused = !isPaused;
    isPausing = paused;
    draw();
    const reply = await post("pause", { paused, view_time: gateway.now });
    isPausing = false;
    if (reply.ok) {
      update(paused);
    } else {
      toast(reply.error ?? "", false);
      draw();
    }
    pollNow();
  };
  update(false);
}

/** @param {boolean} paused what the gateway says */
export function update(paused) {
  if (paused && !isPaused) delayResume();
  if (!paused) button.ariaDisabled = null;
  isPaused = paused;
  document.body.classList.toggle("paused", paused);
  setText(byId("standing"), paused ? "Agents are paused" : "Agents can control devices");
  draw();
}

function draw() {
  redraw(button, [isPaused, isPausing], () => {
    if (isPausing && !isPaused) return ["Pausing…"];
    return [isPaused ? "Resume" : "Pause", h("span", "wide", " agents")];
  });
  button.ariaLabel = isPaused ? "Resume agents" : "Pause agents";
}

/** Keeps Resume from acting for a while. The button is not disabled, which would cost it the focus. */
function delayResume() {
  button.ariaDisabled = "true";
  clearTimeout(resumeTimer);
  resumeTimer = setTimeout(() => {
    button.ariaDisabled = null;
  }, RESUME_DELAY_MS);
}
