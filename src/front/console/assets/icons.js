// Small drawings, on a grid of 24.

import { h, svg } from "./dom.js";

/**
 * Each drawing is for the types of device that its pattern matches. The first match wins.
 * @type {[RegExp, string][]}
 */
const DRAWINGS = [
  [/light|lamp|bulb/, "M9.5 18h5M10.5 21h3M9 15c0-2-3-3-3-6.2a6 6 0 0 1 12 0C18 12 15 13 15 15z"],
  [/lock/, "M6 11h12v9H6zM8.5 11V7.5a3.5 3.5 0 0 1 7 0V11M12 14.5v2"],
  [/bell|button/, "M5 17h14c-1.5-1.5-2-3-2-7a5 5 0 0 0-10 0c0 4-.5 5.5-2 7zM10.5 20.5h3"],
  [/thermostat|climate/, "M6.3 18.7a8 8 0 1 1 11.4 0M12 13l3.2-3.8M10.5 20h3"],
  [/thermo|temp/, "M10 14V5a2 2 0 0 1 4 0v9a4 4 0 1 1-4 0zM12 10v7"],
  [/environment|weather|air/, "M7.5 18a4 4 0 0 1-.5-8 5.5 5.5 0 0 1 10.6 1.1A3.5 3.5 0 0 1 17 18z"],
  [/contact|door|window/, "M4 20h16M7 20V4h10v16M14 12v1"],
  [/heart/, "M12 20S4 15 4 9.3A4.3 4.3 0 0 1 12 7a4.3 4.3 0 0 1 8 2.3C20 15 12 20 12 20z"],
  [/curtain|blind|cover/, "M3 4h18M5 4v16h3c0-5 3-8 3-16M19 4v16h-3c0-5-3-8-3-16"],
  [/panel|screen|display|tv/, "M3.5 5.5h17v11h-17zM9 20h6"],
  [/mic/, "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM6 11a6 6 0 0 0 12 0M12 17v4"],
  [/speaker|audio/, "M4 9.5h3.5L12 5.5v13l-4.5-4H4zM15.5 9a4 4 0 0 1 0 6M18 6.5a7.5 7.5 0 0 1 0 11"],
  [/switch|plug|socket|relay/, "M12 3.5v8M7.5 6.5a7.5 7.5 0 1 0 9 0"],
  [/camera/, "M3.5 7h12v10h-12zM15.5 11l5-3v8l-5-3"],
  [
    /sensor|beacon|meter/,
    "M12 12h.01M8.5 8.5a5 5 0 0 0 0 7M15.5 8.5a5 5 0 0 1 0 7M5.5 5.5a9 9 0 0 0 0 13M18.5 5.5a9 9 0 0 1 0 13",
  ],
];
const DEFAULT_DRAWING = "M7 7h10v10H7zM10 4v3M14 4v3M10 17v3M14 17v3M4 10h3M4 14h3M17 10h3M17 14h3";
/** Each bar is lit from this signal strength up, in dBm. */
const BAR_THRESHOLDS = [-100, -85, -72, -58];

/** @param {string} type */
export function deviceIcon(type) {
  const match = DRAWINGS.find(([pattern]) => pattern.test(type.toLowerCase()));
  const d = match ? match[1] : DEFAULT_DRAWING;
  return h("span", "icon", svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d })));
}

/** @param {number} rssi */
export function signalBars(rssi) {
  const label = `Signal ${rssi} dBm`;
  const bars = BAR_THRESHOLDS.map((threshold, index) =>
    svg("path", { d: `M${4.5 + 5 * index} 19v-${3 + 3.5 * index}`, class: rssi < threshold ? "dim" : "" }),
  );
  return h("span", { className: "bars", role: "img", title: label }, svg("svg", { viewBox: "0 0 24 24" }, ...bars));
}
