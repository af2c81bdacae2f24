"use strict";
// A row for each word: its tag, the best alternative, and the occlusion effects.
bindExampleRenderer(() => {
  const CONTEXT_WORD_COUNT = 2;
  const { words, tags, probabilities, effects } = getExample();
  const rows = words.map((word, index) => {
    const formatTag = (rank) => `${isolateText(tags[index][rank])} ${formatPercent(probabilities[index][rank])}`;
    const createEffectChip = (other) => createChip(isolateText(words[other]), formatSigned(effects[index][other]));
    const contextIndices = findTopIndices(effects[index], CONTEXT_WORD_COUNT + 1)
      .filter((other) => other !== index)
      .slice(0, CONTEXT_WORD_COUNT);
    return [
      createElement("div", "prose", isolateText(word)),
      formatTag(0),
      formatTag(1),
      formatSigned(effects[index][index]),
      createElement("div", "", ...contextIndices.map(createEffectChip)),
    ];
  });
  setTable("word-tags", ["Word", "Tag", "Alternative", "Own effect", "Other words"], rows);
});
