"use strict";
{
  const layerMenu = new Menu("layer", updateUnitMenu);
  const unitMenu = new Menu("unit", updateSignalMenu);
  const signalMenu = new Menu("signal", drawSignal);
  const signalNames = Object.keys(report.layers[0].signals);
  const getLayer = () => report.layers[layerMenu.index];
  const getSignal = () => getLayer().signals[signalNames[signalMenu.index]];
  const formatSignalName = (name) => ({ h: "hidden state h", c: "memory cell, tanh c" })[name] ?? name;
  const textBox = new TextBox("unit-text", cursor, 1);

  function updateUnitMenu() {
    const formatCorrelation = (unit) =>
      unit.reason === "asked for" ? "" : ` (${unit.signal}, r = ${formatFixed(unit.correlation)})`;
    unitMenu.setOptions(getLayer().units.map((unit) => `${unit.index}: ${unit.reason}${formatCorrelation(unit)}`));
    updateSignalMenu();
  }

  function updateSignalMenu() {
    signalMenu.setOptions(
      signalNames.map(formatSignalName),
      signalNames.indexOf(getLayer().units[unitMenu.index].signal),
    );
    drawSignal();
  }

  function drawSignal() {
    const isInput = (index) => index + 1 < cursor.count && !resetSteps.has(index + 1);
    textBox.setColours((index) => isInput(index) && getUnitValue(getSignal(), unitMenu.index, index + 1));
    setLegend("unit-key", ...(getSignal().isSigmoid ? ["0", "warm", "1"] : ["−1", "both", "+1"]), "never read");
    const rows = Object.entries(getLayer().signals).map(([name, { low, high }]) => [
      formatSignalName(name),
      ...[low[unitMenu.index], high[unitMenu.index], low.at(-1), high.at(-1)].map(formatPercent),
    ]);
    setTable("saturation", ["Signal", "Unit low", "Unit high", "Layer low", "Layer high"], rows);
    showValue();
  }

  function showValue() {
    const inputNode = resetSteps.has(cursor.step)
      ? "the start"
      : createCode(formatGlyph(report.characters[cursor.step - 1]));
    getElement("unit-value").replaceChildren(
      "After ",
      inputNode,
      ` the value is ${formatFixed(getUnitValue(getSignal(), unitMenu.index, cursor.step))}.`,
    );
  }

  const memoryGate = { lstm: "forget gate", gru: "update gate" }[model.cell];
  setSentences("memory-gate", memoryGate && `But a high ${memoryGate} keeps the old state, and so carries memory.`);
  textBox.setCharacters(report.characters, (index) => index in report.unknownPenalties);
  layerMenu.setOptions(report.layers.map((_, index) => String(index)));
  updateUnitMenu();
  cursor.subscribe(showValue);
}
