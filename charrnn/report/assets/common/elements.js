"use strict";
// DOM helpers. User text is inserted only as text nodes, never as markup.

const getElement = (id) => document.getElementById(id);

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function createButton(action, ...children) {
  const element = createElement("button", "", ...children);
  element.addEventListener("click", action);
  return element;
}

/** Set the text of the element `id` to `sentences`, skipping falsy ones. */
function setSentences(id, ...sentences) {
  getElement(id).textContent = sentences.filter(Boolean).join(" ");
}

const createCode = (text) => createElement("code", "", text);
const createChip = (codeText, text) => createElement("span", "chip", createCode(codeText), ` ${text}`);
const createPredictionChips = (step) =>
  report.topIds[step].map((id, rank) => createChip(formatSymbol(id), formatPercent(report.probabilities[step][rank])));

/** Return the CSS colour for a `value` in [-1, 1]. */
const getColour = (value) =>
  `rgb(var(${value < 0 ? "--cool" : "--warm"}) / ${Math.min(1, Math.abs(value)).toFixed(2)})`;

function applyColour(element, value) {
  element.style.background = getColour(value);
  return element;
}

/**
 * Fill the colour legend `id`. `ramp` is "warm" for non-negative values and "both" for signed ones.
 * `missingLabel` explains the characters that have no value, if there are any.
 */
function setLegend(id, low, ramp, high, missingLabel) {
  getElement(id).replaceChildren(
    createElement("span", "", low),
    createElement("span", `ramp ${ramp}`),
    createElement("span", "", high),
    ...(missingLabel ? [createElement("span", "no-value", missingLabel)] : []),
  );
}

function setTable(id, headings, rows) {
  const createRow = (tag, cells) => createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  const table = getElement(id);
  table.replaceChildren(createRow("th", headings), ...rows.map((cells) => createRow("td", cells)));
  table.querySelectorAll("td").forEach((cell) => (cell.dataset.heading = headings[cell.cellIndex]));
  table.classList.add("responsive");
  fitTable(table);
}

/** If `table` is wider than its container, stack each row's cells, so that no column is hidden. */
function fitTable(table) {
  const MIN_PROSE_TABLE_WIDTH = 450; // pixels
  table.classList.remove("stacked");
  const { clientWidth, scrollWidth } = table.parentElement;
  // Running text wraps instead of overflowing, but is unreadable in narrow columns.
  const isCramped = clientWidth < MIN_PROSE_TABLE_WIDTH && table.querySelector(".prose") !== null;
  table.classList.toggle("stacked", scrollWidth > clientWidth || isCramped);
}
for (const type of ["DOMContentLoaded", "resize"])
  addEventListener(type, () => document.querySelectorAll("table.responsive").forEach(fitTable));

/** Scroll the page by the smallest distance that shows `element` below the sticky bar, if there is one. */
function scrollPageTo(element) {
  const MARGIN = 8; // pixels, for the focus outline
  const bar = document.querySelector(".example-picker");
  if (bar?.contains(element)) return;
  const isBelowBar = bar && bar.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING;
  const { top, bottom } = element.getBoundingClientRect();
  const minTop = MARGIN + (isBelowBar ? bar.offsetHeight : 0);
  scrollBy(0, Math.min(top - minTop, Math.max(0, bottom + MARGIN - innerHeight)));
}
addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && scrollPageTo(target));

/** Scroll `container` by the smallest distance that shows `element`. Sticky headers cover `insets` pixels. */
function scrollContainerTo(container, element, insets = { left: 0, top: 0 }) {
  const MARGIN = 6; // pixels, for the element's outline
  const [bounds, rect] = [container, element].map((node) => node.getBoundingClientRect());
  const computeOffset = (start, end, size) =>
    Math.min(
      rect[start] - bounds[start] - insets[start] - MARGIN,
      Math.max(0, rect[end] - bounds[start] - size + MARGIN),
    );
  container.scrollBy(
    computeOffset("left", "right", container.clientWidth),
    computeOffset("top", "bottom", container.clientHeight),
  );
}

/** Call `actions[key]` on keydown if `isEnabled()`, unless a modifier is held or a descendant handles the event. */
function bindKeyActions(element, actions, isEnabled = () => true) {
  element.addEventListener("keydown", (event) => {
    const shouldIgnore =
      event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select");
    if (shouldIgnore || !actions[event.key] || !isEnabled()) return;
    event.preventDefault();
    actions[event.key]();
  });
}

/**
 * A <select> whose selection persists across Back and reload. Browsers restore form state only after the figures are
 * drawn, and fire no event, so the selections are stored in `history.state` instead.
 */
class Menu {
  static selections = { ...history.state };
  static save = () => history.replaceState(Menu.selections, "");

  constructor(id, draw) {
    this.select = getElement(id);
    this.select.setAttribute("autocomplete", "off");
    this.select.addEventListener("change", () => {
      Menu.selections[id] = this.index;
      draw();
      Menu.save();
    });
  }

  get index() {
    return this.select.selectedIndex;
  }

  /** Set the options to `labels`, and select the saved index or else `defaultIndex`. */
  setOptions(labels, defaultIndex = 0) {
    const savedIndex = Menu.selections[this.select.id];
    this.select.replaceChildren(...labels.map((label) => new Option(label)));
    this.select.selectedIndex = savedIndex < labels.length ? savedIndex : defaultIndex;
  }

  selectIndex(index) {
    this.select.selectedIndex = clamp(index, 0, this.select.length - 1);
    this.select.dispatchEvent(new Event("change"));
  }
}
addEventListener("hashchange", Menu.save); // following a section link creates a history entry
