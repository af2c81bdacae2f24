"use strict";
// Line charts whose values can be inspected by pointer or keyboard.

const charts = new Map();
const COLOUR_COUNT = 6; // --series-0 and onward, in style.css
const DASHED = [5, 4];
/** Return a dash pattern that is different for each `index`: solid, dashed, dotted, then dashes with dots. */
const getDashPattern = (index) => [[], DASHED, [2, 3]][index] ?? [10, 3, ...range(index - 2).flatMap(() => [2, 3])];
const createThemeGetter = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);
const getChartWidth = (container) => container.clientWidth - 30;

/** Return a series whose x values are consecutive integers from `first`. */
const createSeries = (label, ys, first = 1) => ({ label, xs: range(ys.length, first), ys });

/**
 * Draw a chart in the element `id`. Each of `lines` has `label`, `xs` and `ys`, and optionally `colour` and `isDashed`.
 * The y axis spans at least `minSpan`, so that rounding error stays invisible.
 * In a comparison, colours identify models, so lines without a `colour` are the first model's or grey, with dashes.
 * The chart is shaded to the right of `shadeFrom`.
 */
function drawChart(id, xLabel, yLabel, lines, { log = false, minSpan = 0, shadeFrom = null, height = 280 } = {}) {
  const container = getElement(id);
  charts.get(container)?.destroy();
  // A logarithmic axis is a linear axis of exponents, which supports any range.
  const toAxisValue = (y) => (log ? Math.log10(Math.max(y, 1e-30)) : y);
  const fromAxisValue = (y) => (log ? 10 ** y : y);
  // The join leaves undefined where a series has no point, and the legend then shows its nearest point.
  const data = uPlot.join(lines.map(({ xs, ys }) => [xs, ys.map(toAxisValue)]));
  const styles = lines.map(({ colour, isDashed }, seriesIndex) => {
    const usesDashesOnly = colour === undefined && report.models.length > 1;
    const colourIndex = colour ?? (usesDashesOnly ? 0 : seriesIndex);
    const dashIndex = usesDashesOnly ? seriesIndex : 2 * Math.floor(colourIndex / COLOUR_COUNT);
    return {
      variable: usesDashesOnly && seriesIndex % 2 ? "--text-muted" : `--series-${colourIndex % COLOUR_COUNT}`,
      dash: getDashPattern(dashIndex + (isDashed ? 1 : 0)),
    };
  });
  const series = lines.map(({ label, xs, isDashed }, seriesIndex) => ({
    label,
    stroke: createThemeGetter(styles[seriesIndex].variable),
    width: 2,
    dash: styles[seriesIndex].dash.map((length) => length * devicePixelRatio),
    points: { show: xs.length < (isDashed ? 2 : 30), size: 6 },
    value(plot, y, _, index) {
      if (y == null) return "--";
      return (
        formatSignificant(fromAxisValue(y), 4) +
        (index === plot.cursor.idx ? "" : ` at ${formatNumber(data[0][index])}`)
      );
    },
  }));

  const ticks = { stroke: createThemeGetter("--border"), width: 1 };
  const axis = {
    stroke: createThemeGetter("--text-muted"),
    grid: ticks,
    ticks,
    labelFont: "13px system-ui",
    labelSize: 22,
  };
  const integerIncrements = range(13).flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
  const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
  const xAxis = {
    label: xLabel,
    size: 32,
    incrs: integerIncrements,
    values: (_, xs) => xs.map((x) => (x < 1e4 ? formatNumber(x) : compactFormat.format(x))),
  };
  const yAxis = {
    label: log ? `${yLabel} (log scale)` : yLabel,
    values: (_, ys) => ys.map((y) => formatSignificant(fromAxisValue(y), 10)),
    size: (_, labels) => 22 + 7 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
    ...(log && { incrs: integerIncrements, space: 22 }),
  };
  const options = {
    width: getChartWidth(container),
    height,
    scales: {
      x: { time: false },
      y: { range: (_, low, high) => (log ? roundToDecades(low, high) : padRange(low, high, minSpan)) },
    },
    series: [{ label: xLabel }, ...series],
    axes: [
      { ...axis, ...xAxis },
      { ...axis, ...yAxis },
    ],
    cursor: { y: false, drag: { x: false } },
    hooks: { drawAxes: shadeFrom === null ? [] : [(plot) => drawShading(plot, shadeFrom)] },
  };
  const plot = new uPlot(options, data, container);
  charts.set(container, plot);
  [...plot.root.querySelectorAll(".u-marker")].slice(1).forEach((marker, index) => {
    marker.replaceWith(createLineSample(styles[index]));
  });
  Object.assign(plot.root, {
    tabIndex: 0,
    role: "group",
    ariaLabel: `${yLabel} against ${xLabel}. The arrow keys read its values.`,
  });
  bindChartKeys(plot);
  if (log)
    plot.root.append(
      createElement(
        "p",
        "small",
        "On a log scale, equal distances are equal ratios. A straight line changes by the same factor at every step.",
      ),
    );
}

/** Return a legend's sample of a line with the CSS colour `variable` and the pattern `dash`. */
function createLineSample({ variable, dash }) {
  const [sample, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  sample.classList.add("line-sample");
  path.setAttribute("d", "M0 5h32");
  Object.assign(path.style, { stroke: `var(${variable})`, strokeDasharray: dash.join(" ") });
  sample.append(path);
  return sample;
}

const roundToDecades = (low, high) => [Math.floor(low), Math.max(Math.ceil(high), Math.floor(low) + 1)];

function padRange(low, high, minSpan) {
  const padding = Math.max(0, minSpan - (high - low)) / 2;
  return uPlot.rangeNum(low - padding, high + padding, 0.1, true);
}

function drawShading(plot, from) {
  const { left, top, width, height } = plot.bbox;
  const start = clamp(plot.valToPos(from, "x", true), left, left + width);
  plot.ctx.fillStyle = createThemeGetter("--shade")();
  plot.ctx.fillRect(start, top, left + width - start, height);
}

function bindChartKeys(plot) {
  const [xs] = plot.data;
  const moveTo = (index) =>
    plot.setCursor({ left: Math.max(0, plot.valToPos(xs[clamp(index, 0, xs.length - 1)], "x")), top: 0 });
  const createMoveAction = (offset) => () => moveTo((plot.cursor.idx ?? 0) + offset);
  const pageSize = Math.ceil(xs.length / 10);
  bindKeyActions(plot.root, {
    ArrowLeft: createMoveAction(-1),
    ArrowRight: createMoveAction(1),
    PageUp: createMoveAction(-pageSize),
    PageDown: createMoveAction(pageSize),
    Home: createMoveAction(-xs.length),
    End: createMoveAction(xs.length),
  });
  plot.root.addEventListener("focus", createMoveAction(0));
  plot.root.querySelector(".u-legend").ariaLive = "polite";
}

addEventListener("resize", () =>
  charts.forEach((plot, container) => plot.setSize({ width: getChartWidth(container), height: plot.height })),
);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => charts.forEach((plot) => plot.redraw()));
