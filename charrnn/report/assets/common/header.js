"use strict";
// The header: a summary of the model and its input, the navigation, and the legend of special glyphs.
{
  const roleSuffix = model.isSupervised ? ` ${model.noun}` : "";
  document.title = `${formatModelName(model, String)}: ${formatArchitecture(model)}${roleSuffix}`;
  setSentences("heading", `Inside ${formatModelName(model)}`);
  setSentences(
    "about",
    `A ${formatArchitecture(model)}${roleSuffix} with ${formatCount(model.parameters, "parameter")},`,
    `${model.isFineTuned ? "fine-tuned from another model" : "trained"} for ${formatCount(getLastStep(model), "step")}.`,
    model.step < getLastStep(model) &&
      `It keeps the weights of step ${formatNumber(model.step)}, which validation chose.`,
    model.label && `It is conditioned on the label “${isolateText(model.label)}”.`,
    model.ngram_order > 0 && `A table of n-grams adds its own logits to the network's.`,
  );

  if (report.characters) {
    const source = report.isSample
      ? "of its own writing"
      : report.isTruncated
        ? "from the start of a longer text"
        : "of your text";
    const formattedLength = formatCount(report.characters.length, model.isBytes ? "byte" : "character");
    setSentences(
      "about-text",
      `It reads ${formattedLength} ${source}, at ${formatFixed(computeMean(report.bits))} bits each on average.`,
      model.hasIgnorePattern && !report.isSample && "Whatever it was trained to ignore is left out.",
    );
  } else if (report.mistakes) {
    setSentences(
      "about-text",
      `It is evaluated on all of your table, and ${formatCount(report.examples.length, "text")} can be inspected: its worst mistakes, and then the first rows.`,
    );
  } else if (report.examples) {
    setSentences(
      "about-text",
      `It reads ${formatCount(report.examples.length, "text")} ${report.isTruncated ? "from the start of a longer" : "of your"} input.`,
    );
  } else {
    setSentences(
      "about-text",
      `To see it at work, give charrnn inspect a file of texts to ${model.task}, one on each line.`,
    );
  }

  if (report.truncationNote)
    for (const section of document.querySelectorAll("header, [data-reads-input]")) {
      const note = createElement("p", "small truncation-note", report.truncationNote);
      section.querySelector("#about-text, h2, .card").after(note);
    }

  const links = [...document.querySelectorAll("section[data-name]")].map(({ id, dataset }) =>
    Object.assign(createElement("a", "", dataset.name), { href: `#${id}` }),
  );
  getElement("contents").replaceChildren(...links);

  const marks = [
    ["␣", "a space"],
    report.characters && ["↵", "a line break"],
    report.characters && report.endId !== null && ["∎", "a record's end"],
    report.examples && ["∎", "a text's end"],
    report.examples && model.hasAlignedTargets && !model.target_separator && ["∅", "nothing"],
    report.characters && (model.isBytes ? ["\\xc3", "a byte, in hexadecimal"] : ["�", "any unknown character"]),
    !model.isBytes && ["‹200b›", "an invisible character's code"],
  ];
  if (report.characters || report.examples)
    getElement("marks").replaceChildren("Marks: ", ...marks.filter(Boolean).map((mark) => createChip(...mark)));
}
