// A form for each operation, made from its declaration. The gateway checks what is typed.

import { call, explainFailure } from "./api.js";
import { h, ignoreRepeats, runUnlessBusy, setChildren } from "./dom.js";
import { humanize, plainText } from "./format.js";
import { slider } from "./slider.js";
import { notifyOutdated } from "./state.js";

/**
 * @import { Arg } from "./state.js"
 * @typedef {{ name: string, description: string, args: Arg[], read_only: boolean, needs_approval: boolean,
 *   needs_confirmation: boolean, any_of?: string[] }} Operation
 * @typedef {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} Input
 * @typedef {{ arg: Arg, input: Input }} Field
 */

const SECRET_NAME =
  /(^|_)(pin|password|passcode|secret)$|(^|_)(api|access|bind|door|lock|pin|user)_(key|code)$|^code$/i;
/** The gateway adds these keys to a device's reply. */
const GATEWAY_KEYS = new Set(["ok", "action", "device", "coerced", "code", "error", "retryable"]);
const MAX_REPLY_FIELDS = 100;

/**
 * @param {string} device
 * @param {Operation} operation
 */
export function operationForm(device, operation) {
  const fields = operation.args.map((arg) => ({ arg, input: createInput(arg) }));
  const submit = h("button", operation.read_only ? "" : "primary", "Run");
  const output = h("output");
  const form = h(
    "form",
    { className: "operation", ariaLabel: humanize(operation.name) },
    heading(operation),
    ...fields.map(fieldRow),
    submit,
    output,
  );
  const run = async () => {
    const filled = fields.filter(({ arg, input }) => input.value !== "" || (arg.required && input.type === "text"));
    const args = Object.fromEntries(filled.map(({ arg, input }) => [arg.name, argumentText(input)]));
    setChildren(output);
    const reply = await call(device, operation.name, args);
    setChildren(output, ...replyElements(reply));
    notifyOutdated();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    runUnlessBusy(submit, run);
  };
  // An outcome would be taken for that of the new values.
  form.oninput = () => setChildren(output);
  ignoreRepeats(form);
  return form;
}

/** @param {Operation} operation */
function heading(operation) {
  const title = h("h3", {}, h("span", "word", humanize(operation.name)));
  if (operation.read_only) title.append(h("span", "chip", "read-only"));
  if (operation.needs_approval) title.append(h("span", "chip", "needs approval"));
  if (operation.needs_confirmation) title.append(h("span", "chip", "confirmed at the device"));
  const choices = operation.any_of ?? [];
  const choice = choices.length > 0 && h("p", {}, `Give at least one of: ${choices.map(humanize).join(", ")}.`);
  return h("div", {}, title, h("p", "quiet", plainText(operation.description, 600)), choice);
}

/**
 * Creates the input for an argument. It starts empty, so that nothing is sent that the person did not give.
 * @param {Arg} arg
 * @returns {Input}
 */
function createInput(arg) {
  const { type, required, min, max } = arg;
  const choices = arg.enum ?? (type === "bool" ? [true, false] : undefined);
  if (choices) {
    const options = choices.map((choice) => h("option", { value: JSON.stringify(choice) }, plainText(choice, 80)));
    return h("select", { required }, h("option", { value: "" }, required ? "Choose" : "Leave out"), ...options);
  }

  const placeholder = placeholderOf(arg);
  if (type === "object" || type === "array") {
    return h("textarea", { required, placeholder: placeholder || "JSON", rows: 2 });
  }
  if (type === "int" || type === "number") {
    return h("input", {
      type: "number",
      required,
      placeholder,
      min: `${min ?? ""}`,
      max: `${max ?? ""}`,
      step: type === "int" ? "1" : "any",
    });
  }
  const isSecret = SECRET_NAME.test(arg.name);
  if (isSecret) return h("input", { type: "password", required, placeholder, autocomplete: "off" });
  // A text that must be given may still be empty, as to clear a display.
  return h("input", { type: "text", placeholder, autocomplete: "off" });
}

/** @param {Arg} arg */
function placeholderOf(arg) {
  const hint = arg.default ?? arg.example;
  if (hint === undefined) return "";
  const prefix = arg.default === undefined ? "e.g. " : "";
  return prefix + plainText(hint, 60);
}

/** @param {Field} field */
function fieldRow({ arg, input }) {
  const name = humanize(arg.name);
  input.ariaLabel = name;
  const label = h("span", {}, h("span", "word", name));
  if (!arg.required) label.append(h("span", "quiet", " (optional)"));

  const entry = h("span", "entry", input);
  const hasRange = input.type === "number" && arg.min !== undefined && arg.max !== undefined;
  if (hasRange) entry.prepend(linkedSlider(arg, input, `${name} slider`));
  if (arg.unit) entry.append(h("span", "quiet", plainText(arg.unit, 20)));

  const row = h("div", "field", label, entry);
  if (arg.description) row.append(h("small", "quiet", plainText(arg.description, 600)));
  return row;
}

/**
 * Creates a slider that sets `input`, and follows it.
 * @param {Arg} arg
 * @param {Input} input
 * @param {string} label
 */
function linkedSlider(arg, input, label) {
  const range = slider(arg, label);
  let valueBeforeTouch = input.value;
  range.onpointerdown = () => {
    valueBeforeTouch = input.value;
  };
  range.addEventListener("undo", () => {
    input.value = valueBeforeTouch;
  });
  range.oninput = () => {
    input.value = range.value;
  };
  input.oninput = () => {
    range.value = input.value;
  };
  return range;
}

/**
 * Returns what to send for an input. The gateway takes the quotes off a quoted text, so a text that has quotes of its
 * own needs another pair.
 * @param {Input} input
 */
function argumentText({ value, type }) {
  const isText = type === "text" || type === "password";
  return isText && (value === "" || value.includes('"')) ? JSON.stringify(value) : value;
}

/** @param {import("./api.js").Reply} reply */
function replyElements(reply) {
  const outcome = reply.ok
    ? h("p", "good", "Done")
    : h("p", "bad", `${plainText(reply.code)}: ${explainFailure(reply)}`);
  // In a reply that is no failure, `code` is the device's own.
  const deviceFields = Object.entries(reply).filter(([key]) => !GATEWAY_KEYS.has(key) || (reply.ok && key === "code"));
  if (deviceFields.length === 0) return [outcome];

  const list = h("dl");
  for (const [key, value] of deviceFields.slice(0, MAX_REPLY_FIELDS)) {
    list.append(h("dt", {}, humanize(key)), h("dd", {}, plainText(value, 4000)));
  }
  return [outcome, list];
}
