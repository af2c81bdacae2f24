"use strict";
{
  const { real, sampled, passageCount, sampleCount, standardError, readLimit } = report.entropy;
  const commonLength = Math.min(real.length, sampled.length);
  // The conclusion is drawn from the displayed values, which are integers in units of their last decimal.
  const decimals = standardError === null ? 2 : clamp(1 - Math.floor(Math.log10(standardError)), 2, 4);
  const roundToUnits = (bits) => Math.round(bits * 10 ** decimals);
  const formatUnits = (units) => (units / 10 ** decimals).toFixed(decimals);
  const [realMean, sampledMean] = [real, sampled].map((bits) => roundToUnits(computeMean(bits.slice(0, commonLength))));

  function formatConclusion() {
    if (standardError === null) return "That is too few passages to tell the two apart.";
    const gap = Math.abs(sampledMean - realMean);
    const error = Math.max(1, roundToUnits(standardError));
    const isSignificant = gap > 2 * error;
    const gapSentence = `The gap is ${formatUnits(gap)} bits, ${isSignificant ? "more than" : "at most"} twice its standard error of ${formatUnits(error)}`;
    if (!isSignificant) return `${gapSentence}, so it could be chance.`;
    return sampledMean > realMean
      ? `${gapSentence}: the model is less sure on its own samples, which is what exposure bias predicts.`
      : `${gapSentence}: the model is surer on its own samples, which is the opposite of what exposure bias predicts. Your text may be unlike its training text, or its samples may keep to easy patterns.`;
  }

  const lines = [createSeries("own samples", sampled), ...(commonLength ? [createSeries("your text", real)] : [])];
  drawChart("entropy-chart", "position", "entropy, bits", lines, { minSpan: 0.1 });
  if (commonLength) {
    setSentences(
      "entropy-note",
      `Over the first ${formatCount(commonLength, "position")}, it averages ${formatUnits(realMean)} bits on ${formatCount(passageCount, "separate passage")} of your text,`,
      `and ${formatUnits(sampledMean)} on ${formatCount(sampleCount, "sample")} of its own.`,
      formatConclusion(),
      readLimit &&
        `The passages come from only the first ${formatCount(readLimit, model.isBytes ? "byte" : "character")} of the input, whatever ${report.lengthOption} is.`,
    );
  } else {
    setSentences(
      "entropy-note",
      `The line is for ${formatCount(sampleCount, "sample")} of its own. One line says nothing of exposure bias: give charrnn inspect a text to set beside it.`,
    );
  }
}
