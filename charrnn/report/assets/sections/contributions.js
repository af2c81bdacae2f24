"use strict";
// The parts of a language model's predictions that come from its network and from its n-gram table.
{
  const { network, table } = report.contributions;
  const unit = model.isBytes ? "byte" : "character";
  const computeChanges = (otherPart) => report.bits.map((bits, step) => bits - otherPart.bits[step]);
  const changes = { table: computeChanges(network), network: computeChanges(table) };
  // The colour scale saturates at the 95th percentile, so that a few large changes do not hide the others.
  const magnitudes = [...changes.table, ...changes.network].map(Math.abs).sort((a, b) => a - b);
  const maxChange = Math.max(1, Math.ceil(magnitudes[Math.floor(0.95 * magnitudes.length)]));
  for (const [name, values] of Object.entries(changes)) {
    const textBox = new TextBox(`${name}-part-text`, cursor);
    textBox.setCharacters(report.characters, (index) => index in report.unknownPenalties);
    textBox.setColours((index) => clamp(values[index] / maxChange, -1, 1));
  }
  setLegend("parts-key", `saves ${maxChange} or more bits`, "both", `costs ${maxChange} or more`);

  const contextLengths = model.ngram_order > 2 ? `2 to ${model.ngram_order}` : "2";
  setSentences("context-lengths", `the last ${contextLengths} ${unit}s`);
  const lossRows = [
    ["Both", report],
    ["The network alone", network],
    ["The table alone", table],
  ].map(([name, { bits }]) => [name, formatFixed(computeMean(bits))]);
  setTable("part-losses", ["Logits", `Bits per ${unit} of this text`], lossRows);

  cursor.subscribe(() => {
    const { step } = cursor;
    const [bothBits, networkBits, tableBits] = [report, network, table].map(({ bits }) => formatFixed(bits[step]));
    getElement("part-costs").replaceChildren(
      createCode(formatGlyph(report.characters[step])),
      ` cost ${bothBits} bits. It would cost ${networkBits} with the network alone, and ${tableBits} with the table alone.`,
    );
    const rows = report.topIds[step].map((id, rank) => {
      const logits = [network, table].map(({ topLogits }) => topLogits[step][rank]);
      return [
        createCode(formatSymbol(id)),
        ...[...logits, sum(logits)].map(formatSigned),
        formatPercent(report.probabilities[step][rank]),
      ];
    });
    setTable("part-logits", ["Next", "Network", "Table", "Sum", "p"], rows);
  });
}
