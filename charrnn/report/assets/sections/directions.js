"use strict";
{
  const directions = model.direction === "both" ? ["forward", "backward"] : ["forward"];
  const contributionTexts = directions.map((direction) => new TextBox(`${direction}-text`, cursor));
  const neighbourText = new TextBox("neighbours-text", cursor);
  const getTaggedCharacters = () => appendEndToken(getExample()).slice(0, getExample().tags.length); // an edit may append to the text
  const hasRunnerUp = (step) => getExample().tags[step].length > 1;
  let states; // (characters, directions, units)

  function getHiddenState(step, direction) {
    const { unitCount } = getExample();
    return [...states.subarray((step * directions.length + direction) * unitCount)].slice(0, unitCount);
  }

  function createColumnNodes(step) {
    const { tags, probabilities, characters } = getExample();
    const incomingArrows = [
      createArrow("across", step === 0 ? "0" : ""),
      createArrow("across back", step === characters.length ? "0" : ""),
    ];
    const rows = directions.map((_, i) =>
      createElement("div", "direction", incomingArrows[i], createSquares(getHiddenState(step, i))),
    );
    const candidates = tags[step].map((tag, rank) => ({
      text: formatGlyphs(tag),
      probability: probabilities[step][rank],
      isHighlighted: rank === 0,
    }));
    return [
      createCandidateList(candidates),
      createArrow("up", "W", "head"),
      createElement("div", "node", ...rows),
      createArrow("up", ""),
      createElement("div", "node input", formatGlyph(getTaggedCharacters()[step])),
    ];
  }
  const tagLengths = report.examples.flatMap(({ tags }) => tags.flat().map((tag) => formatGlyphs(tag).length));
  drawUnrolledNetwork("columns", createColumnNodes, findMaxMagnitude(tagLengths));

  function showValues() {
    const unitIndices = range(getExample().unitCount);
    const titles = ["Forward, the upper squares", "Backward, the lower squares"];
    getElement("chain-values").replaceChildren(
      ...directions.map((name, i) =>
        createUnitTable(directions.length > 1 ? titles[i] : "Forward", unitIndices, getHiddenState(cursor.step, i)),
      ),
    );
  }

  function showContributions() {
    const [tags, contributions, bias] = [getExample().tags, getExample().contributions, getExample().bias].map(
      (values) => values[cursor.step],
    );
    const prefixNodes = [
      "At ",
      createCode(formatGlyph(getTaggedCharacters()[cursor.step])),
      ", ",
      createCode(formatGlyphs(tags[0])),
    ];
    if (!hasRunnerUp(cursor.step))
      return getElement("contributions").replaceChildren(...prefixNodes, " is the only edit allowed.");
    const parts = [
      ...contributions.map((contribution, i) => `${formatSigned(contribution)} from the ${directions[i]} state`),
      `${formatSigned(bias)} from the bias`,
    ];
    getElement("contributions").replaceChildren(
      ...prefixNodes,
      " leads ",
      createCode(formatGlyphs(tags[1])),
      ` by ${formatFixed(sum(contributions) + bias)}: ${formatList(parts)}.`,
    );
  }

  function showNeighbours() {
    const { step } = cursor;
    const { characters, contextRadius } = getExample();
    const effects = hasRunnerUp(step) ? getExample().effects[step] : [];
    const startIndex = Math.max(0, step - contextRadius);
    const maxMagnitude = Math.max(0.01, findMaxMagnitude(effects));
    neighbourText.setColours((index) => effects[index - startIndex] / maxMagnitude);
    setLegend(
      "neighbours-key",
      `${formatSigned(-maxMagnitude)}: for the runner-up`,
      "both",
      `${formatSigned(maxMagnitude)}: for the tag`,
      effects.length < getTaggedCharacters().length && "not measured",
    );
    const formatOffset = (offset) => (offset ? `${Math.abs(offset)} ${offset < 0 ? "before" : "after"}` : "itself");
    const effectChips = findStrongestIndices(effects).map((i) =>
      createChip(
        formatGlyph(characters[startIndex + i]),
        `${formatOffset(startIndex + i - step)}, ${formatSigned(effects[i])}`,
      ),
    );
    getElement("neighbours-note").replaceChildren(
      effectChips.length
        ? `Strongest, within ${contextRadius} characters: `
        : `No character within ${contextRadius} changes it.`,
      ...effectChips,
    );
  }
  [showValues, showContributions, showNeighbours].forEach((listener) => cursor.subscribe(listener));

  bindExampleRenderer(() => {
    const { contributions, tags, characters, unitCount } = getExample();
    const maxMagnitude = Math.max(0.01, findMaxMagnitude(contributions.filter((_, step) => hasRunnerUp(step)).flat()));
    states = decodeQuantized(getExample().states);
    [...contributionTexts, neighbourText].forEach((text) => text.setCharacters(getTaggedCharacters(), isUnknown));
    contributionTexts.forEach((text, i) =>
      text.setColours((step) => hasRunnerUp(step) && contributions[step][i] / maxMagnitude),
    );
    setLegend(
      "contributions-key",
      `${formatSigned(-maxMagnitude)}: for the runner-up`,
      "both",
      `${formatSigned(maxMagnitude)}: for the tag`,
      !tags.every((_, step) => hasRunnerUp(step)) && "no runner-up",
    );
    setSentences(
      "chain-note",
      `These are the marked step's squares, with each unit's number and value: ${unitCount} of ${formatCount(model.hidden, "unit")}${model.layers > 1 ? " in the top layer" : ""}.`,
    );
    // Start at the first character that an edit changes, which is more informative than an unchanged one.
    cursor.reset(
      tags.length,
      model.target_separator
        ? 0
        : Math.max(
            0,
            characters.findIndex((character, step) => tags[step][0] !== character),
          ),
    );
  });

  getElement("backward").hidden = directions.length === 1;
  setLegend("chain-key", "A square is one unit's h: −1", "both", "+1");
  setSentences(
    "directions-about",
    directions.length > 1
      ? "The text is read twice, with separate weights: forward from its start, and backward from its end. The two states side by side know both what came before a character and what follows."
      : "This tagger reads only forward, so a tag cannot depend on what follows its character.",
  );
  setSentences("tags-about", !model.target_separator && "A tag is an edit, shown as what it makes of its character.");
  setSentences(
    "mixing",
    directions.length > 1 &&
      (model.layers > 1
        ? "These are the top layer's states. Each reads both directions of the layer below, so each knows something of both sides."
        : "The forward state has read as far as the character, and the backward one from the end back to it."),
  );
}
