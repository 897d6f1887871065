// Signing in, choosing the section, and keeping the page in step with the gateway.

import * as activity from "./activity.js";
import { isSignedIn, keyChanges, post, signIn, signOut } from "./api.js";
import * as approvals from "./approvals.js";
import { Detail } from "./detail.js";
import * as devices from "./devices.js";
import { byId, sleep, write } from "./dom.js";
import * as nearby from "./nearby.js";
import * as pause from "./pause.js";
import { changes, doubtOlderThan, gateway, hear, names } from "./state.js";

/** The gateway does the waiting, since a browser slows the timers of a page that is out of sight. */
const [WAIT_MS, HIDDEN_WAIT_MS] = [400, 3000];
const GAP_MS = 150;
const RETRY_MS = 1000;
/** A request that takes this long is taken for lost. */
const LOST_MS = 10_000;
/** On coming back to the cards, older states are read again. */
const STALE_MS = 5000;

/** @type {Detail | undefined} */
let detail;
let looking = new AbortController();
let isFollowing = false;

async function follow() {
  if (isFollowing) return;
  isFollowing = true;
  let [cursor, place, wait_ms] = [undefined, undefined, 0];
  while (isSignedIn()) {
    looking = new AbortController();
    const signal = AbortSignal.any([looking.signal, AbortSignal.timeout(LOST_MS)]);
    const view = await post("view", { ...devices.wanted(), open: detail?.id, cursor, place, wait_ms }, signal);
    wait_ms = 0;
    // What was asked for has changed since.
    if (looking.signal.aborted) continue;
    document.body.classList.toggle("lost", !view.ok);
    if (!view.ok) {
      write(byId("standing"), "No contact with the gateway");
      approvals.clear();
      await sleep(RETRY_MS);
      continue;
    }
    ({ cursor, place } = view);
    take(view);
    if (!document.hidden) await sleep(GAP_MS);
    if (!looking.signal.aborted) wait_ms = document.hidden ? HIDDEN_WAIT_MS : WAIT_MS;
  }
  isFollowing = false;
  activity.clear();
  approvals.clear();
  document.title = "bmahs-mcp";
  // A tab that the browser had frozen has missed the event for a sign-out in another.
  route();
}

/** @param {import("./api.js").Reply} view */
function take(view) {
  Object.assign(gateway, { id: view.gateway, you: view.you, hasBluetooth: view.has_bluetooth });
  write(byId("host"), view.is_demo ? "demo house" : view.host);
  pause.take(view.paused);
  document.title = `${view.approvals.length > 0 ? `(${view.approvals.length}) ` : ""}${view.paused ? "Paused · " : ""}bmahs-mcp`;
  devices.take(view);
  if (view.open) names.set(view.open.id, view.open.name);
  detail?.take(view.open);
  for (const happening of view.events) if (names.has(happening.device)) hear(happening);
  approvals.take(view.approvals);
  activity.take(view);
  nearby.look();
  draw();
}

function draw() {
  devices.draw();
  detail?.draw();
}

function lookAgain() {
  looking.abort();
}

async function route() {
  const [[named, rest] = ["", ""]] = new URLSearchParams(location.hash.slice(1));
  const section = ["code", "device", "nearby", "activity"].includes(named) ? named : "devices";
  if (section === "code") {
    history.replaceState(null, "", location.pathname);
    return enter(rest);
  }
  byId("sign-in").hidden = isSignedIn();
  byId("app").hidden = !isSignedIn();
  detail?.close();
  detail = undefined;
  if (!isSignedIn()) {
    lookAgain();
    return byId("token").focus();
  }

  document.body.dataset.section = section;
  byId("devices").hidden = section === "device" || section === "nearby";
  byId("detail").hidden = section !== "device";
  byId("nearby").hidden = section !== "nearby";
  for (const name of ["devices", "nearby", "activity"]) {
    byId(`to-${name}`).ariaCurrent = name.startsWith(section) ? "page" : null;
  }
  if (section === "device") detail = new Detail(rest, byId("detail"));
  else byId(`${section}-title`).focus({ preventScroll: true });
  if (section === "nearby") nearby.tidy();
  doubtOlderThan(STALE_MS);
  lookAgain();
  follow();
}

/** @param {string} secret */
async function enter(secret) {
  const reply = await signIn(secret);
  write(byId("sign-in-problem"), reply.ok ? "" : (reply.error ?? ""));
  await route();
}

byId("sign-in").onsubmit = (event) => {
  const token = /** @type {HTMLInputElement} */ (byId("token"));
  event.preventDefault();
  enter(token.value);
  token.value = "";
};
byId("sign-out").onclick = signOut;
byId("refresh").onclick = () => {
  doubtOlderThan(0);
  devices.tidy();
  lookAgain();
};
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return detail?.hide();
  doubtOlderThan(STALE_MS);
  lookAgain();
});
addEventListener("hashchange", route);
keyChanges.addEventListener("change", route);
changes.addEventListener("change", draw);
devices.start(lookAgain);
pause.start(lookAgain);
route();
