// A device's live screen, which takes clicks as taps and drags as swipes.

import { call, post } from "./api.js";
import { button, h, setText, sleep, toast } from "./dom.js";
import { plainText } from "./format.js";

const FRAME_GAP_MS = 150;
/** A drag of no more than this many of the page's pixels is a tap. */
const MAX_TAP_DISTANCE = 12;

export class Screen {
  // An `img` would have no size between two frames, and a click could then not be placed.
  #canvas = h("canvas", { role: "img", ariaLabel: "The device's screen", hidden: true });
  #note = h("p", "quiet", "Viewing the screen holds the device, so agents cannot use it until you stop.");
  #toggle = button("View screen", () => (this.#frameLoop ? this.close() : this.#open()), { className: "primary" });
  /** @type {Promise<void> | undefined} */
  #frameLoop;
  #wantsFrames = false;
  /**
   * These are the names of the operations that the device offers, once they are known.
   * @type {string[] | undefined}
   */
  actions;
  element = h(
    "section",
    "panel screen",
    h("div", "heading", h("h2", {}, "Screen"), this.#toggle),
    this.#canvas,
    this.#note,
  );

  /** @param {string} device */
  constructor(device) {
    this.device = device;
    this.#canvas.onpointerdown = (down) => {
      if (down.button !== 0) return;
      this.#canvas.setPointerCapture(down.pointerId);
      this.#canvas.onpointerup = (up) => {
        this.#canvas.onpointerup = null;
        this.#sendTouch(down, up);
      };
    };
  }

  /** Stops asking for frames, and waits for the last. One that was still to come would take the device again. */
  async stop() {
    this.#wantsFrames = false;
    await this.#frameLoop;
  }

  /** Stops, and gives the device back. */
  async close() {
    if (!this.#wantsFrames) return;
    await this.stop();
    await call(this.device, "release");
  }

  async #open() {
    this.#wantsFrames = true;
    setText(this.#toggle, "Stop viewing");
    this.#frameLoop = this.#showFrames().finally(() => {
      this.#frameLoop = undefined;
      this.#wantsFrames = false;
      this.#canvas.hidden = true;
      setText(this.#toggle, "View screen");
    });
  }

  async #showFrames() {
    while (this.#wantsFrames) {
      const reply = await post("screen", { device: this.device });
      if (!reply.ok) {
        toast(plainText(reply.error), false);
        return;
      }
      const frame = await createImageBitmap(reply.image).catch(() => undefined);
      if (!frame) {
        toast("The device sent a frame that is no valid JPEG.", false);
        return;
      }
      this.#canvas.width = frame.width;
      this.#canvas.height = frame.height;
      this.#canvas.hidden = false;
      this.#canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(frame);
      await sleep(FRAME_GAP_MS);
    }
  }

  /**
   * @param {PointerEvent} down
   * @param {PointerEvent} up
   */
  async #sendTouch(down, up) {
    const isSwipe = Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > MAX_TAP_DISTANCE;
    const action = isSwipe ? "swipe" : "tap";
    if (!this.actions?.includes(action)) {
      toast(`This screen takes no ${action}.`, false);
      return;
    }
    const start = this.#pixelUnder(down);
    const end = this.#pixelUnder(up);
    const reply = await call(this.device, action, isSwipe ? { ...start, x2: end.x, y2: end.y } : start);
    if (!reply.ok) toast(plainText(reply.error), false);
  }

  /**
   * Returns the pixel of the frame that is nearest to the pointer, as the arguments of a call.
   * @param {PointerEvent} pointer
   */
  #pixelUnder({ clientX, clientY }) {
    const box = this.#canvas.getBoundingClientRect();
    return {
      x: String(pixelIndex((clientX - box.left) / box.width, this.#canvas.width)),
      y: String(pixelIndex((clientY - box.top) / box.height, this.#canvas.height)),
    };
  }
}

/**
 * @param {number} fraction
 * @param {number} size
 */
function pixelIndex(fraction, size) {
  return Math.min(size - 1, Math.max(0, Math.floor(fraction * size)));
}
