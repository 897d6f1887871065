// A form for each operation, made from its declaration. The gateway checks what is typed.

import { call } from "./api.js";
import { fill, h, ignoreRepeats, whileBusy } from "./dom.js";
import { slider } from "./slider.js";
import { changed, doubt } from "./state.js";
import { plain, spoken } from "./words.js";

/**
 * @import { Arg } from "./state.js"
 * @typedef {{ name: string, description: string, args: Arg[], read_only: boolean, needs_approval: boolean,
 *   needs_confirmation: boolean }} Operation
 */

const SECRET = /(^|_)(pin|password|passcode|secret|key|code)$/i;
const OURS = new Set(["ok", "action", "device", "coerced", "code", "error", "retryable"]);

/**
 * @param {string} device
 * @param {Operation} operation
 */
export function form(device, operation) {
  const fields = operation.args.map((arg) => ({ arg, input: input(arg) }));
  const [submit, output] = [h("button", operation.read_only ? "" : "primary", "Run"), h("output")];
  const marks = [
    operation.read_only && "read-only",
    operation.needs_approval && "needs approval",
    operation.needs_confirmation && "confirmed at the device",
  ];
  const title = h(
    "h3",
    {},
    h("span", "word", spoken(operation.name)),
    ...marks.map((mark) => mark && h("span", "chip", mark)),
  );
  const about = h("div", {}, title, h("p", "quiet", plain(operation.description, 600)));
  const element = h(
    "form",
    { className: "operation", ariaLabel: spoken(operation.name) },
    about,
    ...fields.map(field),
    submit,
    output,
  );
  const run = async () => {
    const given = fields.filter(({ input }) => input.value !== "");
    fill(output);
    const reply = await call(
      device,
      operation.name,
      Object.fromEntries(given.map(({ arg, input }) => [arg.name, typed(input)])),
    );
    fill(output, ...outcome(reply));
    if (!operation.read_only) doubt(device);
    changed();
  };
  element.onsubmit = (event) => {
    event.preventDefault();
    whileBusy(submit, run);
  };
  ignoreRepeats(element);
  return element;
}

/**
 * It starts empty, so that nothing is sent that the person did not give.
 * @param {Arg} arg
 */
function input(arg) {
  const { type, required, min, max } = arg;
  const hint = arg.default ?? arg.example;
  const placeholder = hint === undefined ? "" : `${arg.default === undefined ? "e.g. " : ""}${plain(hint, 60)}`;
  const choices = arg.enum ?? (type === "bool" ? [true, false] : undefined);
  if (choices) {
    const options = choices.map((choice) => h("option", { value: JSON.stringify(choice) }, plain(choice, 80)));
    return h("select", { required }, h("option", { value: "" }, required ? "Choose" : "Leave out"), ...options);
  }
  if (type === "object" || type === "array")
    return h("textarea", { required, placeholder: placeholder || "JSON", rows: 2 });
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
  return h("input", { type: SECRET.test(arg.name) ? "password" : "text", required, placeholder, autocomplete: "off" });
}

/** @param {{ arg: Arg, input: HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement }} parts */
function field({ arg, input }) {
  const name = spoken(arg.name);
  const range =
    input.type === "number" && arg.min !== undefined && arg.max !== undefined && slider(arg, `${name} slider`);
  if (range) {
    let before = input.value;
    range.onpointerdown = () => {
      before = input.value;
    };
    range.addEventListener("undo", () => (input.value = before));
    range.oninput = () => (input.value = range.value);
    input.oninput = () => (range.value = input.value);
  }
  input.ariaLabel = name;
  const row = h("span", "entry", range, input, arg.unit && h("span", "quiet", plain(arg.unit, 20)));
  const label = h("span", {}, h("span", "word", name), !arg.required && h("span", "quiet", " (optional)"));
  return h("div", "field", label, row, arg.description && h("small", "quiet", plain(arg.description, 600)));
}

/**
 * The gateway takes the quotes off a quoted text, so a text that has its own needs another pair.
 * @param {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} input
 */
function typed({ value, type }) {
  return (type === "text" || type === "password") && value.includes('"') ? JSON.stringify(value) : value;
}

/** @param {import("./api.js").Reply} reply */
function outcome(reply) {
  const own = Object.entries(reply).filter(([key]) => !OURS.has(key) || (reply.ok && key === "code"));
  const rows = own.slice(0, 100).flatMap(([key, value]) => [h("dt", {}, spoken(key)), h("dd", {}, plain(value, 4000))]);
  const verdict = reply.ok
    ? h("p", "good", "Done")
    : h("p", "bad", `${plain(reply.code)}: ${plain(reply.error, 1000)}`);
  return [verdict, rows.length > 0 && h("dl", {}, ...rows)];
}
