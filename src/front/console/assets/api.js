// Talking to the gateway.

import { sleep, toast } from "./dom.js";

/** @typedef {{ ok: boolean, code?: string, error?: string } & Record<string, any>} Reply */

// Unlike a cookie, this belongs to one port and is sent only when we send it.
const KEY = "bmahs-console-key";

/** How often to ask for the answer to a slow request. */
const POLL_MS = 250;

/** Fires `change` when the gateway refuses the key, or this tab signs out, or another signs in or out. */
export const keyChanges = new EventTarget();
addEventListener("storage", ({ key }) => {
  if (key === KEY || key === null) keyChanges.dispatchEvent(new Event("change"));
});

export function isSignedIn() {
  return localStorage.getItem(KEY) !== null;
}

/** @param {string} secret a link's code or an operator's token */
export async function signIn(secret) {
  const reply = await post("sign-in", {}, undefined, encodeURIComponent(secret.trim()));
  if (reply.ok) localStorage.setItem(KEY, reply.key);
  return reply;
}

export async function signOut() {
  await post("sign-out", {});
  forget();
}

/**
 * Never throws. A picture comes back as `image`.
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @param {string} [secret] in place of the key
 * @returns {Promise<Reply>}
 */
export async function post(route, body, signal, secret) {
  try {
    let response = await send(route, body, signal, secret);
    // The gateway gives a slow request a ticket, so that it keeps none of the browser's six connections from the pause.
    while (response.status === 202) {
      const { ticket } = await response.json();
      await sleep(POLL_MS);
      response = await send("result", { ticket }, signal);
    }
    const isImage = response.headers.get("content-type") === "image/jpeg";
    return isImage ? { ok: true, image: await response.blob() } : await response.json();
  } catch {
    return { ok: false, code: "outcome-unknown", error: "The gateway did not answer, so the outcome is not known." };
  }
}

/**
 * A read that the page makes by itself.
 * @param {string} device
 * @param {string} action
 * @param {Record<string, string>} [args]
 */
export function read(device, action, args = {}) {
  return post("call", { device, action, args });
}

/**
 * A call that the person asked for.
 * @param {string} device
 * @param {string} action
 * @param {Record<string, string>} [args]
 */
export function call(device, action, args = {}) {
  return post("call", { device, action, args, once: crypto.getRandomValues(new Uint32Array(4)).join("-") });
}

/**
 * Tells the person how something ended.
 * @param {string} what
 * @param {Promise<Reply>} doing
 */
export async function told(what, doing) {
  const reply = await doing;
  toast(`${what}: ${reply.ok ? "done" : reply.error}`, reply.ok);
  return reply;
}

/**
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @param {string} [secret] in place of the key
 */
async function send(route, body, signal, secret) {
  const key = localStorage.getItem(KEY);
  const headers = {
    authorization: `Bearer ${secret ?? key}`,
    "content-type": "application/json",
    prefer: "respond-async",
  };
  const response = await fetch(`/console/${route}`, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.status === 401 && secret === undefined && key === localStorage.getItem(KEY)) forget();
  return response;
}

function forget() {
  localStorage.removeItem(KEY);
  keyChanges.dispatchEvent(new Event("change"));
}
