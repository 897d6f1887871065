// Making and changing elements. Text only ever becomes a text node.

/** @typedef {Node | string | false | null | undefined} Child */

/** This is the usual limit between the two clicks of a double click. A device on the LAN answers much sooner. */
const DOUBLE_CLICK_MS = 500;
/** A button that asks for a second press waits this long for it. */
const CONFIRM_TIMEOUT_MS = 6000;
/** A text that is too long for its line keeps this many of its last characters. */
const KEPT_ENDING = 10;
/** A toast of fewer characters than this is read at a glance. */
const SHORT_TOAST = 60;
const MAX_KEPT_FAILURES = 3;

/** @type {WeakMap<Element, string>} */
const lastInputs = new WeakMap();

/**
 * Creates an HTML element. A child that is false, null, undefined or empty is left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} [properties] its properties, or only its class
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  setChildren(element, ...children);
  return element;
}

/**
 * Creates an SVG element.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  setChildren(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => child || []));
}

/**
 * Sets an element's text. Unchanged text is left alone, so that a selection lasts and a screen reader does not
 * repeat it.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Gives an element the children that `draw` returns, unless it was last drawn from the same `inputs`.
 * @param {HTMLElement} element
 * @param {unknown} inputs
 * @param {() => Child[]} draw
 */
export function redraw(element, inputs, draw) {
  const key = JSON.stringify(inputs);
  if (lastInputs.get(element) !== key) setChildren(element, ...draw());
  lastInputs.set(element, key);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * Creates a button that takes no second press until `work` has ended, nor within a double click's time. It is not
 * disabled, which would cost it the focus.
 * @param {string} label
 * @param {() => Promise<unknown>} work
 * @param {Partial<HTMLButtonElement>} [properties]
 */
export function button(label, work, properties = {}) {
  const element = h("button", { type: "button", ...properties }, label);
  element.onclick = () => runUnlessBusy(element, work);
  ignoreRepeats(element);
  return element;
}

/**
 * Creates a button that shows `question` when it is pressed, and does its work only on a second press.
 * @param {string} label
 * @param {string} question
 * @param {() => Promise<unknown>} work
 */
export function confirmButton(label, question, work) {
  let timer = 0;
  const reset = () => {
    clearTimeout(timer);
    setText(element, label);
    element.classList.remove("asking");
  };
  const element = button(label, async () => {
    if (element.classList.contains("asking")) {
      reset();
      await work();
    } else {
      setText(element, question);
      element.classList.add("asking");
      timer = setTimeout(reset, CONFIRM_TIMEOUT_MS);
    }
  });
  return element;
}

/**
 * Creates a line of text that is cut in the middle if need be, since like names often differ only at the end.
 * @param {string} text
 */
export function cutInMiddle(text) {
  const characters = [...text];
  if (characters.length <= 2 * KEPT_ENDING) return h("span", "cut", h("span", {}, text));
  const start = characters.slice(0, -KEPT_ENDING).join("");
  const end = characters.slice(-KEPT_ENDING).join("");
  return h("span", "cut", h("span", {}, start), h("span", "ending", end));
}

/**
 * Runs `work` and marks `element` as busy meanwhile. It does nothing if the element is busy already.
 * @param {HTMLElement} element
 * @param {() => Promise<unknown>} work
 */
export async function runUnlessBusy(element, work) {
  if (element.ariaBusy === "true") return;
  element.ariaBusy = "true";
  try {
    await Promise.all([work(), sleep(DOUBLE_CLICK_MS)]);
  } finally {
    element.ariaBusy = "false";
  }
}

/**
 * Makes a slow double click, or an Enter key that is held down, count as one press of the buttons in `element`.
 * @param {HTMLElement} element
 */
export function ignoreRepeats(element) {
  const onClick = (/** @type {MouseEvent} */ click) => {
    if (click.detail <= 1 || !(click.target instanceof HTMLButtonElement)) return;
    click.preventDefault();
    click.stopImmediatePropagation();
  };
  element.addEventListener("click", onClick, { capture: true });
  element.addEventListener("keydown", (key) => {
    if (key.repeat && key.key === "Enter" && !(key.target instanceof HTMLTextAreaElement)) key.preventDefault();
  });
}

/**
 * @param {string} text
 * @param {boolean} isSuccess
 */
export function toast(text, isSuccess) {
  const note = h("p", isSuccess ? "toast" : "toast failed", text);
  // A tap that is meant for the note must not reach a button beneath it.
  note.onclick = () => note.remove();
  // A failure stays, since the success of the next press says nothing of it.
  const failures = [...byId("toasts").querySelectorAll(".failed")].filter(({ textContent }) => textContent !== text);
  byId("toasts").replaceChildren(...failures.slice(-MAX_KEPT_FAILURES), note);
  setTimeout(() => note.remove(), isSuccess && text.length < SHORT_TOAST ? 2500 : 10_000);
}

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
