// Decoders of the arrays in MODEL.

function decodeBase64(text) {
  return Uint8Array.fromBase64?.(text) ?? convertToBytes(atob(text));
}

/** Return the bytes of `text`, which has one character for each. */
function convertToBytes(text) {
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

/** Decode a Rice code: the low bits of all `length` values, and then their other bits in unary. */
function decodeIntegers({ length, lowBitCount, base64 }) {
  const bytes = decodeBase64(base64);
  const view = new DataView(bytes.buffer);
  const values = new Uint32Array(length);
  let unaryOffset = length * lowBitCount;
  for (let index = 0; index < length; index++) {
    const unaryStart = unaryOffset;
    while (!((bytes[unaryOffset >>> 3] << (unaryOffset++ & 7)) & 0x80));
    const lowOffset = index * lowBitCount;
    const lowBits = ((view.getInt32(lowOffset >>> 3) << (lowOffset & 7)) >>> 8) >>> (24 - lowBitCount);
    values[index] = ((unaryOffset - unaryStart - 1) << lowBitCount) | lowBits;
  }
  return values;
}

function decodeFloats(encoded) {
  const integers = decodeIntegers(encoded);
  const values = new Float32Array(integers.buffer);
  const { step } = encoded;
  for (let index = 0; index < values.length; index++) {
    values[index] = ((integers[index] >>> 1) ^ -(integers[index] & 1)) * step;
  }
  return values;
}
