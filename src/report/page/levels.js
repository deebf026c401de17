// Errors element by element. A level is a byte: 16 * log10(error / scale) + 32, and 255 where not finite.
const NOT_FINITE = { below: 256, colour: "#b31fd1", label: "NaN or infinite" };
const BANDS = {
  floor: [
    { below: 40, colour: "var(--calm)", label: "under 3x the floor" },
    { below: 56, colour: "#f3d37a", label: "to 30x" },
    { below: 80, colour: "#f08a3c", label: "to 1,000x" },
    { below: 255, colour: "#c81e2b", label: "more" },
    NOT_FINITE,
  ],
  tolerance: [
    { below: 32, colour: "var(--calm)", label: "within the tolerance" },
    { below: 48, colour: "#f08a3c", label: "outside it, to 10x" },
    { below: 255, colour: "#c81e2b", label: "more" },
    NOT_FINITE,
  ],
  exact: [
    { below: 32, colour: "var(--calm)", label: "equal" },
    { below: 256, colour: "#c81e2b", label: "different" },
  ],
};
const colourOf = (level, scale) => BANDS[scale].find(({ below }) => level < below).colour;
const isCalm = (level, scale) => level < BANDS[scale][0].below;
const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const FIGURE_WIDTH = 340;

function heatmap({ rows, columns, levels }, scale) {
  const height = Math.min(170, rows * 24);
  const [cellWidth, cellHeight] = [FIGURE_WIDTH / columns, height / rows];
  const cell = (level, at) =>
    make("rect", { x: (at % columns) * cellWidth, y: Math.floor(at / columns) * cellHeight, width: cellWidth, height: cellHeight, fill: colourOf(level, scale) });
  const frame = { viewBox: `0 0 ${FIGURE_WIDTH} ${height}`, width: FIGURE_WIDTH, "shape-rendering": "crispEdges" };
  return make("svg", { ...frame, role: "img", "aria-label": "Largest error by row and channel" }, [...bytesOf(levels)].map(cell));
}

// One bar for each half decade of levels, and a last for what is not finite.
function histogram(counts, scale) {
  const [barWidth, tallestBar] = [FIGURE_WIDTH / counts.length, 150];
  const bar = (count, at) => {
    const height = (tallestBar * Math.log1p(count)) / Math.log1p(largest(counts));
    const colour = colourOf(at === counts.length - 1 ? 255 : at * 8, scale);
    return make("rect", { x: at * barWidth, y: tallestBar - height, width: barWidth - 2, height, fill: colour }, make("title", {}, counted(count, "element")));
  };
  const labels = ["≤0.01x", "1x", "100x", "10,000x"].map((label, at) => make("text", { x: at * 4 * barWidth, y: 166 }, label));
  return make("svg", { viewBox: `0 0 ${FIGURE_WIDTH} 170`, width: FIGURE_WIDTH, role: "img", "aria-label": "Elements by size of error" }, counts.map(bar), labels);
}

function worstElements(stage) {
  const { worst, scale, is_sampled: isSampled } = stage.detail;
  const short = (value) => (typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(8))) : String(value));
  const rows = worst.map((pair) => [`[${pair.coordinates.join(", ")}]`, ...(pair.exact ?? [pair.actual, pair.reference].map(short))]);
  const failing = { tolerance: "Elements that failed, furthest outside the tolerance first", exact: "Elements that failed, in order" };
  const title = (stage.status === "fail" && failing[scale]) || `Worst elements, for their ${scale}${isSampled ? " (a sample)" : ""}`;
  const failed = scale === "floor" ? 0 : stage.detail.histogram.slice(4).reduce((a, b) => a + b);
  const rest = failed > rows.length && make("p", { class: "soft" }, `These are ${rows.length} of ${failed}. The report's tensors folder has both tensors whole.`);
  return rows.length > 0 && figure(title, table(["at", "port", "reference"], rows, { folds: true }), rest);
}

function elementFigures(stage) {
  const { detail } = stage;
  const sampled = detail.is_sampled ? " (a sample)" : "";
  return [
    make("div", { class: "figures" },
      figure(`Largest error: rows down, channels across${sampled}`, heatmap(detail.heatmap, detail.scale)),
      detail.scale !== "exact" && figure(`Elements by error, log count${sampled}`, histogram(detail.histogram, detail.scale))),
    legend(BANDS[detail.scale]),
    worstElements(stage),
  ];
}
