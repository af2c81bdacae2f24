"use strict";
{
  const MIN_DISTANCE = 1e-5; // smaller distances are mostly float32 rounding error
  const menu = new Menu("repeated", draw);
  const stepCount = report.orbits[0].stepDistances.h.length;
  const tailLength = report.orbits[0].trajectory.length;

  function describeOrbit({ period, isDecaying, hasCellDrift, trajectory }) {
    if (hasCellDrift)
      return `h ${period === 1 ? "is steady" : `repeats every ${period} steps`}, while a memory cell still moves`;
    if (period) return period === 1 ? "a fixed point" : `a cycle of ${period} steps`;
    if (isDecaying) return "still moving, but less and less";
    const midpoint = (Math.max(...trajectory) + Math.min(...trajectory)) / 2;
    const upwardCrossings = range(tailLength - 1, 1).filter(
      (step) => trajectory[step - 1] < midpoint && trajectory[step] >= midpoint,
    );
    if (upwardCrossings.length < 2) return "still moving";
    return `swings every ${formatSignificant((upwardCrossings.at(-1) - upwardCrossings[0]) / (upwardCrossings.length - 1), 2)} steps on average, with no exact repeat`;
  }

  function draw() {
    const { stepDistances, trajectory } = report.orbits[menu.index];
    const lines = Object.entries(stepDistances).map(([name, distances]) =>
      createSeries(
        name,
        distances.map((distance) => Math.max(distance, MIN_DISTANCE)),
      ),
    );
    drawChart("distance-chart", "step", "distance moved", lines, { log: true, height: 220 });
    drawChart("orbit-chart", "step", "h", [createSeries("liveliest unit", trajectory, stepCount - tailLength + 1)], {
      minSpan: 0.1,
      height: 220,
    });
    const amplitude = Math.max(...trajectory) - Math.min(...trajectory);
    setSentences(
      "orbit-note",
      `In the last ${tailLength} steps, the unit that moves most ${amplitude < 0.001 ? "stays within 0.001" : `ranges over ${formatSignificant(amplitude, 2)}`}.`,
      lines.some(({ ys }) => ys.includes(MIN_DISTANCE)) &&
        `A distance below ${formatSignificant(MIN_DISTANCE)} is drawn as that.`,
    );
  }

  const rows = report.orbits.map((orbit) => [
    createCode(formatSymbol(orbit.symbolId)),
    describeOrbit(orbit),
    orbit.radius.toFixed(orbit.radiusDecimals),
    createCode(formatSymbol(orbit.predictedId)),
  ]);
  const predictionHeading = model.ngram_order ? "Network predicts" : "Predicts";
  setTable("orbits", ["Input", `After ${stepCount} steps`, "Spectral radius", predictionHeading], rows);
  setSentences("dynamics-scope", model.ngram_order > 0 && "This is the network alone, without the table.");
  menu.setOptions(report.orbits.map((orbit) => formatSymbol(orbit.symbolId)));
  draw();
}
