// Ancestral sampling.

const sampleWeights = new Float64Array(MODEL.vocabulary.length);

/** Return a function that returns the next uniform number in [0, 1) of the stream `seed`. */
function createRandom(seed) {
  const key = drawBits(BigInt(seed), 0n);
  let counter = 0n;
  return () => Number(drawBits(key, ++counter) >> 11n) * 2 ** -53;
}

/** Return an index with a probability proportional to its weight, by inverting the CDF at `uniform`. */
function sampleIndex(weights, uniform) {
  let total = 0;
  for (let index = 0; index < weights.length; index++) total += weights[index];
  let index = 0;
  for (let cumulative = weights[0]; cumulative <= uniform * total; ) cumulative += weights[++index];
  return index;
}

/** Sample from `logits`, after the temperature, top-k and top-p in that order. Filters keep ties. */
function sampleSymbolId(logits, { temperature, topK, topP }, uniform) {
  for (const symbolId of MODEL.banned_ids) logits[symbolId] = -Infinity;
  const maximum = findMaximum(logits);
  if (temperature === 0) return logits.indexOf(maximum);
  for (let index = 0; index < logits.length; index++) {
    sampleWeights[index] = Math.exp((logits[index] - maximum) / temperature);
  }
  if (topK || topP < 1) {
    const descending = sampleWeights.slice().sort().reverse();
    const topWeights = descending.filter((weight) => weight >= (descending[topK - 1] ?? 0));
    const threshold = topP * topWeights.reduce((total, weight) => total + weight);
    let cumulative = 0;
    const cutoff = topWeights.find((weight) => (cumulative += weight) >= threshold);
    sampleWeights.forEach((weight, index) => (sampleWeights[index] = weight < cutoff ? 0 : weight));
  }
  return sampleIndex(sampleWeights, uniform);
}

/** Return up to `maxLength` new `symbols` from `stream`, and whether an end symbol or a stop ended them. */
function generateSymbols(stream, maxLength, stops, filters, drawUniform) {
  const suffixLength = Math.max(0, ...stops.map((stop) => stop.length));
  let symbols = "";
  let suffix = ""; // of `symbols`, because a search of the whole string would copy it at each step
  for (let length = 0; length < maxLength; length++) {
    const symbolId = sampleSymbolId(stream.computeLogits(), filters, drawUniform());
    if (symbolId === MODEL.end_id) return { symbols, isFinished: true };
    symbols += MODEL.vocabulary[symbolId];
    if (suffixLength) {
      suffix = (suffix + MODEL.vocabulary[symbolId]).slice(-suffixLength);
      const stopLength = Math.max(...stops.map((stop) => (suffix.endsWith(stop) ? stop.length : 0)));
      if (stopLength) return { symbols: symbols.slice(0, -stopLength), isFinished: true };
    }
    stream.advance(symbolId);
  }
  return { symbols, isFinished: false };
}
