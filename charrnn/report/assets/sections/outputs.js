"use strict";
// The outputs of a regressor, which has a `scale`, or of a multi-label classifier, which has a `threshold`.
{
  const textBox = new TextBox("occlusion-text", cursor);

  function explainOutputs({ labels, network, ngrams, answer, scale, threshold }) {
    const rows = labels.map((label, rank) => {
      const output = network[rank] + ngrams[rank];
      const result = scale ? answer : formatPercent(1 / (1 + Math.exp(-output)));
      return [isolateText(label), ...[network[rank], ngrams[rank], output].map(formatSigned), result];
    });
    setTable("output-terms", ["Output", "Network", "N-grams", "Sum", scale ? "Prediction" : "Probability"], rows);
    setSentences(
      "output-rule",
      scale
        ? `The prediction is the targets' mean, ${formatSignificant(scale.mean, 6)}, plus the sum times their standard deviation, ${formatSignificant(scale.std)}.`
        : `A label's probability is the sigmoid of its sum, and the label is predicted from ${formatPercent(threshold)}.`,
    );
  }

  bindExampleRenderer(() => {
    const { characters, labels, effects } = getExample();
    const maxMagnitude = Math.max(0.01, findMaxMagnitude(effects));
    explainOutputs(getExample());
    textBox.setCharacters(characters, isUnknown);
    textBox.setColours((index) => effects[index] / maxMagnitude);
    const label = isolateText(labels[0]);
    setLegend(
      "occlusion-key",
      `${formatSigned(-maxMagnitude)}: lowers ${label}`,
      "both",
      `${formatSigned(maxMagnitude)}: raises ${label}`,
    );
    cursor.reset(characters.length, findTopIndices(effects, 1)[0]);
  });

  cursor.subscribe(() => {
    const { characters, effects } = getExample();
    getElement("occlusion-effect").replaceChildren(
      createCode(formatGlyph(characters[cursor.step])),
      ` adds ${formatSigned(effects[cursor.step])} to the sum.`,
    );
  });
}
