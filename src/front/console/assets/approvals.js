// Calls that wait for the person's yes or no.

import { post, told } from "./api.js";
import { button, byId, h, write } from "./dom.js";
import { agent, countdown } from "./words.js";

/** @typedef {{ id: number, text: string, time_left: number }} Question */

/** A click that was on its way when the list changed may have been meant for something else. */
const SETTLE_MS = 800;

/** @type {Map<number, { element: HTMLElement, left: HTMLElement, approve: HTMLButtonElement }>} */
const shown = new Map();
let settling = 0;

/** @param {Question[]} questions */
export function take(questions) {
  const before = [...shown.keys()].join();
  for (const [id, { element }] of shown) {
    if (questions.some((question) => question.id === id)) continue;
    element.remove();
    shown.delete(id);
  }
  for (const question of questions) {
    write((shown.get(question.id) ?? add(question)).left, `${countdown(question.time_left)} left`);
  }
  if ([...shown.keys()].join() === before) return;
  const arm = (/** @type {boolean} */ isArmed) => shown.forEach(({ approve }) => (approve.disabled = !isArmed));
  arm(false);
  clearTimeout(settling);
  settling = setTimeout(() => arm(true), SETTLE_MS);
}

/** A question that cannot be followed any more must not be approved. */
export function clear() {
  take([]);
}

/** @param {Question} question */
function add({ id, text }) {
  const [first, ...calls] = text.split("\n");
  const answer = (/** @type {string} */ label, /** @type {boolean} */ approve) =>
    button(label, () => told(label, post("answer", { id, approve })), { className: approve ? "primary" : "" });
  const [approve, left] = [answer("Approve", true), h("span", { className: "quiet", ariaLive: "off" })];
  const title = h("h2", {}, `Approval wanted by ${agent(first.replace(/ asks to run:$/, ""))}`);
  const element = h(
    "article",
    "panel question",
    title,
    h("pre", {}, calls.join("\n")),
    h("div", "controls", approve, answer("Refuse", false), left),
  );
  const parts = { element, left, approve };
  shown.set(id, parts);
  byId("approvals").append(element);
  return parts;
}
