// Stages that repeat, as a grid: decode steps by layers, and a checkpoint's layers by tensors.
const GRID = { widestCell: 46, tallestCell: 18, height: 520, labelHeight: 15, characterWidth: 6.6 };
const SEVERITY = { pass: 0, not_run: 1, known: 2, fail: 3 };

// Deeper is nearer to the limit, and for a breach further over it than the grid's other breaches.
function shade(stage, { lowest, highest }) {
  const share = shareOf(stage);
  if (stage.status === "not_run") return { fill: "var(--rule)", "fill-opacity": 0.5 };
  if (stage.status === "pass") return { fill: "var(--own)", "fill-opacity": 0.12 + 0.6 * share };
  const depth = Number.isFinite(share) ? 1 - Math.log(highest / share) / Math.log(Math.max(4, highest / lowest)) : 1;
  return { fill: `var(--${stateOf(stage)})`, "fill-opacity": 0.4 + 0.6 * depth };
}

// `cells` are { row, column, stage }. Where stages share a cell, it shows the worst.
function grid(label, cells, columnLabel, open) {
  const isWorse = (a, b) => (SEVERITY[stateOf(a)] - SEVERITY[stateOf(b)] || shareOf(a) - shareOf(b)) > 0;
  const rows = new Map();
  for (const { row, column, stage } of cells) {
    const inRow = rows.get(row) ?? rows.set(row, new Map()).get(row);
    if (!inRow.has(column) || isWorse(stage, inRow.get(column))) inRow.set(column, stage);
  }
  const columns = [...new Set(cells.map(({ column }) => column))].sort((a, b) => a - b);
  const columnAt = new Map(columns.map((column, at) => [column, at]));
  const breaches = [...rows.values()].flatMap((inRow) => [...inRow.values()]).map(shareOf).filter((share) => share >= 1 && Number.isFinite(share));
  const range = { lowest: smallest(breaches), highest: largest(breaches) };

  return fitted((available) => {
    const mostCharacters = Math.floor((available * 0.5) / GRID.characterWidth);
    const shortened = (name) => (name.length > mostCharacters ? `…${name.slice(1 - mostCharacters)}` : name);
    const left = 8 + GRID.characterWidth * largest([...rows.keys()].map((name) => shortened(name).length));
    const width = Math.min(GRID.widestCell, (available - left) / columns.length);
    const height = Math.max(2, Math.min(GRID.tallestCell, GRID.height / rows.size));
    const gap = width > 6 && height > 6 ? 1 : 0;
    const rowMarks = [...rows].map(([name, inRow], at) => [
      at % Math.ceil(GRID.labelHeight / height) === 0 && make("text", { x: left - 6, y: at * height + 13, "text-anchor": "end" }, shortened(name)),
      [...inRow].map(([column, stage]) => {
        const box = { x: left + columnAt.get(column) * width, y: at * height, width: width - gap, height: height - gap };
        return make("rect", { class: `cell ${stateOf(stage)}`, ...box, ...shade(stage, range), click: () => open(stage) }, make("title", {}, stageSummary(stage)));
      }),
    ]);
    let freeFrom = 0;
    const columnMarks = columns.map((column, at) => {
      const [text, middle] = [columnLabel(column), left + (at + 0.5) * width];
      const half = (text.length * GRID.characterWidth) / 2;
      if (middle - half < freeFrom || middle + half > available) return null;
      freeFrom = middle + half + 8;
      return make("text", { x: middle, y: rows.size * height + 14, "text-anchor": "middle" }, text);
    });
    return make("svg", { class: "grid", width: available, height: rows.size * height + 20, role: "img", "aria-label": label }, rowMarks, columnMarks);
  });
}

const gridLegend = (stages) => legend([
  { colour: "var(--own)", label: "passed: deeper is nearer to the limit" },
  stages.some((stage) => stateOf(stage) === "fail") && { colour: "var(--fail)", label: "breach: deeper is further over it" },
  stages.some((stage) => stateOf(stage) === "known") && { colour: "var(--known)", label: "known breach" },
  stages.some((stage) => stage.status === "not_run") && { colour: "var(--rule)", label: "not judged" },
]);

// What a stage is within its step. A layer shares its row with what it caches.
function rowInStep({ id }) {
  if (id.holds === "named") return id.step ? id.name.replace(/^step\.\d+\./, "") : id.name;
  return { layer: `layer ${id.index}`, cached_key: `layer ${id.index}`, cached_value: `layer ${id.index}`, logits: "logits" }[id.holds];
}

// A family counts its decode steps from 0, and a trace as its author chose.
function stepLabel({ id }) {
  return id.step ? (id.name?.match(/^step\.(\d+)\./)?.[1] ?? String(id.step - 1)) : "prompt";
}

function decodeGrids(testCase, open) {
  const later = testCase.stages.filter((stage) => stepOf(stage) > 0);
  const requests = [...new Set(later.map(requestOf))];
  const ofRequest = (request) => {
    const repeated = new Set(later.filter((stage) => requestOf(stage) === request).map(rowInStep));
    const stages = testCase.stages.filter((stage) => requestOf(stage) === request && repeated.has(rowInStep(stage)));
    const cells = stages.map((stage) => ({ row: rowInStep(stage), column: stepOf(stage), stage }));
    const labels = new Map(stages.map((stage) => [stepOf(stage), stepLabel(stage)]));
    const drawing = grid("Decode steps by layers", cells, (step) => labels.get(step), open);
    return make("div", {}, requests.length > 1 && make("p", { class: "soft" }, `Request ${request + 1}`), drawing);
  };
  return later.length > 0 && figure("Decode steps across, layers down", make("div", { class: "grids" }, requests.map(ofRequest)), gridLegend(later));
}

// A checkpoint says which layer a tensor is of only in the tensor's path: by its first number.
function weightGrid(testCase, open) {
  const cellOf = (stage) => {
    const [, before, layer, after] = stage.id.name.match(/^(.*?\.|)(\d+)(\..*)$/) ?? [];
    return layer === undefined ? { row: stage.id.name, column: -1, stage } : { row: `${before}*${after}`.replace(/\.\d+(?=\.)/g, ".*"), column: Number(layer), stage };
  };
  const weights = testCase.stages.filter((stage) => stage.id.role === "weight");
  const cells = weights.map(cellOf).map((cell) => ({ ...cell, row: cell.row.replace(/^weights\./, "") }));
  const columnLabel = (layer) => (layer < 0 ? "–" : String(layer));
  return weights.length > 0 && figure("Layers across, tensors down", grid("Layers by tensors", cells, columnLabel, open), gridLegend(weights));
}
