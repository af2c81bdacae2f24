"use strict";
// The error count, the confusion matrix, and the wrong predictions with the highest probability.
{
  const { exampleCount, wrongCount, worst, confusion } = report.mistakes;
  const unit = model.hasMultipleReferences ? "distinct text" : "row";
  // One mistake must not round to an accuracy of 100%.
  const accuracy = Math.min(100 * (1 - wrongCount / exampleCount), wrongCount ? 99.99 : 100).toFixed(2);
  setSentences(
    "mistake-count",
    `The model gets ${formatNumber(wrongCount)} of ${formatCount(exampleCount, unit)} wrong, so its accuracy is ${accuracy}%.`,
  );

  if (confusion) {
    const { labels, otherCount, counts } = confusion;
    const names = [...labels.map(isolateText), formatCount(otherCount, "other")];
    const createHeading = (scope, text, title = "") => Object.assign(createElement("th", "", text), { scope, title });
    const createRow = (row, expected) => {
      const total = sum(row);
      const cells = row.map((count, predicted) => {
        const cell = createElement("td", "", count ? formatNumber(count) : "");
        const isPooled = expected === labels.length && predicted === expected;
        cell.title = `${names[expected]} → ${names[predicted]}`;
        return count && !isPooled
          ? applyColour(cell, (expected === predicted ? -0.7 : 0.7) * Math.sqrt(count / total))
          : cell;
      });
      const heading = createElement("div", "", createElement("bdi", "", names[expected]), ` ${expected + 1}`);
      return createElement("tr", "", createHeading("row", heading), ...cells);
    };
    const headings = counts.map((_, index) => createHeading("col", `${index + 1}`, names[index]));
    getElement("confusion").replaceChildren(
      createElement("tr", "", createHeading("col", ""), ...headings),
      ...counts.map(createRow),
    );
    setSentences(
      "confusion-note",
      "Each row is an expected label, and each column the predicted label with that number. Blue is right and orange is wrong.",
      otherCount > 0 && "The labels of the commonest confusions are shown. The last row and column pool the others.",
    );
    getElement("confusion-part").hidden = false;
  }

  // The listed mistakes are the first of the page's examples.
  const openExample = (index) => {
    exampleMenu.selectIndex(index);
    getElement("answer").scrollIntoView({ block: "center" });
    exampleMenu.select.focus({ preventScroll: true });
  };
  const createText = (text) => createElement("div", "prose", isolateText(text));
  const rows = worst.map(({ line, expected, answer, probability }, index) => [
    createButton(() => openExample(index), createText(report.examples[index].characters.join(""))),
    createText(expected),
    createElement(
      "div",
      "",
      createText(answer),
      createElement("small", "", `${formatPercent(probability)}, line ${formatNumber(line)}`),
    ),
  ]);
  setTable("worst", ["Text", "Expected", "Answer"], rows);
  const scopeSentence =
    worst.length < wrongCount
      ? `These are the ${worst.length} wrong answers with the highest probability.`
      : "These are all the wrong answers, the most probable first.";
  setSentences("worst-note", scopeSentence, "Choose a text to see how the model reads it.");
  getElement("worst-part").hidden = !worst.length;
}
