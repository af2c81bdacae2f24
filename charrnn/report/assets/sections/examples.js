"use strict";
// The menu that selects the example which the following sections explain.

const exampleMenu = new Menu("example", () => exampleMenu.render());
const getExample = () => report.examples[exampleMenu.index];
/** Return an example's characters, followed by null for the end token. */
const appendEndToken = ({ characters }) => [...characters, null];
const isUnknown = (index) => getExample().unknown.includes(index);

/** Call `draw` for the selected example, now and whenever the selection changes. */
function bindExampleRenderer(draw) {
  const lengthNotes = [...document.querySelectorAll("#examples ~ section:not(#training) h2")].map((heading) =>
    heading.insertAdjacentElement("afterend", createElement("p", "small truncation-note")),
  );
  exampleMenu.render = () => {
    const { characters, answer, unknown, inputLength, originalLength } = getExample();
    const expected = report.mistakes?.worst[exampleMenu.index]?.expected;
    const cells = [characters.join(""), answer, expected].filter((text) => text !== undefined);
    setTable("answer", ["Text", "Answer", "Expected"].slice(0, cells.length), [
      cells.map((text) => createElement("div", "prose", isolateText(text))),
    ]);
    const truncationNote =
      inputLength > characters.length
        ? `The network reads the first ${formatNumber(characters.length)}, which are shown, and the n-grams read ${inputLength < originalLength ? `the first ${formatNumber(inputLength)}` : "them all"}.`
        : `Here the model reads only the first ${formatNumber(inputLength)}.`;
    setSentences(
      "example-note",
      model.restore && "The text is shown as the model reads it, without what it was trained to put back.",
      originalLength > characters.length &&
        `The whole text has ${formatNumber(originalLength)} characters. ${truncationNote}`,
      unknown.length > 0 &&
        `The network does not know ${formatNumber(unknown.length)} of the characters, which ${unknown.length === 1 ? "is" : "are"} hatched.`,
    );
    for (const note of lengthNotes)
      note.textContent =
        originalLength > characters.length
          ? `This shows only the first ${formatNumber(characters.length)} of the text's ${formatNumber(originalLength)} characters.`
          : "";
    draw();
  };
  exampleMenu.render();
}

{
  const MAX_PREVIEW_LENGTH = 30; // characters
  const formatPreview = (characters) =>
    isolateText(characters.slice(0, MAX_PREVIEW_LENGTH).join("") + (characters.length > MAX_PREVIEW_LENGTH ? "…" : ""));
  const formatProbability = ({ probabilities }) =>
    model.hasLabelTargets ? `, ${formatPercent(probabilities[0])}` : "";
  exampleMenu.setOptions(
    report.examples.map(
      (entry) => `${formatPreview(entry.characters)} → ${formatPreview([...entry.answer])}${formatProbability(entry)}`,
    ),
  );
  getElement("previous-example").addEventListener("click", () => exampleMenu.selectIndex(exampleMenu.index - 1));
  getElement("next-example").addEventListener("click", () => exampleMenu.selectIndex(exampleMenu.index + 1));
}
