"use strict";
{
  const MIN_NORM = 1e-30; // as in gradients.py
  const [{ predictionCount, layers, totalNorms }] = report.flows;
  const maxDistance = Math.min(model.window ?? Infinity, totalNorms.length);
  const formatRatio = (norms, distance) =>
    norms[distance - 1] > MIN_NORM ? formatSignificant(norms[distance - 1] / norms[0], 2) : "next to 0";
  const trimUnderflow = (norms) => norms.slice(0, norms.indexOf(MIN_NORM) + 1 || undefined);
  const shadeFrom = layers.some((norms) => trimUnderflow(norms).length > maxDistance) ? maxDistance : null;

  // An older file may not record that it was fine-tuned, so no sentence speaks of all training.
  const runName = model.isFineTuned ? "Fine-tuning" : "Its last training run";

  if (maxDistance > 1 || shadeFrom) {
    const lines = layers.map((norms, index) => createSeries(`layer ${index}`, trimUnderflow(norms)));
    drawChart("flow-chart", "steps back", "gradient norm", lines, { log: true, shadeFrom });
    const ratios = layers.map((norms, index) => `${formatRatio(norms, maxDistance)} times its size in layer ${index}`);
    setSentences(
      "flow-note",
      `A line is the median over ${formatCount(predictionCount, "prediction")}, or those of them with so long a past.`,
      maxDistance > 1 && `From 1 step back to ${maxDistance}, the gradient goes to ${formatList(ratios)}.`,
      model.window === null
        ? `${runName} used real-time recurrent learning, so no window cut the gradient off.`
        : `${runName} had a window of ${formatCount(model.window, "step")}${shadeFrom ? ", and never followed the gradient into the shaded part" : ""}.`,
      model.isFineTuned && "The base model's training may have had another window.",
      model.ngram_order > 0 &&
        "The loss is the whole model's, but the lines are the network's alone: the table also reads the last few characters, and no gradient flows back through it.",
      layers.flat().includes(MIN_NORM) && `A line ends where the norm falls below ${formatSignificant(MIN_NORM)}.`,
    );
  } else {
    getElement("flow-chart").hidden = true;
    setSentences("flow-note", "The text is too short to look back in.");
  }

  const depth = Math.max(...report.flows.map((flow) => flow.totalNorms.length));
  if (report.models.length > 1 && depth > 1) {
    getElement("flows").hidden = false;
    setSentences(
      "flows-scope",
      report.models.some((candidate) => candidate.ngram_order) &&
        "What a model remembers through its n-gram table has no gradient, and is not shown.",
    );
    const lines = report.flows.map(({ totalNorms }, index) => ({
      ...createSeries(
        formatModelName(report.models[index]),
        trimUnderflow(totalNorms).map((norm) => norm / totalNorms[0]),
      ),
      colour: index,
    }));
    drawChart("flows-chart", "steps back", "share of the gradient", lines, { log: true });
    const distances = [2, 5, 10, 20, 40, 80].filter((distance) => distance <= depth);
    const rows = report.flows.map(({ totalNorms }, index) => [
      formatModelName(report.models[index]),
      `${report.models[index].window ?? "none"}${report.models[index].isFineTuned ? " in fine-tuning" : ""}`,
      ...distances.map((distance) => (distance <= totalNorms.length ? formatRatio(totalNorms, distance) : "")),
    ]);
    setTable("flows-table", ["Model", "Window", ...distances.map((distance) => `${distance} back`)], rows);
  }
}
