"use strict";
{
  const MAX_LISTED_POSITIONS = 8;
  const isUnknown = (index) => index in report.unknownPenalties;
  // The colour scale saturates at the 99th percentile of the known characters' losses, to suit any script.
  const knownLosses = report.bits.filter((_, index) => !isUnknown(index)).sort((a, b) => a - b);
  const maxBits = Math.max(4, Math.ceil(knownLosses[Math.floor(0.99 * knownLosses.length)] ?? 0));
  const textBox = new TextBox("surprise-text", cursor);
  textBox.setCharacters(report.characters, isUnknown);
  textBox.setColours((index) => (isUnknown(index) ? 0 : Math.min(1, report.bits[index] / maxBits)));
  setLegend("surprise-key", "0 bits", "warm", `${maxBits} or more`);

  cursor.subscribe(() => {
    const { step } = cursor;
    const penaltyNote = isUnknown(step)
      ? ` It is unknown, and ${report.unknownPenalties[step]} of those spell it out.`
      : "";
    const lossNodes = [
      createCode(formatGlyph(report.characters[step])),
      ` cost ${formatFixed(report.bits[step])} bits.${penaltyNote} Expected: `,
    ];
    getElement("expected").replaceChildren(...lossNodes, ...createPredictionChips(step));
  });

  const topPositions = findTopIndices(report.bits, MAX_LISTED_POSITIONS).filter((index) => report.bits[index] >= 0.05);
  const createPinButton = (index) =>
    createButton(
      () => cursor.pin(index),
      createChip(
        formatGlyph(report.characters[index]),
        `at ${formatNumber(index + 1)}, ${report.bits[index].toFixed(1)} bits`,
      ),
    );
  if (topPositions.length) getElement("worst").append("Most surprising: ", ...topPositions.map(createPinButton));

  const unknownCount = Object.keys(report.unknownPenalties).length;
  if (unknownCount) {
    getElement("surprise-key").append(createElement("span", "unknown", "unknown"));
    setSentences(
      "unknown-note",
      `The model does not know ${formatNumber(unknownCount)} of these characters.`,
      "Each costs the bits of �, which stands for them all, and 8 more for each of its bytes.",
    );
  }
}
