// The network: embeddings, recurrent layers and a head.

const embedding = decodeFloats(MODEL.embedding); // the rows of the symbols, then those of the labels
const embeddingSize = MODEL.embedding.shape[1];
const projections = createLinearLayers(MODEL.linear_layers); // W_ih and W_hh of each layer
const applyHead = projections.pop();
const addContextLogits = MODEL.contexts && decodeContextTable(MODEL.contexts);

/** The state of one sequence, after the start symbol. `labelId` is -1 for a model without labels. */
class Stream {
  #history = [];
  #labelVector = new Float32Array(embeddingSize);
  #input = new Float32Array(embeddingSize);
  #layers = Array.from({ length: projections.length / 2 }, (_, index) => {
    const state = new Float32Array(MODEL.state_count * MODEL.hidden_size);
    const [projectInput, projectState] = projections.slice(2 * index);
    return { projectInput, projectState, state, hidden: state.subarray(0, MODEL.hidden_size) };
  });

  constructor(labelId) {
    if (labelId >= 0) this.#labelVector = embedding.subarray((MODEL.vocabulary.length + labelId) * embeddingSize);
    this.advance(MODEL.start_id);
  }

  advance(symbolId) {
    if (this.#history.unshift(symbolId + 1) > MODEL.ngram_order) this.#history.pop();
    let input = this.#input;
    for (let index = 0; index < embeddingSize; index++) {
      input[index] = embedding[symbolId * embeddingSize + index] + this.#labelVector[index];
    }
    for (const { projectInput, projectState, state, hidden } of this.#layers) {
      updateState(projectInput(input), projectState(hidden), state, hidden.length);
      input = hidden;
    }
  }

  /** Advance by each of `symbols`, and return this stream. */
  readSymbols(symbols) {
    for (const symbol of symbols) this.advance(getSymbolId(symbol));
    return this;
  }

  /** Return the next symbol's logits. They are valid until the next call on any stream. */
  computeLogits() {
    const logits = applyHead(this.#layers.at(-1).hidden);
    addContextLogits?.(logits, this.#history);
    return logits;
  }
}

function findMaximum(values) {
  let maximum = -Infinity;
  for (let index = 0; index < values.length; index++) if (values[index] > maximum) maximum = values[index];
  return maximum;
}

function computeLogSumExp(logits) {
  const maximum = findMaximum(logits);
  let total = 0;
  for (let index = 0; index < logits.length; index++) total += Math.exp(logits[index] - maximum);
  return maximum + Math.log(total);
}
