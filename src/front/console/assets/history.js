// The panel with a device's past: plots, timelines and the download.

import { post } from "./api.js";
import { button, h, redraw, setText, toast } from "./dom.js";
import { plainText } from "./format.js";
import { plot } from "./plot.js";
import { fetchPast, seriesOf } from "./state.js";
import { timeline } from "./timeline.js";

/** @import { Device, Past } from "./state.js" */

const PLOT_POINTS = 160;
const HOUR = 3600;
const DAY = 24 * HOUR;
/** The range without seconds shows what the page itself has seen. */
const RANGES = [
  { seconds: 0, label: "Live" },
  { seconds: HOUR, label: "Hour" },
  { seconds: DAY, label: "Day" },
  { seconds: 7 * DAY, label: "Week" },
  { seconds: 30 * DAY, label: "Month" },
];
const FETCH_INTERVAL_MS = 15_000;
/** After a failure or a change of state, the past is fetched this soon. */
const SHORT_FETCH_INTERVAL_MS = 2000;
/** The plots are left as they are for this long after the person has pointed at one. */
const POINTING_MS = 10_000;
/** This makes a spreadsheet read the file as UTF-8. */
const BYTE_ORDER_MARK = "\uFEFF";

export class HistoryPanel {
  #rangeButtons = h("div", { className: "segments", role: "group", ariaLabel: "Span of time" });
  #plots = h("div", "plots");
  #note = h("p", "quiet");
  #seconds = DAY;
  /** @type {Past | undefined} */
  #past;
  #error = "";
  #fetchedAt = 0;
  #isFetching = false;
  /** This is what the device's states were when the past was fetched. */
  #fetchedStates = "";

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    for (const { seconds, label } of RANGES) {
      const choice = h("button", { type: "button", ariaPressed: String(seconds === this.#seconds) }, label);
      choice.onclick = () => this.#selectRange(choice, seconds);
      this.#rangeButtons.append(choice);
    }
    const download = button("Download CSV", () => this.#download(), { className: "plain" });
    const heading = h("div", "heading", h("h2", {}, "History"), this.#rangeButtons);
    this.element = h("section", "panel", heading, this.#plots, h("div", "footer", this.#note, download));
  }

  /** @param {Device} device */
  draw(device) {
    this.#fetchIfDue(device);
    const zone = `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
    setText(this.#note, [this.#error, ...(this.#past?.notes ?? []), zone].join(" ").trim());
    if (this.#isPointedAt()) return;

    const live = [...seriesOf(this.id).live].filter(([, { points }]) => points.length > 1);
    const liveEnds = live.map(([name, { points }]) => [name, points.at(-1)]);
    const isLive = this.#seconds === 0;
    const inputs = isLive ? liveEnds : [this.#past?.to, this.#error, device.need, device.is_gone];
    redraw(this.#plots, [this.#seconds, inputs], () => {
      const figures = isLive ? live.map(([name, series]) => plot(name, series)) : this.#pastFigures(device);
      return figures.length > 0 ? figures : [h("p", "empty", this.#whyEmpty())];
    });
  }

  /** @param {Device} device */
  #pastFigures(device) {
    if (!this.#past) return [];
    const { from, to, curves, states, blind } = this.#past;
    const figures = [];
    for (const name of new Set(states.map((entry) => entry.name))) {
      const changes = states.filter((entry) => entry.name === name);
      figures.push(timeline(name, changes, { from, to }, device, blind));
    }
    for (const [name, series] of curves) figures.push(plot(name, series, { from, to }));
    return figures;
  }

  #whyEmpty() {
    if (this.#seconds === 0) return "Numbers appear here as they come, while this page is open.";
    if (this.#error) return "Trying again…";
    return this.#past ? "Nothing was recorded in this span." : "Loading…";
  }

  #isPointedAt() {
    const areas = [...this.#plots.querySelectorAll("div")];
    return areas.some((area) => Date.now() - Number(area.dataset.pointedAt) < POINTING_MS);
  }

  /**
   * @param {HTMLButtonElement} chosen
   * @param {number} seconds
   */
  #selectRange(chosen, seconds) {
    for (const choice of this.#rangeButtons.children) choice.ariaPressed = String(choice === chosen);
    this.#seconds = seconds;
    this.#past = undefined;
    this.#fetchedAt = 0;
    redraw(this.#plots, [], () => [h("p", "empty", this.#whyEmpty())]);
  }

  /** @param {Device} device */
  async #fetchIfDue({ values }) {
    const states = JSON.stringify(values.map(({ name, value }) => (typeof value === "number" ? name : value)));
    const isOutdated = this.#error !== "" || states !== this.#fetchedStates;
    const interval = isOutdated ? SHORT_FETCH_INTERVAL_MS : FETCH_INTERVAL_MS;
    const seconds = this.#seconds;
    if (seconds === 0 || document.hidden || this.#isFetching || Date.now() - this.#fetchedAt < interval) return;

    this.#isFetching = true;
    const { past, error } = await fetchPast(this.id, seconds, PLOT_POINTS);
    this.#isFetching = false;
    // The person may have chosen another range meanwhile.
    if (seconds !== this.#seconds) return;
    this.#fetchedAt = Date.now();
    this.#fetchedStates = states;
    this.#past = past ?? this.#past;
    this.#error = past ? "" : `The history could not be fetched. ${plainText(error)}`;
  }

  async #download() {
    const reply = await post("export", { device: this.id });
    if (!reply.ok) {
      toast(plainText(reply.error), false);
      return;
    }
    const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, reply.csv], { type: "text/csv" }));
    h("a", { href, download: `${this.id.replace(/[^\w-]/g, "_")}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
