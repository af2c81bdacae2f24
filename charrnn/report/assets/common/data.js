"use strict";
// The report's data, and numeric helpers.

const report = JSON.parse(document.getElementById("report-data").textContent);
const [model] = report.models;
const resetSteps = new Set(report.resetSteps);

/** Decode base64 int8 values to floats in [-1, 1]. */
const decodeQuantized = (text) =>
  Float32Array.from(
    Int8Array.from(atob(text), (byte) => byte.charCodeAt(0)),
    (level) => level / 127,
  );

for (const signal of (report.layers ?? []).flatMap((layer) => Object.values(layer.signals))) {
  signal.values = decodeQuantized(signal.values);
}
/** Return the value after `step` of the unit at `unitIndex` among the selected ones. Step t reads character t - 1 and predicts character t. */
const getUnitValue = (signal, unitIndex, step) => signal.values[unitIndex * report.characters.length + step];

const range = (length, first = 0) => Array.from({ length }, (_, offset) => first + offset);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const computeMean = (values) => sum(values) / values.length;
const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const findMaxMagnitude = (values) => values.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0);
/** Return the indices of the `count` largest `values` by magnitude, in descending order. */
const findTopIndices = (values, count) =>
  [...values.keys()].sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, count);
/** Return the indices of up to three of the largest `effects`, omitting those that are displayed as 0.00. */
const findStrongestIndices = (effects) =>
  findTopIndices(effects, 3).filter((index) => Math.abs(effects[index]) >= 0.005);
