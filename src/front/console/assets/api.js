// Requests to the gateway.

import { sleep, toast } from "./dom.js";
import { plainText } from "./format.js";

/** @typedef {{ ok: boolean, code?: string, error?: string } & Record<string, any>} Reply */

// The key is kept in local storage. Unlike a cookie, that belongs to one port and is sent only when we send it.
const STORAGE_NAME = "bmahs-console-key";

/** The page asks this often for the answer to a slow request. */
const POLL_INTERVAL_MS = 250;

/** The latest view has said this of the gateway. `now` is the time of that view, by the gateway's clock. */
export const gateway = { id: "", operatorId: "", hasBluetooth: false, now: 0 };

/** Fires `change` when the gateway refuses the key, or this tab signs out, or another signs in or out. */
export const keyChanges = new EventTarget();
addEventListener("storage", ({ key }) => {
  if (key === STORAGE_NAME || key === null) keyChanges.dispatchEvent(new Event("change"));
});

export function isSignedIn() {
  return localStorage.getItem(STORAGE_NAME) !== null;
}

/** @param {string} secret a link's code or an operator's token */
export async function signIn(secret) {
  const reply = await post("sign-in", {}, undefined, encodeURIComponent(secret.trim()));
  if (reply.ok) localStorage.setItem(STORAGE_NAME, reply.key);
  return reply;
}

export async function signOut() {
  const reply = await post("sign-out", {});
  // The key stays valid until the gateway has heard this, so the page must not look signed out before.
  if (reply.ok) {
    forgetKey();
  } else {
    toast("You are still signed in, because the gateway did not answer.", false);
  }
}

/**
 * Sends a request and returns its reply, in which a picture is `image`. It never throws.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @param {string} [secret] what to send in place of the key
 * @returns {Promise<Reply>}
 */
export async function post(route, body, signal, secret) {
  try {
    let response = await send(route, body, signal, secret);
    // The gateway gives a slow request a ticket, so that it keeps none of the browser's six connections from the pause.
    while (response.status === 202) {
      const { ticket } = await response.json();
      await sleep(POLL_INTERVAL_MS);
      response = await send("result", { ticket }, signal);
    }
    if (response.headers.get("content-type") === "image/jpeg") {
      return { ok: true, image: await response.blob() };
    }
    return await response.json();
  } catch {
    return { ok: false, code: "outcome-unknown", error: "The gateway did not answer, so the outcome is not known." };
  }
}

/**
 * Makes a read that the page needs, and that the person did not ask for.
 * @param {string} device
 * @param {string} action
 * @param {Record<string, string>} [args]
 */
export function read(device, action, args = {}) {
  return post("call", { device, action, args });
}

/**
 * Makes a call that the person asked for.
 * @param {string} device
 * @param {string} action
 * @param {Record<string, string>} [args]
 */
export function call(device, action, args = {}) {
  return post("call", { device, action, args, ...markOfPress() });
}

/** Returns the fields by which the gateway knows a request that the browser repeats, or that comes too late. */
export function markOfPress() {
  return { once: crypto.getRandomValues(new Uint32Array(4)).join("-"), view_time: gateway.now };
}

/**
 * Waits for a request, and tells the person how it ended.
 * @param {string} label
 * @param {Promise<Reply>} request
 */
export async function showOutcome(label, request) {
  const reply = await request;
  toast(`${label}: ${reply.ok ? "done" : explainFailure(reply)}`, reply.ok);
  return reply;
}

/**
 * Returns why a request failed. Some of the gateway's messages are written for a model, and are replaced.
 * @param {Reply} reply
 */
export function explainFailure({ code, reason, error }) {
  if (reason === "approval") return "It was not approved, so nothing was sent.";
  if (code === "occupied") return "Someone else holds the device. Press Release if it is offered, or wait.";
  return plainText(error, 1000);
}

/**
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @param {string} [secret] what to send in place of the key
 */
async function send(route, body, signal, secret) {
  const key = localStorage.getItem(STORAGE_NAME);
  const headers = {
    authorization: `Bearer ${secret ?? key}`,
    "content-type": "application/json",
    prefer: "respond-async",
  };
  const response = await fetch(`/console/${route}`, { method: "POST", headers, body: JSON.stringify(body), signal });
  const isKeyRefused = response.status === 401 && secret === undefined;
  // Another tab may have stored a new key meanwhile.
  if (isKeyRefused && key === localStorage.getItem(STORAGE_NAME)) forgetKey();
  return response;
}

function forgetKey() {
  localStorage.removeItem(STORAGE_NAME);
  keyChanges.dispatchEvent(new Event("change"));
}
