// The public interface.

const MAX_SAMPLE_ATTEMPTS = 100;

/** The labels that the model can be conditioned on. It is empty for a model without labels. */
export const labels = Object.freeze(MODEL.labels);

/**
 * Return one sample, which starts with `prime`.
 *
 * @param {object} [options]
 * @param {string} [options.prime] The prompt.
 * @param {number} [options.length] The maximum number of new characters. Default: 500, or a whole record.
 * @param {number} [options.temperature] Higher is more random, and 0 is greedy. Default: 1.
 * @param {number} [options.topK] Sample from this many most probable characters. Default: all.
 * @param {number} [options.topP] Nucleus sampling's cumulative probability. Default: 1.
 * @param {string} [options.stop] End the sample just before this text.
 * @param {string} [options.label] One of `labels`. Default: sampled by its frequency in training.
 * @param {number | bigint} [options.seed] Makes the result reproducible. Default: random.
 * @returns {string}
 */
export function sample(options = {}) {
  validateOptions(options, ["prime", "length", "temperature", "topK", "topP", "stop", "label", "seed"]);
  const { prime = "", length, temperature = 1, topK = 0, topP = 1, stop = "", label } = options;
  const { seed = Math.floor(Math.random() * 2 ** 53) } = options;
  for (const [name, value] of Object.entries({ length: length ?? 0, topK, seed })) {
    const isInteger = Number.isInteger(value) || (name === "seed" && typeof value === "bigint");
    validateValue(name, value, isInteger && value >= 0, "an integer of at least 0");
  }
  validateValue("temperature", temperature, Number.isFinite(temperature) && temperature >= 0, "a number of at least 0");
  validateValue("topP", topP, Number.isFinite(topP) && topP > 0 && topP <= 1, "a number above 0 and at most 1");

  const { has_records: hasRecords, record_type: recordType, terminator } = TEXT_FORMAT;
  const prompt = convertToSymbols(prime, "prime");
  const stops = [convertToSymbols(stop, "stop"), hasRecords && recordType !== "file" && terminator].filter(Boolean);
  const drawUniform = createRandom(seed);
  const labelId = labels.length && label == null ? sampleIndex(MODEL.label_counts, drawUniform()) : getLabelId(label);
  const maxLength = length ?? MODEL.default_length;
  for (let attempt = 0; attempt < (temperature ? MAX_SAMPLE_ATTEMPTS : 1); attempt++) {
    const stream = new Stream(labelId).readSymbols(prompt);
    const { symbols, isFinished } = generateSymbols(stream, maxLength, stops, { temperature, topK, topP }, drawUniform);
    // A record is rejected if it is blank, or if the default length truncated it.
    if (!hasRecords || (isFinished ? trimRecord(prompt + symbols) : length != null)) {
      return convertToText(prompt + symbols);
    }
  }
  throw new Error(`every sampled record was blank or exceeded ${maxLength} characters; change temperature or length`);
}

/**
 * Return the loss on `text` in bits per character, as `charrnn eval` does. Lower is more familiar.
 *
 * @param {string} text
 * @param {{label?: string}} [options] A model with labels requires `label`.
 * @returns {number}
 */
export function score(text, options = {}) {
  validateOptions(options, ["label"]);
  const labelId = getLabelId(options.label);
  const symbols = removeIgnored(convertToSymbols(text, "text"));
  let nats = 0;
  let symbolCount = 0;
  const addLoss = (stream, symbolId) => {
    const logits = stream.computeLogits();
    nats += computeLogSumExp(logits) - logits[symbolId];
    symbolCount++;
  };
  for (const sequence of TEXT_FORMAT.has_records ? splitRecords(symbols) : [symbols]) {
    const stream = new Stream(labelId);
    for (const symbol of sequence) {
      const symbolId = getSymbolId(symbol);
      addLoss(stream, symbolId);
      if (symbolId === MODEL.unknown_id) nats += 8 * Math.LN2 * new TextEncoder().encode(symbol).length;
      stream.advance(symbolId);
    }
    if (TEXT_FORMAT.has_records) addLoss(stream, MODEL.end_id);
  }
  if (!symbolCount) throw new RangeError("text has no characters to score");
  return nats / symbolCount / Math.LN2;
}

/**
 * Return the distribution of the character after `text`, the most probable first. The end of a
 * record is "<end>", and the unknown symbol is "<unknown>".
 *
 * @param {string} [text]
 * @param {{label?: string}} [options] A model with labels requires `label`.
 * @returns {{text: string, probability: number}[]}
 */
export function predict(text = "", options = {}) {
  validateOptions(options, ["label"]);
  const logits = new Stream(getLabelId(options.label)).readSymbols(convertToSymbols(text, "text")).computeLogits();
  const logTotal = computeLogSumExp(logits);
  const predictions = MODEL.vocabulary.map((symbol, symbolId) => ({
    text: symbol ?? (symbolId === MODEL.end_id ? "<end>" : "<unknown>"),
    probability: Math.exp(logits[symbolId] - logTotal),
  }));
  return predictions.sort((first, second) => second.probability - first.probability);
}

/** Return the index of `label`, or -1 for a model without labels. Letter case is ignored if unambiguous. */
function getLabelId(label) {
  if (!labels.length) {
    validateValue("label", label, label == null || label === "", "omitted for a model without labels");
    return -1;
  }
  if (labels.includes(label)) return labels.indexOf(label);
  const matches = labels.filter((name) => label != null && name.toLowerCase() === String(label).toLowerCase());
  validateValue("label", label, matches.length === 1, `one of the exported labels, such as ${formatValue(labels[0])}`);
  return labels.indexOf(matches[0]);
}

function validateOptions(options, names) {
  if (typeof options !== "object" || !options) {
    throw new TypeError(`options must be an object such as {${names[0]}: "..."}, got ${formatValue(options)}`);
  }
  for (const name of Object.keys(options)) {
    if (!names.includes(name)) throw new TypeError(`unknown option ${name}; the options are ${names.join(", ")}`);
  }
}

function validateValue(name, value, isValid, requirement) {
  if (!isValid) throw new RangeError(`${name} must be ${requirement}, got ${formatValue(value)}`);
}

function formatValue(value) {
  return typeof value === "string" ? JSON.stringify(value) : String(value);
}
