"use strict";

/** The selected step, shared by several figures. It tracks the pointer until a click pins it. */
class Cursor {
  step = 0;
  isPinned = false;
  pointerContainer = null; // the element whose pointer event is moving the cursor
  #listeners = [];

  constructor(count = 1) {
    this.count = count;
  }

  moveTo(step) {
    this.step = clamp(step, 0, this.count - 1);
    this.#listeners.forEach((listener) => listener());
  }

  pin(step, isPinned = true) {
    this.isPinned = isPinned;
    this.moveTo(step);
  }

  /** Unpin the cursor and move it to `step` of a new text with `count` steps. */
  reset(count, step = 0) {
    this.count = count;
    this.pin(step, false);
  }

  subscribe(listener) {
    this.#listeners.push(listener);
  }

  /** Track the pointer in `container`. `getStep` maps a descendant element to its step, if it has one. */
  bindPointer(container, getStep) {
    const addListener = (type, handler) =>
      container.addEventListener(type, ({ target }) => {
        this.pointerContainer = container;
        if (getStep(target) >= 0) handler(getStep(target));
        this.pointerContainer = null;
      });
    addListener("pointermove", (step) => this.isPinned || step === this.step || this.moveTo(step));
    addListener("click", (step) => this.pin(step, !(this.isPinned && step === this.step)));
  }

  bindKeys(element) {
    bindKeyActions(element, {
      ArrowLeft: () => this.moveTo(this.step - 1),
      ArrowRight: () => this.moveTo(this.step + 1),
      Escape: () => this.pin(this.step, false),
    });
  }
}

/** The page's main cursor. */
const cursor = new Cursor(report.characters?.length);
addEventListener("DOMContentLoaded", () => cursor.moveTo(cursor.step)); // every figure has subscribed by then
