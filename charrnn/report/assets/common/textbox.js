"use strict";

const RIGHT_TO_LEFT_PATTERN = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const LINES_PER_PAGE = 10;

/** A text with a background colour per character, which highlights character `cursor.step - lag`. */
class TextBox {
  #spanIndices = new Map();
  #spans = [];
  #isRightToLeft = false; // for most of the text's letters
  #cursor;
  #lag;

  constructor(id, cursor, lag = 0) {
    const container = (this.container = getElement(id));
    this.#cursor = cursor;
    this.#lag = lag;
    container.tabIndex = 0;
    container.setAttribute("role", "group");
    // `findIndex` maps the highlighted character's index to the next one's.
    const createMoveAction = (findIndex) => () => {
      if (this.#spans.length) cursor.moveTo(findIndex(cursor.step - lag) + lag);
      const mark = container.querySelector(".current");
      if (mark && container === document.activeElement) scrollPageTo(mark);
    };
    const horizontalActions = {
      ArrowLeft: createMoveAction((index) => this.#findAdjacentIndex(index, -1)),
      ArrowRight: createMoveAction((index) => this.#findAdjacentIndex(index, 1)),
    };
    bindKeyActions(container, {
      ...horizontalActions,
      ArrowUp: createMoveAction((index) => this.#findLineStart(index, -1)),
      ArrowDown: createMoveAction((index) => this.#findLineStart(index, 1)),
      PageUp: createMoveAction((index) => this.#findLineStart(index, -LINES_PER_PAGE)),
      PageDown: createMoveAction((index) => this.#findLineStart(index, LINES_PER_PAGE)),
      Home: createMoveAction(() => 0),
      End: createMoveAction(() => this.#spans.length - 1),
    });
    // The page's own arrow keys follow the chain's direction, which is wrong where the user is looking at this text.
    bindKeyActions(container.closest("section") ?? container, horizontalActions);
    bindKeyActions(document.body, horizontalActions, () => container.matches(":hover"));
    cursor.bindKeys(container);
    cursor.bindPointer(container, (span) => this.#spanIndices.get(span) + lag);
    cursor.subscribe(() => this.#highlight(this.#spans[cursor.step - lag]));
  }

  setCharacters(characters, isUnknown) {
    this.#spans = characters.map((character, index) => {
      const endsLine = character === null || character === "\n";
      return createElement(
        "span",
        isUnknown(index) ? "unknown" : "",
        escapeCharacter(character) + (endsLine ? "\n" : ""),
      );
    });
    this.#spanIndices = new Map(this.#spans.map((span, index) => [span, index]));
    this.container.replaceChildren(...this.#spans);
    const letters = characters.filter((character) => character && /\p{L}/u.test(character));
    this.#isRightToLeft = 2 * letters.filter((letter) => RIGHT_TO_LEFT_PATTERN.test(letter)).length > letters.length;
  }

  /** Colour each character by `getValue(index)`, which is in [-1, 1]. Any other result marks it as having no value. */
  setColours(getValue) {
    this.#spans.forEach((span, index) => {
      const value = getValue(index);
      span.classList.toggle("no-value", !Number.isFinite(value));
      span.style.backgroundColor = getColour(0.85 * (value || 0));
    });
  }

  #highlight(span) {
    this.container.querySelector(".current")?.classList.remove("current");
    this.container.classList.toggle("pinned", this.#cursor.isPinned);
    span?.classList.add("current");
    // Scrolling the text under the pointer would move another character under it.
    if (this.#cursor.pointerContainer !== this.container && this.#spans.length)
      scrollContainerTo(this.container, span ?? this.#spans[this.#clampIndex(this.#cursor.step - this.#lag)]);
  }

  /** Return the index nearest to `index` that has both a character and a step. */
  #clampIndex(index) {
    return clamp(index, 0, Math.min(this.#spans.length, this.#cursor.count - this.#lag) - 1);
  }

  #getCentre(index) {
    const { left, right, top, bottom } = this.#spans[index].getClientRects()[0] ?? new DOMRect();
    return { x: (left + right) / 2, y: (top + bottom) / 2 };
  }

  /** Return the ascending indices of the characters on the same displayed line as `index`. */
  #getLineIndices(index) {
    const tolerance = parseFloat(getComputedStyle(this.container).lineHeight) / 2;
    const isOnLine = (other) =>
      other === this.#clampIndex(other) && Math.abs(this.#getCentre(other).y - this.#getCentre(index).y) < tolerance;
    let [first, last] = [index, index];
    while (isOnLine(first - 1)) first--;
    while (isOnLine(last + 1)) last++;
    return range(last - first + 1, first);
  }

  /** Return the index of the `lineCount`th line start after `index`, or before it if `lineCount` is negative. */
  #findLineStart(index, lineCount) {
    for (let moveCount = 0; moveCount < Math.abs(lineCount); moveCount++)
      index =
        lineCount < 0
          ? this.#getLineIndices(this.#clampIndex(index - 1))[0]
          : this.#clampIndex(this.#getLineIndices(this.#clampIndex(index)).at(-1) + 1);
    return index;
  }

  /** Return the index of the character that is displayed left (`sign` -1) or right (`sign` 1) of `index`. */
  #findAdjacentIndex(index, sign) {
    const forwardSign = this.#isRightToLeft ? -1 : 1;
    const logicalIndex = index + sign * forwardSign;
    if (index !== this.#clampIndex(index)) return logicalIndex;
    const getOrderedLine = (lineMember) => {
      const indices = this.#getLineIndices(lineMember);
      const isReordered = indices.some((other) => RIGHT_TO_LEFT_PATTERN.test(this.#spans[other].textContent));
      if (isReordered) indices.sort((a, b) => this.#getCentre(a).x - this.#getCentre(b).x || (a - b) * forwardSign);
      return sign > 0 ? indices : indices.reverse();
    };
    const line = getOrderedLine(index);
    if (index !== line.at(-1)) return line[line.indexOf(index) + 1];
    // At a line's edge, the whole text's direction selects the adjacent line, so that one key traverses mixed text.
    const outerIndex = sign === forwardSign ? Math.max(...line) + 1 : Math.min(...line) - 1;
    return outerIndex === this.#clampIndex(outerIndex) ? getOrderedLine(outerIndex)[0] : outerIndex;
  }
}
