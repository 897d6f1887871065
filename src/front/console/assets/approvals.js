// Calls that wait for the person's yes or no.

import { actorLabel } from "./agents.js";
import { post, showOutcome } from "./api.js";
import { button, byId, h, setText } from "./dom.js";
import { formatCountdown } from "./format.js";

/**
 * @import { Actor } from "./state.js"
 * @typedef {{ id: number, asker: Actor | null, text: string, time_left: number }} Question
 */

/** Approve is disabled for this long after the list changes. A click on its way may have been meant for another. */
const APPROVE_DELAY_MS = 800;

/** @type {Map<number, { element: HTMLElement, timeLeft: HTMLElement, approveButton: HTMLButtonElement }>} */
const panels = new Map();
let enableTimer = 0;

export function start() {
  byId("to-approvals").onclick = () => byId("approvals").focus();
}

/** @param {Question[]} questions */
export function update(questions) {
  let isChanged = false;
  for (const [id, panel] of panels) {
    if (!questions.some((question) => question.id === id)) {
      panel.element.remove();
      panels.delete(id);
      isChanged = true;
    }
  }
  for (const question of questions) {
    let panel = panels.get(question.id);
    if (!panel) {
      panel = createPanel(question);
      panels.set(question.id, panel);
      byId("approvals").append(panel.element);
      isChanged = true;
    }
    setText(panel.timeLeft, `${formatCountdown(question.time_left)} left`);
  }
  byId("approvals-count").hidden = questions.length < 2;
  setText(byId("approvals-count"), `${questions.length} calls are waiting for your approval`);
  byId("to-approvals").hidden = questions.length === 0;
  if (isChanged) {
    setApproveEnabled(false);
    clearTimeout(enableTimer);
    enableTimer = setTimeout(() => setApproveEnabled(true), APPROVE_DELAY_MS);
  }
}

/** Removes every question. One that the page can no longer follow must not be approved. */
export function clear() {
  update([]);
}

/** @param {boolean} isEnabled */
function setApproveEnabled(isEnabled) {
  for (const { approveButton } of panels.values()) {
    approveButton.disabled = !isEnabled;
  }
}

/** @param {Question} question */
function createPanel({ id, asker, text }) {
  const approve = () => showOutcome("Approve", post("answer", { id, approve: true }));
  const refuse = () => showOutcome("Refuse", post("answer", { id, approve: false }));
  const approveButton = button("Approve", approve, { className: "primary" });
  const timeLeft = h("span", { className: "quiet", ariaLive: "off" });
  const element = h(
    "article",
    "panel question",
    h("h2", {}, asker ? `Approval wanted by ${actorLabel(asker)}` : "Approval wanted"),
    h("pre", {}, text),
    h("div", "controls", approveButton, button("Refuse", refuse), timeLeft),
  );
  return { element, timeLeft, approveButton };
}
