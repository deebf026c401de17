// A stage's error where it lies: on the picture, or on the prompt's tokens.
const jpeg = (base64) => `data:image/jpeg;base64,${base64}`;
const backdropOf = (testCase, stage) => testCase.backdrops?.find((backdrop) => backdrop.request === requestOf(stage));
// Class and register tokens come first in a frame, and have no place on it.
const MOST_LEADING_TOKENS = 8;

// The frames of a stage's request, each with its size in patches and its picture.
function sceneOf(testCase, stage) {
  const rebuilt = backdropOf(testCase, stage)?.pictures;
  const layout = rebuilt?.layout ?? Object.values(testCase.layouts ?? {}).find((other) => other.request === requestOf(stage));
  if (!layout) return null;
  const resized = (medium) =>
    testCase.stages.find(({ id }) => id.holds === "resized" && id.index === medium && (id.request ?? 0) === requestOf(stage))?.detail?.pictures?.reference ?? [];
  const frames = layout.grids.flatMap(([count, height, width], medium) =>
    Array.from({ length: count }, (_, view) => ({ medium, height, width, picture: resized(medium)[view * layout.frames_per_patch] })));
  rebuilt?.views.forEach((picture, at) => (frames[at].picture = picture));
  const isWindowed = rebuilt ? rebuilt.in_window_order.includes(stage.name) : !["patches", "features"].includes(stage.id.holds);
  const hasPatchRows = rebuilt ? isWindowed || rebuilt.in_input_order.includes(stage.name) : Boolean(stage.on_picture);
  return { layout, frames, isWindowed, hasPatchRows, isPadded: rebuilt?.is_padded };
}

// Squares of `edge` patches, frame by frame and in reading order.
function squares(frames, edge) {
  return frames.flatMap(({ height, width }, frame) => {
    const across = width / edge;
    return Array.from({ length: (height / edge) * across }, (_, at) => ({ frame, y: Math.floor(at / across) * edge, x: (at % across) * edge, width: edge, height: edge }));
  });
}

// Tiles of one size, whose rows are patches or equal squares of them.
function tileSpots(frames, rowCount) {
  const [{ height, width }, perFrame] = [frames[0], rowCount / frames.length];
  for (let edge = 1; edge <= width; edge += 1) {
    const count = (height / edge) * (width / edge);
    const leading = perFrame - count;
    const fits = height % edge === 0 && width % edge === 0 && Number.isInteger(leading) && leading >= 0 && leading <= (edge === 1 ? MOST_LEADING_TOKENS : 0);
    if (fits) return squares(frames, edge).flatMap((spot, at) => (at % count === 0 ? [...Array(leading).fill(null), spot] : [spot]));
  }
  return [];
}

// Pictures of any size, each with its own rows first and then padding.
function paddedSpots(frames, rowCount) {
  return frames.flatMap((frame, at) => {
    const own = squares([frame], 1).map((spot) => ({ ...spot, frame: at }));
    return Array.from({ length: rowCount / frames.length }, (_, row) => own[row]);
  });
}

// Packed pictures, whose rows are merged groups or the patches of each group in turn.
function packedSpots({ layout, frames, isWindowed }, rowCount) {
  const groups = squares(frames, layout.merge);
  const ordered = isWindowed && layout.window_index ? layout.window_index.map((at) => groups[at]) : groups;
  const patches = ({ frame, y, x }) =>
    Array.from({ length: layout.merge ** 2 }, (_, at) => ({ frame, y: y + Math.floor(at / layout.merge), x: x + (at % layout.merge), width: 1, height: 1 }));
  return rowCount === groups.length ? ordered : ordered.flatMap(patches);
}

// The cells of pixels that come as planes.
function cellSpots(frames, { rows, columns }) {
  return frames.flatMap((frame, at) => {
    const [height, width] = [frame.height / rows, frame.width / columns];
    return Array.from({ length: rows * columns }, (_, cell) => ({ frame: at, y: Math.floor(cell / columns) * height, x: (cell % columns) * width, width, height }));
  });
}

// Each level with its spot, or null where the stage does not lie on the picture.
function spotted(scene, detail) {
  if (detail.view_levels) {
    const found = { levels: bytesOf(detail.view_levels.levels), spots: cellSpots(scene.frames, detail.view_levels) };
    return found.levels.length <= found.spots.length ? found : null;
  }
  if (!detail.row_levels || !scene.hasPatchRows) return null;
  const levels = bytesOf(detail.row_levels);
  const spots = scene.layout.merge ? packedSpots(scene, levels.length) : (scene.isPadded ? paddedSpots : tileSpots)(scene.frames, levels.length);
  return spots.length === levels.length ? { levels, spots } : null;
}

function windowBorders({ height, width }, window) {
  const lines = (length, line) => Array.from({ length: Math.ceil(length / window) - 1 }, (_, at) => line((at + 1) * window));
  const d = [...lines(width, (x) => `M${x} 0V${height}`), ...lines(height, (y) => `M0 ${y}H${width}`)].join("");
  const stroke = (colour, thickness) => make("path", { d, stroke: colour, "stroke-width": thickness, "vector-effect": "non-scaling-stroke" });
  return d && [stroke("#000", 4), stroke("#fff", 2)];
}

function onPicture(testCase, stage) {
  const scene = sceneOf(testCase, stage);
  const found = scene && spotted(scene, stage.detail);
  if (!found) return null;
  const { frames, layout } = scene;
  const tints = frames.map(() => []);
  found.levels.forEach((level, at) => {
    const spot = found.spots[at];
    if (!spot || isCalm(level, stage.detail.scale)) return;
    const [inset, { x, y, width, height }] = [stage.detail.view_levels ? 0 : 0.04, spot];
    const box = { x: x + inset, y: y + inset, width: width - 2 * inset, height: height - 2 * inset };
    tints[spot.frame].push(make("rect", { ...box, fill: colourOf(level, stage.detail.scale), opacity: 0.55, "shape-rendering": "crispEdges" }));
  });
  const drawing = (frame, at) => {
    const { height, width, medium, picture } = frame;
    const scale = (frames.length > 2 ? 200 : 420) / Math.max(height, width);
    return make("svg", { viewBox: `0 0 ${width} ${height}`, width: width * scale, role: "img", "aria-label": `Error by patch on picture ${medium}` },
      picture && make("image", { href: jpeg(picture), width, height, preserveAspectRatio: "none", style: "filter:saturate(.35)" }),
      tints[at],
      layout.window && windowBorders(frame, layout.window));
  };
  const title = `Error by patch${layout.window ? ", with window borders" : ""}. Where it is ${BANDS[stage.detail.scale][0].label}, the picture is left clear.`;
  return figure(title, make("div", { class: "views" }, frames.map(drawing)));
}

// The highest level of each token of each sequence, or null unless exactly one axis counts the tokens.
function tokenLevels(tokens, { shape, row_levels: rowLevels }) {
  const [sequences, length] = [tokens.length, tokens[0].length];
  let axesOfRows = shape.slice(0, -1);
  if (axesOfRows.length === 1 && axesOfRows[0] === sequences * length) axesOfRows = [length];
  else if (axesOfRows[0] === sequences) axesOfRows = axesOfRows.slice(1);
  else if (sequences > 1) return null;
  if (axesOfRows.filter((size) => size === length).length !== 1) return null;

  const levels = bytesOf(rowLevels);
  const rowsPerToken = axesOfRows.slice(axesOfRows.indexOf(length) + 1).reduce((a, b) => a * b, 1);
  const highest = tokens.map(() => Array(length).fill(0));
  levels.forEach((level, row) => {
    const [sequence, token] = [highest[Math.floor(row / (levels.length / sequences))], Math.floor(row / rowsPerToken) % length];
    sequence[token] = Math.max(sequence[token], level);
  });
  return highest;
}

// Long runs of one token, such as a picture's placeholders, are one chip.
function tokenChips(texts, levels) {
  const runs = [];
  texts.forEach((text, at) => {
    const [last, colour] = [runs.at(-1), colourOf(levels[at], "floor")];
    const isLongRun = last?.count > 1 || (texts[at + 1] === text && texts[at + 2] === text);
    if (last?.text === text && last.colour === colour && isLongRun) last.count += 1;
    else runs.push({ text, colour, start: at, count: 1, isCalm: isCalm(levels[at], "floor") });
  });
  const chip = ({ text, colour, start, count, isCalm: calm }) => {
    const where = count > 1 ? `tokens ${start} to ${start + count - 1}` : `token ${start}`;
    const style = calm ? "" : `border-color:${colour};background:${colour}55`;
    return make("span", { class: calm ? "token" : "token wrong", style, title: where }, text.replaceAll("\n", "↵"), count > 1 && make("small", {}, ` ×${count}`));
  };
  return make("p", { class: "tokens" }, runs.map(chip));
}

function onTokens(testCase, stage) {
  const tokens = backdropOf(testCase, stage)?.tokens ?? [];
  const isText = stepOf(stage) === 0 && !stage.on_picture && !sceneOf(testCase, stage)?.hasPatchRows && stage.id.role !== "weight";
  const levels = isText && tokens.length > 0 && stage.detail.row_levels && tokenLevels(tokens, stage.detail);
  return levels && figure("Error by token of the prompt", tokens.map((texts, at) => tokenChips(texts, levels[at])));
}
