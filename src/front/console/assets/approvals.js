// Calls that wait for the person's yes or no.

import { actorLabel } from "./agents.js";
import { post, showOutcome } from "./api.js";
import { button, byId, h, setText } from "./dom.js";
import { formatCountdown } from "./format.js";

/**
 * @import { Actor } from "./state.js"
 * @typedef {{ id: number, asker: Actor | null, text: string, time_left: number }} Question
 * @typedef {{ element: HTMLElement, controls: HTMLFieldSetElement, timeLeft: HTMLElement,
 *   approveButton: HTMLButtonElement }} Panel
 */

/** Approve is disabled for this long after the list changes. A click on its way may have been meant for another. */
const APPROVE_DELAY_MS = 800;
/** A question that has ended keeps its place for this long, so that a tap on its way does not hit the card beneath. */
const ENDED_MS = 2000;

/** @type {Map<number, Panel>} */
const panels = new Map();
let enableTimer = 0;

export function start() {
  byId("to-approvals").onclick = () => byId("approvals").focus();
}

/** @param {Question[]} questions */
export function update(questions) {
  for (const [id, panel] of panels) {
    if (!questions.some((question) => question.id === id)) {
      panels.delete(id);
      showAsEnded(panel);
    }
  }
  for (const question of questions) {
    let panel = panels.get(question.id);
    if (!panel) {
      panel = createPanel(question);
      panels.set(question.id, panel);
      byId("approvals").append(panel.element);
      noteMove();
    }
    setText(panel.timeLeft, `${formatCountdown(question.time_left)} left`);
  }
  const waiting = questions.length === 1 ? "1 call is waiting" : `${questions.length} calls are waiting`;
  setText(byId("approvals-count"), `${waiting} for your approval`);
  byId("to-approvals").hidden = questions.length === 0;
}

/** Ends every question. One that the page can no longer follow must not be approved. */
export function clear() {
  update([]);
}

/** @param {Panel} panel */
function showAsEnded({ element, controls, timeLeft }) {
  controls.disabled = true;
  element.classList.replace("question", "ended-question");
  element.ariaHidden = "true";
  setText(timeLeft, "Ended");
  setTimeout(() => {
    element.remove();
    noteMove();
  }, ENDED_MS);
}

/** Follows up the coming or going of a panel, by which the others have moved. */
function noteMove() {
  byId("approvals-count").hidden = byId("approvals").querySelectorAll("article").length < 2;
  setApproveEnabled(false);
  clearTimeout(enableTimer);
  enableTimer = setTimeout(() => setApproveEnabled(true), APPROVE_DELAY_MS);
}

/** @param {boolean} isEnabled */
function setApproveEnabled(isEnabled) {
  for (const { approveButton } of panels.values()) {
    approveButton.disabled = !isEnabled;
  }
}

/**
 * @param {Question} question
 * @returns {Panel}
 */
function createPanel({ id, asker, text }) {
  /** @param {boolean} approve */
  const answer = async (approve) => {
    controls.disabled = true;
    const reply = await showOutcome(approve ? "Approve" : "Refuse", post("answer", { id, approve }));
    if (!reply.ok && panels.get(id) === panel) controls.disabled = false;
  };
  const approveButton = button("Approve", () => answer(true), { className: "primary" });
  const refuseButton = button("Refuse", () => answer(false));
  const timeLeft = h("span", { className: "quiet", ariaLive: "off" });
  const controls = h("fieldset", "controls", approveButton, refuseButton, timeLeft);
  const title = h("h2", {}, asker ? `Approval wanted by ${actorLabel(asker)}` : "Approval wanted");
  const element = h("article", "panel question", title, h("pre", {}, text), controls);
  const panel = { element, controls, timeLeft, approveButton };
  return panel;
}
