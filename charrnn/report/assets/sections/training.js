"use strict";
{
  const OVERFITTING_THRESHOLD = 0.02; // a smaller relative increase in the validation loss counts as noise
  const { models } = report;
  const isComparison = models.length > 1;
  const xAxisMenu = new Menu("x-axis", draw);
  const rangeMenu = new Menu("loss-range", draw);
  const getValidationEntries = ({ history }) => history.filter((entry) => entry.val_loss !== null);
  const findBestEntry = (entries) => entries.reduce((best, entry) => (entry.val_loss < best.val_loss ? entry : best));
  const unit = model.isSupervised ? "prediction" : model.isBytes ? "byte" : "character";
  const lossLabel = model.hasNumericTargets ? "relative squared error" : `nats per ${unit}`;

  function draw() {
    const [xKey, xLabel] = [
      ["step", "step"],
      ["chars", "characters read"],
    ][xAxisMenu.index];
    const createLines = (key, metricName, style, startFraction = 0) =>
      models.flatMap(({ name, history }, modelIndex) => {
        const entries = history.filter(
          (entry) => entry[key] !== null && entry[xKey] >= startFraction * history.at(-1)[xKey],
        );
        const label = isComparison ? [isolateText(name), style && metricName].filter(Boolean).join(", ") : metricName;
        const [xs, ys] = [xKey, key].map((column) => entries.map((entry) => entry[column]));
        return entries.length ? [{ label, xs, ys, ...(isComparison && { colour: modelIndex, ...style }) }] : [];
      });
    const startFraction = rangeMenu.index / 10; // of each run's length
    const losses = [
      ...createLines("train_loss", "training", { isDashed: true }, startFraction),
      ...createLines("val_loss", "validation", {}, startFraction),
    ];
    drawChart("loss-chart", xLabel, lossLabel, losses, { minSpan: 0.01 });
    drawChart("rate-chart", xLabel, "learning rate", createLines("learning_rate", "rate"), { height: 200 });
    drawChart("norm-chart", xLabel, "gradient norm", createLines("grad_norm", "before clipping"), { height: 200 });
  }

  function formatOutcome() {
    const entries = getValidationEntries(model);
    if (!entries.length) return "It has no validation loss, so nothing here shows how it does on new text.";
    const best = findBestEntry(entries);
    const last = entries.at(-1);
    const bestPhrase = `was lowest at step ${formatNumber(best.step)}, with ${best.val_loss.toFixed(3)}`;
    if (best === last) return `Its validation loss ${bestPhrase}, the last time that it was measured.`;
    const isOverfitting =
      last.val_loss > (1 + OVERFITTING_THRESHOLD) * best.val_loss && last.train_loss < best.train_loss;
    const summary = `Its validation loss ${bestPhrase}, and ${last.val_loss.toFixed(3)} at step ${formatNumber(last.step)}.`;
    return isOverfitting ? `${summary} Meanwhile the training loss fell, which is the sign of overfitting.` : summary;
  }

  /** Return `statement` if `predicate` holds for any model, naming those models unless it holds for all. */
  function formatCaveat(predicate, statement) {
    const names = models.filter(predicate).map(({ name }) => isolateText(name));
    return (
      names.length > 0 &&
      (names.length < models.length ? `For ${formatList(names)}, the ${statement}` : `The ${statement}`)
    );
  }

  setSentences(
    "training-about",
    model.hasNumericTargets
      ? "The loss is the mean squared error, as a fraction of the targets' variance."
      : `The loss is in nats: −ln of the probability given to the right ${unit === "prediction" ? "answer" : unit}.`,
    formatCaveat((candidate) => candidate.hasDropout, "training loss is measured with dropout on."),
    formatCaveat(
      (candidate) => candidate.scheduledSampling,
      "training loss is measured with some of the model's own guesses as inputs.",
    ),
    formatCaveat(
      (candidate) => candidate.isFineTuned,
      "curves cover only the fine-tuning, not the base model's training.",
    ),
    formatCaveat((candidate) => candidate.label, "losses are over all labels."),
    formatCaveat((candidate) => candidate.ngram_order, "losses are those of the network and the table together."),
    model.hasNgramModel && "The training loss is the network's alone, while validation adds the n-grams' votes.",
    isComparison && "Losses can be compared only between models that were trained and validated on the same text.",
  );
  if (isComparison) {
    getElement("runs").hidden = false;
    const rows = models.map((candidate) => {
      const best = getValidationEntries(candidate).length && findBestEntry(getValidationEntries(candidate));
      const loss = best ? `${best.val_loss.toFixed(3)} at step ${formatNumber(best.step)}` : "none";
      return [
        isolateText(candidate.name),
        loss,
        formatNumber(getLastStep(candidate)) + (candidate.isFineTuned ? " of fine-tuning" : ""),
        formatArchitecture(candidate) + (candidate.ngram_order ? " with an n-gram table" : ""),
        formatNumber(candidate.parameters),
      ];
    });
    setTable("runs-table", ["Model", "Lowest validation loss", "Steps", "Network", "Parameters"], rows);
  } else {
    setSentences("training-note", formatOutcome());
  }
  xAxisMenu.setOptions(["steps", "characters read"]);
  // A comparison skips the initial loss drop by default, because its scale hides the differences between models.
  rangeMenu.setOptions(["from the start", "after the first tenth"], Number(isComparison));
  if (models.some(({ history }) => history.length)) draw();
}
