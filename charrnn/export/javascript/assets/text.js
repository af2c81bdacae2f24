// Conversions between text and symbols: a string of code points, or of one character for each byte.

const TEXT_FORMAT = MODEL.text_format;
const idBySymbol = new Map(MODEL.vocabulary.map((symbol, symbolId) => [symbol, symbolId]));

function getSymbolId(symbol) {
  return idBySymbol.get(symbol) ?? MODEL.unknown_id;
}

/** Return the symbols of `text`, as charrnn reads them from a file. `name` is for error messages. */
function convertToSymbols(text, name) {
  if (TEXT_FORMAT.is_bytes && text instanceof Uint8Array) {
    return Array.from(text, (byte) => String.fromCharCode(byte)).join("");
  }
  if (typeof text !== "string") throw new TypeError(`${name} must be a string, got ${typeof text}`);
  if (TEXT_FORMAT.is_bytes) return convertToSymbols(new TextEncoder().encode(text));
  return text.replace(/^\ufeff/, "").replace(/\r\n?/g, "\n").normalize("NFC");
}

function convertToText(symbols) {
  if (!TEXT_FORMAT.is_bytes) return symbols;
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(convertToBytes(symbols));
}

/** Remove the matches of the model's ignore pattern from each line, and lines that match entirely. */
function removeIgnored(symbols) {
  const { ignore, ignore_error: ignoreError } = TEXT_FORMAT;
  if (ignoreError) throw new Error(`score() is unavailable, because ${ignoreError}`);
  if (!ignore) return symbols;
  // An optional group rejects an empty match and backtracks to a longer one, as Python's re.sub does.
  const pattern = new RegExp(`(?:${ignore.indices.map((index) => ignore.tokens[index]).join("")})?`, "gu");
  const filterLine = (line, index, lines) => {
    const remainder = line.replace(pattern, "");
    return line && !remainder && index < lines.length - 1 ? [] : [remainder];
  };
  return symbols.split("\n").flatMap(filterLine).join("\n");
}

/** Return the records in `symbols`, without leading blank lines and trailing whitespace. */
function splitRecords(symbols) {
  const { record_type: recordType, terminator, whitespace } = TEXT_FORMAT;
  const blankLine = new RegExp(`\n[${whitespace.replace("\n", "")}]*\n`);
  const leadingBlankLines = new RegExp(`^[${whitespace}]*\n`);
  const records = recordType === "file" ? [symbols] : symbols.split(recordType === "paragraph" ? blankLine : terminator);
  return records.map((record) => trimRecord(record).replace(leadingBlankLines, "")).filter(Boolean);
}

function trimRecord(record) {
  let length = record.length;
  while (length && TEXT_FORMAT.whitespace.includes(record[length - 1])) length--;
  return record.slice(0, length);
}
