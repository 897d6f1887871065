// The button that pauses agents and resumes them.

import { post } from "./api.js";
import { byId, toast, write } from "./dom.js";

/** A press that comes this soon after the pause, or after another such press, was still meant to pause. */
const SETTLE_MS = 2000;

const button = byId("pause");
let isPaused = false;
let isPausing = false;
let settling = 0;

/** @param {() => void} lookAgain */
export function start(lookAgain) {
  button.onclick = async (click) => {
    if (button.ariaDisabled === "true") return settle();
    // The second click of a double click on Resume.
    if (click.detail > 1) return;
    const paused = !isPaused;
    isPausing = paused;
    draw();
    const reply = await post("pause", { paused });
    isPausing = false;
    if (reply.ok) {
      take(paused);
    } else {
      toast(reply.error ?? "", false);
      draw();
    }
    lookAgain();
  };
  take(false);
}

/** @param {boolean} paused what the gateway says */
export function take(paused) {
  if (paused && !isPaused) settle();
  if (!paused) button.ariaDisabled = null;
  isPaused = paused;
  document.body.classList.toggle("paused", paused);
  write(byId("standing"), paused ? "Agents are paused" : "Agents can control devices");
  draw();
}

function draw() {
  if (isPaused) write(button, "Resume agents");
  else write(button, isPausing ? "Pausing…" : "Pause agents");
}

/** Keeps Resume from acting for a while. The button is not disabled, which would cost it the focus. */
function settle() {
  button.ariaDisabled = "true";
  clearTimeout(settling);
  settling = setTimeout(() => (button.ariaDisabled = null), SETTLE_MS);
}
