// Linear layers. A matrix is stored in panels of PANEL_ROWS rows, each in column-major order.

const PANEL_ROWS = MODEL.panel_rows;

/**
 * Return `heap`, of at least `floatCount` floats, and `matvec(weights, input, inputEnd, output,
 * outputEnd)`, which writes the product of a matrix and a vector. Its arguments are byte addresses.
 */
function createKernel(floatCount) {
  try {
    const memory = new WebAssembly.Memory({ initial: Math.ceil(floatCount / 16384) });
    const kernelModule = new WebAssembly.Module(decodeBase64(MODEL.kernel));
    const { matvec } = new WebAssembly.Instance(kernelModule, { env: { memory } }).exports;
    return { heap: new Float32Array(memory.buffer), matvec };
  } catch {
    // WebAssembly is disabled, for example by the page's Content Security Policy.
    const heap = new Float32Array(floatCount);
    return { heap, matvec: (...addresses) => runScalarMatvec(heap, ...addresses.map((n) => n >>> 2)) };
  }
}

/** Compute `matvec` on float indices. It rounds as the SIMD kernel does, so samples are the same. */
function runScalarMatvec(heap, weights, input, inputEnd, output, outputEnd) {
  heap.fill(0, output, outputEnd);
  for (; output < outputEnd; output += PANEL_ROWS) {
    for (let column = input; column < inputEnd; column++) {
      const value = heap[column];
      for (let row = output; row < output + PANEL_ROWS; row++) heap[row] += Math.fround(heap[weights++] * value);
    }
  }
}

/**
 * Return a function for each of the encoded `matrices`, whose last column is the bias. It maps an
 * input vector to an output vector, which is valid until its next call.
 */
function createLinearLayers(matrices) {
  let floatCount = 0;
  const allocateFloats = (count) => {
    const offset = floatCount;
    floatCount += Math.ceil(count / PANEL_ROWS) * PANEL_ROWS;
    return offset;
  };
  const layouts = matrices.map(({ shape: [rowCount, columnCount] }) => {
    const [input, output] = [columnCount, rowCount].map(allocateFloats);
    const outputEnd = floatCount;
    return { input, output, outputEnd, weights: allocateFloats((outputEnd - output) * columnCount) };
  });
  const { heap, matvec } = createKernel(floatCount);
  return matrices.map((matrix, index) => {
    const [rowCount, columnCount] = matrix.shape;
    const { input, output, outputEnd, weights } = layouts[index];
    packMatrix(heap.subarray(weights), decodeFloats(matrix), rowCount, columnCount);
    heap[input + columnCount - 1] = 1;
    const outputVector = heap.subarray(output, output + rowCount);
    return (inputVector) => {
      heap.set(inputVector, input);
      matvec(4 * weights, 4 * input, 4 * (input + columnCount), 4 * output, 4 * outputEnd);
      return outputVector;
    };
  });
}

function packMatrix(panels, values, rowCount, columnCount) {
  for (let row = 0; row < rowCount; row++) {
    const start = (row - (row % PANEL_ROWS)) * columnCount + (row % PANEL_ROWS);
    for (let column = 0; column < columnCount; column++) {
      panels[start + column * PANEL_ROWS] = values[row * columnCount + column];
    }
  }
}
