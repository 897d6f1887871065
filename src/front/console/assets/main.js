// Signing in, choosing the section, and keeping the page in step with the gateway.

import * as activity from "./activity.js";
import { gateway, isSignedIn, keyChanges, post, signIn, signOut } from "./api.js";
import * as approvals from "./approvals.js";
import { DetailPage } from "./detail.js";
import * as devices from "./devices.js";
import { byId, setText, sleep } from "./dom.js";
import * as identify from "./identify.js";
import * as nearby from "./nearby.js";
import * as pause from "./pause.js";
import * as rules from "./rules.js";
import { stateChanges } from "./state.js";
import * as unlisted from "./unlisted.js";

// The gateway does the waiting between two polls, since a browser slows the timers of a hidden page.
const WAIT_MS = 400;
const HIDDEN_WAIT_MS = 3000;
/** A visible page also waits this long by itself, so that a stream of events does not keep it busy. */
const POLL_GAP_MS = 150;
const RETRY_DELAY_MS = 1000;
const POLL_TIMEOUT_MS = 10_000;
/** When the person comes back to the cards, values that are older than this are read again. */
const MAX_VALUE_AGE_MS = 5000;
/** Each of these has a link in the header. */
const SECTIONS = ["devices", "rules", "setup", "activity"];

/** @type {DetailPage | undefined} */
let detailPage;
let currentPoll = new AbortController();
let isPolling = false;
/** The list of devices was scrolled this far when the person left it. */
let listScroll = 0;
/**
 * The next view has the devices in sight read if their values are older than this.
 * @type {number | undefined}
 */
let maxAgeMs;

/** Asks the gateway for views, one after another, until the person is signed out. */
async function poll() {
  if (isPolling) return;
  isPolling = true;
  /** @type {{ cursor?: string, activity_cursor?: unknown }} */
  let cursors = {};
  let waitMs = 0;
  while (isSignedIn()) {
    currentPoll = new AbortController();
    const signal = AbortSignal.any([currentPoll.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
    const looking = { open: detailPage?.id, is_hidden: document.hidden, max_age_ms: maxAgeMs };
    const view = await post("view", { ...devices.query(), ...cursors, ...looking, wait_ms: waitMs }, signal);
    waitMs = 0;
    // The page has come to want something else, so this view is out of date.
    if (currentPoll.signal.aborted) continue;
    maxAgeMs = undefined;
    document.body.classList.toggle("lost", !view.ok);
    if (!view.ok) {
      const hasAnswered = view.code !== "outcome-unknown";
      setText(byId("standing"), hasAnswered ? "The gateway has a problem" : "No contact with the gateway");
      setText(byId("gateway-problem"), hasAnswered ? (view.error ?? "") : "");
      approvals.clear();
      await sleep(RETRY_DELAY_MS);
      continue;
    }
    update(view);
    activity.update(view, cursors.activity_cursor === undefined);
    cursors = { cursor: view.cursor, activity_cursor: view.activity_cursor };
    if (!document.hidden) await sleep(POLL_GAP_MS);
    if (!currentPoll.signal.aborted) waitMs = document.hidden ? HIDDEN_WAIT_MS : WAIT_MS;
  }
  isPolling = false;
  activity.clear();
  approvals.clear();
  document.title = "bmahs-mcp";
  // A tab that the browser had frozen has missed the event for a sign-out in another.
  route();
}

/** Gives up the poll that is under way, so that the next one starts at once. */
function pollNow() {
  currentPoll.abort();
}

/** Has the devices in sight read again, and sorts the cards anew. */
function refresh() {
  maxAgeMs = 0;
  devices.resetLayout();
  pollNow();
}

/** @param {import("./api.js").Reply} view */
function update(view) {
  gateway.id = view.gateway;
  gateway.operatorId = view.you;
  gateway.now = view.now;
  gateway.hasBluetooth = view.has_bluetooth;
  setText(byId("host"), view.is_demo ? "demo house" : view.host);
  setText(byId("gateway-problem"), "");
  byId("to-rules").classList.toggle("has-problem", Boolean(view.has_rule_problems));
  pause.update(view.paused);

  const waiting = view.approvals.length > 0 ? `(${view.approvals.length}) ` : "";
  const paused = view.paused ? "Paused · " : "";
  document.title = `${waiting}${paused}bmahs-mcp`;

  devices.update(view);
  detailPage?.update(view.open, view.settings);
  approvals.update(view.approvals);
  nearby.scanIfDue();
  rules.fetchIfDue();
  draw();
}

function draw() {
  devices.draw();
  detailPage?.draw();
}

/** Shows what the address asks for, or the sign-in form. */
async function route() {
  const { name, value } = parseFragment();
  if (name === "code") {
    history.replaceState(null, "", location.pathname);
    await submitSignIn(value);
    return;
  }
  byId("sign-in").hidden = isSignedIn();
  byId("app").hidden = !isSignedIn();
  detailPage?.close();
  detailPage = undefined;
  identify.stop();
  if (!isSignedIn()) {
    pollNow();
    byId("token").focus();
    return;
  }

  if (document.body.dataset.section === "devices") listScroll = scrollY;
  if (name === "device" || name === "settings") {
    showSection("detail");
    detailPage = new DetailPage(value, byId("detail"), name === "settings");
  } else {
    showSection(SECTIONS.includes(name) ? name : "devices");
  }
  maxAgeMs = MAX_VALUE_AGE_MS;
  pollNow();
  poll();
}

/** Returns the first parameter of the address's fragment, such as `#device=lamp` or `#rules`. */
function parseFragment() {
  const [first] = new URLSearchParams(location.hash.slice(1));
  return first ? { name: first[0], value: first[1] } : { name: "", value: "" };
}

/** @param {string} section */
function showSection(section) {
  document.body.dataset.section = section;
  // On a wide screen the activity stands beside the cards.
  const mainSection = section === "activity" ? "devices" : section;
  for (const id of ["devices", "detail", "rules", "setup"]) {
    byId(id).hidden = id !== mainSection;
  }
  const currentLink = section === "detail" ? "devices" : section;
  for (const link of SECTIONS) {
    byId(`to-${link}`).ariaCurrent = link === currentLink ? "page" : null;
  }
  if (section !== "detail") byId(`${section}-title`).focus({ preventScroll: true });
  scrollTo(0, section === "devices" ? listScroll : 0);

  if (section === "devices") devices.resetLayout();
  if (section === "rules") rules.resetLayout();
  if (section === "setup") {
    nearby.resetLayout();
    unlisted.load();
  }
}

/** @param {string} secret */
async function submitSignIn(secret) {
  const reply = await signIn(secret);
  setText(byId("sign-in-problem"), reply.ok ? "" : (reply.error ?? ""));
  await route();
}

byId("sign-in").onsubmit = (event) => {
  const token = /** @type {HTMLInputElement} */ (byId("token"));
  event.preventDefault();
  submitSignIn(token.value);
  token.value = "";
};
byId("sign-out").onclick = signOut;
byId("refresh").onclick = refresh;
document.addEventListener("visibilitychange", () => {
  if (document.hidden) {
    detailPage?.hide();
  } else {
    maxAgeMs = MAX_VALUE_AGE_MS;
    pollNow();
  }
});
history.scrollRestoration = "manual";
addEventListener("hashchange", route);
keyChanges.addEventListener("change", route);
stateChanges.addEventListener("change", draw);
stateChanges.addEventListener("outdated", pollNow);
stateChanges.addEventListener("refresh", refresh);
activity.start();
approvals.start();
devices.start(pollNow);
identify.start();
pause.start(pollNow);
route();
