"use strict";
if (!report.attribution.positions.length) {
  getElement("attribution")
    .querySelectorAll(".controls, .card")
    .forEach((element) => (element.hidden = true));
  setSentences(
    "attribution-note",
    "No character of this text has another before it, so there is nothing to attribute.",
  );
} else {
  const { positions, bits } = report.attribution;
  const menu = new Menu("prediction", draw);
  const localCursor = new Cursor();
  const textBox = new TextBox("attribution-text", localCursor);
  const getPosition = () => positions[menu.index];
  const getScores = () => bits[menu.index]; // element 0 is for the immediately preceding character
  const createScoreChip = (lag) =>
    createChip(
      formatGlyph(report.characters[getPosition() - 1 - lag]),
      `${lag + 1} back, ${formatSigned(getScores()[lag])} bits`,
    );

  function draw() {
    const count = getScores().length;
    const maxMagnitude = Math.max(0.01, findMaxMagnitude(getScores()));
    const startIndex = getPosition() - count;
    textBox.setCharacters(
      report.characters.slice(startIndex, getPosition() + 1),
      (offset) => startIndex + offset in report.unknownPenalties,
    );
    textBox.setColours((offset) => getScores()[count - 1 - offset] / maxMagnitude);
    setLegend(
      "attribution-key",
      `${formatSigned(-maxMagnitude)} bits: made it likelier`,
      "both",
      `${formatSigned(maxMagnitude)}: misled the ${model.ngram_order ? "network" : "model"}`,
      "predicted",
    );
    const chips = findStrongestIndices(getScores()).map(createScoreChip);
    getElement("attribution-note").replaceChildren(
      chips.length ? "Strongest: " : "No character before it has a measurable effect.",
      ...chips,
    );
    localCursor.reset(count + 1, count);
  }

  localCursor.subscribe(() => {
    const lag = getScores().length - 1 - localCursor.step;
    const predictionNodes = [
      createCode(formatGlyph(report.characters[getPosition()])),
      " came where the model expected ",
      ...createPredictionChips(getPosition()),
    ];
    getElement("attribution-value").replaceChildren(...(lag < 0 ? predictionNodes : [createScoreChip(lag)]));
  });

  function formatLabel(index, row) {
    const context = report.characters.slice(index - Math.min(10, bits[row].length), index);
    const excerpt = isolateText(`${formatGlyphs(context)}[${formatGlyph(report.characters[index])}]`);
    return `${report.bits[index].toFixed(1)} bits: ${excerpt}${index in report.unknownPenalties ? ", unknown" : ""}`;
  }

  setSentences(
    "attribution-scope",
    model.ngram_order > 0 &&
      "The scores cover the network only. The table has no gradient by the characters, so their effect through it is left out.",
  );
  menu.setOptions(positions.map(formatLabel));
  draw();
}
