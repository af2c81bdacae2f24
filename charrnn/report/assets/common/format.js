"use strict";
// Formatting of numbers, characters and models.

const formatNumber = (value) => value.toLocaleString("en");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatList = (items) => new Intl.ListFormat("en-GB").format(items);

function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.001) return "<0.1%";
  if (fraction >= 0.995 && fraction < 1) return ">99%";
  return `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.01 ? 1 : 0)}%`;
}

function formatFixed(value) {
  return value
    .toFixed(2)
    .replace(/^-(?=0\.00)/, "")
    .replace("-", "−");
}
const formatSigned = (value) => formatFixed(value).replace(/^\d/, "+$&");

/** Format `value` to `significantDigits`, in exponential notation if it is very small or large. */
function formatSignificant(value, significantDigits = 3) {
  const rounded = Number(value.toPrecision(significantDigits));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return (
    isPlain ? rounded.toLocaleString("en", { maximumSignificantDigits: significantDigits }) : rounded.toExponential()
  ).replaceAll("-", "−");
}

/** Return `character` for running text, with a visible glyph for a non-printing one. null is the end token. */
function escapeCharacter(character) {
  if (character === null) return "∎";
  const codePoint = character.codePointAt(0);
  const specialGlyph = { "\n": "↵", "\t": "⇥" }[character];
  if (specialGlyph) return specialGlyph;
  if (codePoint < 32) return String.fromCharCode(0x2400 + codePoint);
  if (model.isBytes && codePoint > 126) return `\\x${codePoint.toString(16)}`;
  return /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/u.test(character) ? `‹${codePoint.toString(16)}›` : character;
}

/** Format a standalone `character`, for which a space or a combining mark also needs a visible glyph. */
const formatGlyph = (character) => formatGlyphs([character]);
const formatGlyphs = (text) =>
  [...text]
    .map(escapeCharacter)
    .join("")
    .replace(/\p{Zs}/gu, "␣")
    .replace(/^\p{M}/u, "◌$&") || "∅";
const formatSymbol = (id) =>
  report.symbols[id] === null && id !== report.endId ? "�" : formatGlyph(report.symbols[id]);

/** Wrap user `text` in Unicode bidi isolates, so that right-to-left text cannot reorder its sentence. */
const isolateText = (text) => `\u2068${[...text].map(escapeCharacter).join("")}\u2069`;

/** Return a model's name, with the label that it is conditioned on. `formatText` formats each of the two. */
const formatModelName = ({ name, label }, formatText = isolateText) =>
  formatText(name) + (label ? ` (${formatText(label)})` : "");

function formatArchitecture({ cell, layers, hidden }) {
  const name = { vanilla: "vanilla RNN", jordan: "Jordan network" }[cell] ?? cell.toUpperCase();
  return `${layers}×${hidden} ${name}`;
}
const getLastStep = ({ step, history }) => Math.max(step, history.at(-1)?.step ?? 0);
