"use strict";
{
  const [networkText, ngramText, poolingText] = ["network-text", "ngrams-text", "pooling-text"].map(
    (id) => new TextBox(id, cursor),
  );
  const getMargin = ({ logits }) => logits[0] - logits[1];
  const sumEffects = ({ network, ngrams }) => network.effects.map((effect, index) => effect + ngrams.effects[index]);

  function explainMargin({ labels, probabilities, network, ngrams }) {
    const rows = labels.map((label, rank) => [
      isolateText(label),
      ...[network.logits[rank], ngrams.logits[rank], network.logits[rank] + ngrams.logits[rank]].map(formatSigned),
      formatPercent(probabilities[rank]),
    ]);
    setTable("logits", ["Label", "Network", "N-grams", "Sum", "Probability"], rows);
    const [label, runnerUp, networkLabel, ngramLabel] = [labels[0], labels[1], network.topLabel, ngrams.topLabel].map(
      isolateText,
    );
    setSentences(
      "margin",
      `${label} leads ${runnerUp} by ${formatFixed(getMargin(network) + getMargin(ngrams))}:`,
      `${formatSigned(getMargin(network))} from the network, and ${formatSigned(getMargin(ngrams))} from the n-grams.`,
      networkLabel === ngramLabel
        ? `Alone, each would say ${ngramLabel}.`
        : `Alone, the network would say ${networkLabel}, and the n-grams ${ngramLabel}.`,
    );
  }

  bindExampleRenderer(() => {
    const { characters, labels, network, ngrams, pooling } = getExample();
    const maxMagnitude = Math.max(0.01, findMaxMagnitude([...network.effects, ...ngrams.effects]));
    const maxWeight = findMaxMagnitude(pooling);
    explainMargin(getExample());
    for (const [textBox, { effects }] of [
      [networkText, network],
      [ngramText, ngrams],
    ]) {
      textBox.setCharacters(characters, isUnknown);
      textBox.setColours((index) => effects[index] / maxMagnitude);
    }
    poolingText.setCharacters(appendEndToken(getExample()), isUnknown);
    poolingText.setColours((index) => pooling[index] / maxWeight);
    setLegend(
      "effects-key",
      `${formatSigned(-maxMagnitude)}: for ${isolateText(labels[1])}`,
      "both",
      `${formatSigned(maxMagnitude)}: for ${isolateText(labels[0])}`,
    );
    setLegend("pooling-key", "0%", "warm", formatPercent(maxWeight));

    const totals = sumEffects(getExample());
    const topIndices = findStrongestIndices(totals);
    const createPinButton = (index) =>
      createButton(
        () => cursor.pin(index),
        createChip(formatGlyph(characters[index]), `at ${index + 1}, ${formatSigned(totals[index])}`),
      );
    getElement("effects-note").replaceChildren(
      topIndices.length ? "Strongest, in both together: " : "No single character changes the lead.",
      ...topIndices.map(createPinButton),
    );
    cursor.reset(characters.length + 1, topIndices[0]);
  });

  function showValues() {
    const { network, ngrams, pooling } = getExample();
    const { step } = cursor;
    const createGlyph = () => createCode(formatGlyph(appendEndToken(getExample())[step]));
    const effect =
      step < network.effects.length
        ? ` adds ${formatSigned(sumEffects(getExample())[step])} to the lead: ${formatSigned(network.effects[step])} in the network, and ${formatSigned(ngrams.effects[step])} in the n-grams.`
        : " is the end, which cannot be hidden.";
    getElement("effect").replaceChildren(createGlyph(), effect);
    getElement("pooled").replaceChildren(
      "The state at ",
      createGlyph(),
      ` has ${formatPercent(pooling[step])} of the weight.`,
    );
  }
  cursor.subscribe(showValues);
}
