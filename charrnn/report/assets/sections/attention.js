"use strict";
// The attention heat map. `cursor.step` is the row-major index of a cell.
{
  const hasAttention = model.attention === "dot";
  const container = getElement("heat-map");
  const getColumnCount = () => (hasAttention ? getExample().characters.length + 1 : 1);
  let weights = [];
  let cells = [];
  const formatToken = (token) => formatGlyphs(token ?? [null]);
  const getWeightRow = (token) => [...weights.subarray(token * getColumnCount(), (token + 1) * getColumnCount())];
  const findPeakColumn = (token) => findTopIndices(getWeightRow(token), 1)[0];

  function drawMap() {
    const { tokens, probabilities } = getExample();
    const headerCells = hasAttention
      ? appendEndToken(getExample()).map((character, index) =>
          createElement("th", isUnknown(index) ? "unknown" : "", formatGlyph(character)),
        )
      : [];
    cells = hasAttention
      ? Array.from(weights, (weight) =>
          weight ? applyColour(createElement("td", ""), weight) : createElement("td", ""),
        )
      : [];
    const rows = tokens.map((token, i) => {
      const probabilityCell = createElement("td", "probability", formatPercent(probabilities[i]));
      if (!hasAttention) cells.push(probabilityCell);
      return createElement(
        "tr",
        "",
        createElement("th", "", formatToken(token)),
        probabilityCell,
        ...(hasAttention ? cells.slice(i * getColumnCount(), (i + 1) * getColumnCount()) : []),
      );
    });
    cells.forEach((cell, step) => (cell.step = step));
    container.replaceChildren(
      createElement(
        "table",
        "",
        createElement("tr", "", createElement("th", ""), createElement("th", "probability", "p"), ...headerCells),
        ...rows,
      ),
    );
  }

  /** Return a sentence that counts the directions in which the peak weight shifts between consecutive tokens. */
  function describeAlignment() {
    const peaks = getExample().tokens.map((_, token) => findPeakColumn(token));
    const shifts = peaks.slice(1).map((peak, i) => Math.sign(peak - peaks[i]));
    const [forwardCount, unchangedCount, backwardCount] = [1, 0, -1].map((sign) =>
      formatCount(shifts.filter((shift) => shift === sign).length, "time"),
    );
    return (
      shifts.length > 0 &&
      `From one token to the next, the largest weight moves on through the text ${forwardCount}, stays ${unchangedCount}, and goes back ${backwardCount}.`
    );
  }

  cursor.subscribe(() => {
    const token = Math.floor(cursor.step / getColumnCount());
    const index = cursor.step % getColumnCount();
    const { tokens, probabilities } = getExample();
    const characters = appendEndToken(getExample());
    container.querySelector(".current")?.classList.remove("current");
    container.classList.toggle("pinned", cursor.isPinned);
    cells[cursor.step].classList.add("current");
    if (cursor.pointerContainer !== container) {
      const { offsetWidth, offsetHeight } = container.querySelector("th"); // the corner of the sticky headers
      scrollContainerTo(container, cells[cursor.step], { left: offsetWidth, top: offsetHeight });
    }
    const formatWeight = (column) => [
      `${Math.round(100 * getWeightRow(token)[column])}% to `,
      createCode(formatGlyph(characters[column])),
      ` at position ${column + 1}`,
    ];
    const formatSelectedCell = () =>
      index === findPeakColumn(token) ? [] : [" It gave ", ...formatWeight(index), "."];
    const attentionNodes = hasAttention
      ? [" Its largest weight was ", ...formatWeight(findPeakColumn(token)), ".", ...formatSelectedCell()]
      : [];
    getElement("attended").replaceChildren(
      "It wrote ",
      createCode(formatToken(tokens[token])),
      ` with probability ${formatPercent(probabilities[token])}.`,
      ...attentionNodes,
    );
  });

  const createMoveAction = (rowOffset, columnOffset) => () => {
    const step = cursor.step + rowOffset * getColumnCount() + columnOffset;
    if (cells[step]) cursor.moveTo(step);
    scrollPageTo(cells[cursor.step]);
  };
  bindKeyActions(container, {
    ArrowLeft: createMoveAction(0, -1),
    ArrowRight: createMoveAction(0, 1),
    ArrowUp: createMoveAction(-1, 0),
    ArrowDown: createMoveAction(1, 0),
  });
  cursor.bindKeys(container);
  cursor.bindPointer(container, (cell) => cell.step);

  bindExampleRenderer(() => {
    weights = decodeQuantized(getExample().attention ?? "");
    drawMap();
    setSentences("attention-note", hasAttention && describeAlignment());
    cursor.reset(cells.length, hasAttention ? findPeakColumn(0) : 0);
  });

  const rowDescription = "Each row is a token that the decoder wrote, with p, the probability that it gave that token.";
  setSentences("attention-heading", hasAttention ? "Attention" : "Without attention");
  setSentences(
    "attention-about",
    hasAttention
      ? `${rowDescription} Before each one it takes a weighted mean of the encoder's states, one for each character of the text, in the columns. A row's weights add up to 100%. Point at a square, or use the arrow keys.`
      : `This translator has no attention, so there is no map to draw: all that its decoder knows of the text is the encoder's final state. ${rowDescription}`,
  );
  if (hasAttention) setLegend("attention-key", "0%", "warm", "100% of the attention");
}
