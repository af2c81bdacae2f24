// The n-gram table, whose entries add to the logits of the symbols that followed a context.

/** Return a function that adds the logits for `history`: each recent symbol's id plus 1, latest first. */
function decodeContextTable(table) {
  const keys = accumulateInPlace(decodeIntegers(table.key_gaps));
  const ends = accumulateInPlace(decodeIntegers(table.extra_lengths), 1);
  const [symbolGaps, baseCodes, codeOffsets] = [table.symbol_gaps, table.base_codes, table.code_offsets].map(decodeIntegers);
  const logitsByCode = decodeFloats(table.logits);
  const orderCount = table.logits.shape[1];
  return (logits, history) => {
    let hash = 0n;
    for (let order = 1; order <= history.length; order++) {
      hash = extendHash(hash, BigInt(history[order - 1]));
      const context = order < table.min_order ? -1 : searchSorted(keys, Number(hash));
      if (context < 0) continue;
      for (let entry = context ? ends[context - 1] : 0, symbolId = -1; entry < ends[context]; entry++) {
        symbolId += symbolGaps[entry] + 1;
        logits[symbolId] += logitsByCode[(baseCodes[context] + codeOffsets[entry]) * orderCount + order - table.min_order];
      }
    }
  };
}

/** Replace `values` with the cumulative sums of each value plus `increment`. */
function accumulateInPlace(values, increment = 0) {
  for (let index = 0, total = 0; index < values.length; index++) values[index] = total += values[index] + increment;
  return values;
}

/** Return the index of `key` in the ascending `keys`, or -1. */
function searchSorted(keys, key) {
  let start = 0;
  for (let stop = keys.length; start < stop; ) {
    const middle = (start + stop) >>> 1;
    if (keys[middle] < key) start = middle + 1;
    else stop = middle;
  }
  return keys[start] === key ? start : -1;
}
