"use strict";
{
  const MAX_SQUARES = 32;
  const isJordan = model.cell === "jordan";
  const getUnits = (layer) => layer.units.slice(0, MAX_SQUARES);
  const getHiddenState = (layer, step) =>
    getUnits(layer).map((_, unitIndex) => getUnitValue(layer.signals.h, unitIndex, step));

  function createLayerNodes(layer, layerIndex, step) {
    const incomingArrow = resetSteps.has(step)
      ? createArrow("across", "0")
      : createArrow(isJordan ? "across falling" : "across", "W", `hh${layerIndex}`);
    return [
      createElement("div", "node", incomingArrow, createSquares(getHiddenState(layer, step))),
      createArrow("up", "W", `ih${layerIndex}`),
    ];
  }

  drawUnrolledNetwork("columns", (step) => {
    const candidates = report.topIds[step].slice(0, 3).map((id, rank) => ({
      text: formatSymbol(id),
      probability: report.probabilities[step][rank],
      isHighlighted:
        formatSymbol(id) === (step in report.unknownPenalties ? "�" : formatGlyph(report.characters[step])),
    }));
    const layers = report.layers
      .map((layer, layerIndex) => createLayerNodes(layer, layerIndex, step))
      .reverse()
      .flat();
    const input = createElement(
      "div",
      "node input",
      resetSteps.has(step) ? "start" : formatGlyph(report.characters[step - 1]),
    );
    return [createCandidateList(candidates), createArrow("up", "W", "head"), ...layers, input];
  });

  cursor.subscribe(() => {
    const tables = report.layers.map((layer, layerIndex) =>
      createUnitTable(
        `Layer ${layerIndex}`,
        getUnits(layer).map((unit) => unit.index),
        getHiddenState(layer, cursor.step),
      ),
    );
    getElement("chain-values").replaceChildren(...tables);
  });
  setSentences("chain-state", isJordan ? "the prediction" : "the state");
  setSentences(
    "chain-scope",
    model.ngram_order > 0 && "The predictions also include the n-gram table's logits, which the diagram does not show.",
  );
  setLegend("chain-key", "A square is one unit's h: −1", "both", "+1");
  setSentences(
    "chain-note",
    isJordan &&
      "Only the prediction goes on to the next step, never h itself. At a start, it is the prediction that h = 0 gives.",
    `These are the marked step's squares, with each unit's number and value: ${getUnits(report.layers[0]).length} of a layer's ${formatCount(model.hidden, "unit")}.`,
  );
}
