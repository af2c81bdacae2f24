"use strict";
// The unrolled network, with one column per step, and its navigation controls.

const MIN_COLUMN_WIDTH = 124; // pixels
const MAX_COLUMN_WIDTH = 240;
const createArrow = (direction, name, index = "") =>
  createElement("div", `arrow ${direction}`, name, createElement("sub", "", index));
const createSquares = (values) =>
  createElement("div", "squares", ...values.map((value) => applyColour(createElement("i", ""), value)));

/** Return the list of top predictions. Each of `candidates` has `text`, `probability` and `isHighlighted`. */
function createCandidateList(candidates) {
  const rows = candidates.map(({ text, probability, isHighlighted }) => {
    const row = createElement(
      "div",
      isHighlighted ? "candidate highlighted" : "candidate",
      createElement("bdi", "", text),
      formatPercent(probability),
    );
    row.style.background = `linear-gradient(90deg, ${getColour(-0.4)} ${100 * probability}%, transparent 0)`;
    return row;
  });
  return createElement("div", "node candidates", ...rows);
}

/**
 * Draw as many columns around the cursor as fit. `createNodes(step)` returns a column's elements, top first.
 * The columns widen for candidates of up to `candidateLength` characters.
 */
function drawUnrolledNetwork(id, createNodes, candidateLength = 0) {
  const container = getElement(id);
  let firstStep = 0;

  function draw() {
    const availableWidth = container.clientWidth - 30;
    const preferredWidth = 104 + 7.6 * candidateLength; // the arrow, padding and probability, then the text
    const width = clamp(preferredWidth, MIN_COLUMN_WIDTH, Math.min(MAX_COLUMN_WIDTH, availableWidth));
    const visibleCount = clamp(Math.floor(availableWidth / width), 1, cursor.count);
    container.style.setProperty("--column-width", `${width}px`);
    // Scroll only when the cursor leaves the visible columns.
    firstStep = clamp(clamp(firstStep, cursor.step - visibleCount + 1, cursor.step), 0, cursor.count - visibleCount);
    const columns = range(visibleCount, firstStep).map((step) => {
      const column = createElement("div", step === cursor.step ? "column active" : "column", ...createNodes(step));
      column.addEventListener("click", () => cursor.pin(step));
      return column;
    });
    container.replaceChildren(...columns);
  }
  addEventListener("resize", draw);
  cursor.subscribe(draw);
  container.after(createStepper());
  cursor.bindKeys(document);
}

function createStepper() {
  const slider = Object.assign(createElement("input", ""), {
    id: "step",
    type: "range",
    min: 0,
    autocomplete: "off",
    ariaLabel: "Step",
  });
  const label = Object.assign(createElement("span", ""), { id: "step-label" });
  const createMoveButton = (id, offset, text, ariaLabel) =>
    Object.assign(
      createButton(() => cursor.moveTo(cursor.step + offset), text),
      { id, ariaLabel },
    );
  const pinButton = Object.assign(
    createButton(() => cursor.pin(cursor.step, !cursor.isPinned)),
    { id: "pin" },
  );
  slider.addEventListener("input", () => cursor.moveTo(Number(slider.value)));
  cursor.subscribe(() => {
    Object.assign(slider, { max: cursor.count - 1, value: cursor.step });
    label.textContent = `Step ${formatNumber(cursor.step + 1)} of ${formatNumber(cursor.count)}`;
    pinButton.textContent = cursor.isPinned ? "Unpin" : "Pin";
  });
  return createElement(
    "div",
    "stepper",
    createMoveButton("back", -1, "←", "Previous step"),
    createMoveButton("next", 1, "→", "Next step"),
    pinButton,
    label,
    slider,
  );
}

/** Return a table of one step's unit indices and values. */
function createUnitTable(title, unitIndices, values) {
  const cells = values.map((value, index) =>
    applyColour(
      createElement("div", "", createElement("small", "", String(unitIndices[index])), formatFixed(value)),
      0.85 * value,
    ),
  );
  return createElement("div", "", createElement("h3", "", title), createElement("div", "values", ...cells));
}
