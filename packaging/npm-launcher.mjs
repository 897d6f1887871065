#!/usr/bin/env node
// Starts the program from the package that npm has picked for this system.

import { spawn } from "node:child_process";
import { createRequire } from "node:module";
import { constants } from "node:os";
import { isatty } from "node:tty";

const system = `${process.platform}-${process.arch}`;
const file = process.platform === "win32" ? "bmahs-mcp.exe" : "bmahs-mcp";

function fail(why) {
  console.error(`bmahs-mcp: ${why}`);
  process.exit(1);
}

function findProgram() {
  try {
    return createRequire(import.meta.url).resolve(`bmahs-mcp-${system}/${file}`);
  } catch {
    return fail(`there is no build for ${system}, or npm was told to omit optional packages`);
  }
}

const child = spawn(findProgram(), process.argv.slice(2), { stdio: "inherit" });
// A terminal signals the program itself, which then needs a moment to give back what it holds.
process.on("SIGHUP", () => {});
process.on("SIGINT", () => {
  if (!isatty(0)) child.kill("SIGINT");
});
process.on("SIGTERM", () => child.kill("SIGTERM"));
child.on("error", (error) => fail(error.message));
child.on("exit", (code, signal) => process.exit(code ?? 128 + constants.signals[signal]));
