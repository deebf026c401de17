// One stage, opened. A level is a byte: 16 * log10(error / floor) + 32, and 255 where not finite.
const LEVEL_COLOURS = [[40, "#cfd8e3", "under 3× the floor"], [56, "#f3d37a", "to 30×"], [80, "#f08a3c", "to 1,000×"], [255, "#c81e2b", "more"], [256, "#b31fd1", "NaN or infinite"]];
const levelColour = (level) => LEVEL_COLOURS.find(([below]) => level < below)[1];
const levelLegend = () => legend(LEVEL_COLOURS.map(([, colour, label]) => [colour, label]));
const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const jpeg = (base64) => `data:image/jpeg;base64,${base64}`;
const figure = (title, ...content) => make("section", {}, make("h3", {}, title), content);

function heatmap({ rows, columns, levels }) {
  const [width, height] = [384, Math.min(192, rows * 24)];
  const cells = [...bytesOf(levels)].map((level, at) =>
    make("rect", { x: ((at % columns) * width) / columns, y: (Math.floor(at / columns) * height) / rows, width: width / columns, height: height / rows, fill: levelColour(level) }));
  return make("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img", "shape-rendering": "crispEdges", "aria-label": "Largest error by token and channel" }, cells);
}

function histogram(counts) {
  const tallest = Math.log1p(Math.max(...counts));
  const bars = counts.map((count, at) => {
    const height = (170 * Math.log1p(count)) / tallest;
    return make("rect", { x: 12 + at * 22, y: 174 - height, width: 20, height, fill: levelColour(at === 15 ? 255 : at * 8) }, make("title", {}, `${count} elements`));
  });
  const labels = ["≤0.01×", "1×", "100×", "10,000×"].map((label, at) => make("text", { x: 12 + at * 88, y: 189 }, label));
  return make("svg", { viewBox: "0 0 384 192", width: 384, role: "img", "aria-label": "Elements by size of error" }, bars, labels);
}

// Where each row of a vision stage sits: [frame, top, left, edge], in patches.
function placesOf(layout, stageName, rowCount) {
  const frames = layout.grids.flatMap(([count, height, width], medium) => Array.from({ length: count }, (_, view) => ({ medium, view, height, width })));
  const raster = (edge) => frames.flatMap(({ height, width }, frame) =>
    Array.from({ length: (height / edge) * (width / edge) }, (_, at) => [frame, Math.floor(at / (width / edge)) * edge, (at % (width / edge)) * edge, edge]));
  if (!layout.merge) {
    const perFrame = rowCount / frames.length;
    const side = Math.floor(Math.sqrt(perFrame));
    if (perFrame - side * side > 1 || frames[0].width % side) return null;
    // A class token has a row and no place.
    const places = raster(frames[0].width / side).flatMap((place, at) => (at % (side * side) === 0 && perFrame > side * side ? [null, place] : [place]));
    return { frames, places };
  }
  const groups = raster(layout.merge);
  const ordered = /^(patches|vision\.features)/.test(stageName) ? groups : layout.window_index.map((at) => groups[at]);
  const patches = ([frame, top, left, edge]) => Array.from({ length: edge * edge }, (_, at) => [frame, top + Math.floor(at / edge), left + (at % edge), 1]);
  const places = rowCount === groups.length ? ordered : ordered.flatMap(patches);
  return places.length === rowCount ? { frames, places } : null;
}

function onPicture(stage, testCase) {
  const suffix = stage.name.includes("@") ? stage.name.slice(stage.name.indexOf("@")) : "";
  const [layout, levels] = [testCase.layouts[suffix], bytesOf(stage.detail.row_levels)];
  const found = layout && placesOf(layout, stage.name, levels.length);
  if (!found) return null;
  const drawings = found.frames.map(({ medium, view, height, width }) => {
    const pictures = testCase.stages.find((other) => other.name === `image.${medium}.resized${suffix}`)?.detail?.pictures?.reference ?? [];
    const picture = pictures[view * layout.frames_per_patch];
    const scale = (found.frames.length > 2 ? 200 : 420) / Math.max(height, width);
    return make("svg", { viewBox: `0 0 ${width} ${height}`, width: width * scale, role: "img", "aria-label": `Error by patch on picture ${medium}` },
      picture && make("image", { href: jpeg(picture), width, height, preserveAspectRatio: "none", style: "filter:saturate(.35)" }));
  });
  found.places.forEach((place, row) => {
    if (!place || levels[row] < LEVEL_COLOURS[0][0]) return;
    const [frame, y, x, edge] = place;
    drawings[frame].append(make("rect", { x: x + 0.04, y: y + 0.04, width: edge - 0.08, height: edge - 0.08, fill: levelColour(levels[row]), opacity: 0.6 }));
  });
  found.frames.forEach(({ height, width }, frame) => {
    const lines = (length, line) => Array.from({ length: layout.window ? Math.ceil(length / layout.window) - 1 : 0 }, (_, at) => line((at + 1) * layout.window));
    const d = [...lines(width, (x) => `M${x} 0V${height}`), ...lines(height, (y) => `M0 ${y}H${width}`)].join("");
    for (const [stroke, thickness] of d ? [["#000", 4], ["#fff", 2]] : []) {
      drawings[frame].append(make("path", { d, stroke, "stroke-width": thickness, "vector-effect": "non-scaling-stroke" }));
    }
  });
  const title = `Error by patch${layout.window ? ", with window borders" : ""}. A patch within 3× its floor is left clear.`;
  return figure(title, make("div", { class: "views" }, drawings));
}

function pictures({ reference, actual, difference }) {
  const row = (title, views) => views.length > 0 && figure(title, make("div", { class: "views" }, views.map((view) => make("img", { src: jpeg(view), alt: title }))));
  return make("div", { class: "figures" }, row(actual.length ? "Reference" : "Reference and port, which are equal", reference), row("Port", actual), row("Difference, times 8", difference));
}

function integers({ start, actual, reference }) {
  const places = Array.from({ length: Math.max(actual.length, reference.length) }, (_, at) => at);
  const row = (label, values) => [label, ...places.map((at) => make(actual[at] === reference[at] ? "span" : "b", { class: actual[at] === reference[at] ? "" : "fail" }, String(values[at] ?? "–")))];
  return figure("Values, from just before any first difference", table(["index", ...places.map((at) => String(start + at))], [row("port", actual), row("reference", reference)]));
}

function tokens(answer) {
  const token = (id, text) => `${id} ${JSON.stringify(text)}`;
  const outcome = (step) => (step.token === step.reference ? "equal" : make("b", { class: step.near_tie ? "incomplete" : "fail" }, step.near_tie ? "near-tie" : "differs"));
  const rows = answer.steps.map((step, at) => [String(at), token(step.token, step.text), token(step.reference, step.reference_text), scientific(step.margin), outcome(step)]);
  return [
    figure("Port", make("pre", {}, answer.text)),
    figure("Reference, at each step on the port's own prefix", make("pre", {}, answer.reference_text)),
    figure("The margin is the gap between the reference's two best logits", table(["step", "port", "reference", "margin", ""], rows)),
  ];
}

function stageDetail(stage, testCase) {
  const { detail, gate } = stage;
  const answer = testCase.answers.find((candidate) => candidate.stage === stage.name);
  const numbers = [["own error", stage.own_error], ["noise floor", stage.noise_floor], ["total error", stage.total_error], ["loss from quantising", stage.quantisation_loss]];
  const pairs = numbers.filter(([, value]) => value !== null && value !== undefined).map(([label, value]) => [label, scientific(value)]);
  if (detail) pairs.unshift(["tensor", `${detail.dtype} [${detail.shape.join(", ")}]`]);
  if (gate) pairs.push(["outside atol and rtol", `${gate.misses}${gate.reference_misses === null ? "" : `; the reference against its own truth: ${gate.reference_misses}`}`]);
  const statistic = ({ name, ratio, limit }) => [name, make("span", { class: ratio <= limit ? "" : "fail" }, multiple(ratio)), multiple(limit)];
  const sampled = detail?.is_sampled ? " (a sample)" : "";
  const short = (value) => (typeof value === "number" ? String(Number(value.toPrecision(8))) : value);
  return [
    make("h2", {}, make("span", { class: `badge ${stage.status}` }, stage.status.replace("_", " ")), stage.name, stage.label && ` (${stage.label} attention)`),
    stage.reason && make("p", {}, stage.status === "fail" ? `It ${stage.reason}` : `${stage.status === "pass" ? "Note" : "Not run"}: ${stage.reason}.`),
    make("div", { class: "figures" }, facts(pairs), stage.statistics && table(["statistic", "of the floor", "limit"], stage.statistics.map(statistic))),
    detail?.row_levels && onPicture(stage, testCase),
    detail?.heatmap && [
      make("div", { class: "figures" }, figure(`Largest error: tokens down, channels across${sampled}`, heatmap(detail.heatmap)), figure(`Elements by error, log count${sampled}`, histogram(detail.histogram))),
      levelLegend(),
      !stage.noise_floor && make("p", { class: "soft" }, "This stage has no noise floor, so 1.2e-7 stands in for it."),
      figure(`Worst elements${sampled}`, table(["at", "port", "reference"], detail.worst.map((pair) => [`[${pair.coordinates.join(", ")}]`, short(pair.actual), short(pair.reference)]))),
    ],
    detail?.pictures && pictures(detail.pictures),
    detail?.integers && integers(detail.integers),
    answer && tokens(answer),
  ];
}
