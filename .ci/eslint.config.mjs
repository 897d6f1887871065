import { createRequire } from "node:module";

// The packages are installed under the target folder, not beside this file.
const require = createRequire(`${process.env.INTEROP_TOOLS}/`);
const js = require("@eslint/js");
const globals = require("globals");

export default [
  { ignores: ["**/target/"] },
  js.configs.recommended,
  {
    rules: {
      eqeqeq: ["error", "smart"],
      "no-eval": "error",
      "no-implied-eval": "error",
      "no-new-func": "error",
      "no-var": "error",
      "prefer-const": "error",

      // One statement does one thing, in ordinary control flow.
      curly: ["error", "multi-line", "consistent"],
      "no-multi-assign": "error",
      "no-nested-ternary": "error",
      "no-return-assign": ["error", "always"],
      "no-sequences": ["error", { allowInParentheses: false }],
      "no-unused-expressions": "error",
      "one-var": ["error", "never"],
      "no-restricted-syntax": [
        "error",
        { selector: "CallExpression[callee.property.name='forEach']", message: "Use a `for` loop." },
        {
          selector: "VariableDeclarator[id.type='ArrayPattern'][init.type='ArrayExpression']",
          message: "Bind one name in each statement.",
        },
        {
          selector: "AssignmentExpression[left.type=/^(Array|Object)Pattern$/]",
          message: "Assign one name in each statement.",
        },
      ],
    },
  },
  { files: ["**/*.mjs"], languageOptions: { globals: globals.nodeBuiltin } },
  // A browser test hands functions to the page.
  { files: ["tests/**/*.mjs"], languageOptions: { globals: globals.browser } },
  {
    files: ["src/**/*.js"],
    languageOptions: { globals: globals.browser },
    rules: {
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe", "srcdoc"].map((property) => ({
          property,
          message: "A device's text must stay text.",
        })),
      ],
    },
  },
];
