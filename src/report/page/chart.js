// Charts of a case's stages, in order, on a log scale.
const CHART = { height: 210, left: 50, top: 20, bottom: 24, characterWidth: 7.1, reach: 6 };
const isPlottable = (value) => value > 0 && Number.isFinite(value);

// The axes for these stages and values. Zero sits on the lower edge, and what is not finite on the upper one.
function axes(stages, values, width, tickLabel) {
  const { height, left, top, bottom, characterWidth } = CHART;
  const logs = values.filter(isPlottable).map(Math.log10);
  const low = Math.floor(smallest(logs));
  const high = Math.max(low + 1, Math.ceil(largest(logs)));
  const step = (width - left) / stages.length;
  const x = (at) => left + (at + 0.5) * step;
  const y = (value) => top + (height - top - bottom) * (isPlottable(value) ? (high - Math.log10(value)) / (high - low) : Number(value === 0));

  const marks = [];
  const powerStep = Math.ceil((high - low) / 6);
  for (let power = Math.ceil(low / powerStep) * powerStep; power <= high; power += powerStep) {
    marks.push(make("line", { x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power), stroke: "var(--rule)" }));
    marks.push(make("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, tickLabel(power)));
  }
  let freeFrom = 0;
  stages.forEach((stage, at) => {
    const length = stage.name.length * characterWidth;
    const start = Math.max(0, x(at) - length / 2);
    if (start < freeFrom || start + length > width) return;
    marks.push(make("line", { x1: x(at), x2: x(at), y1: height - bottom, y2: height - bottom + 5, stroke: "var(--soft)" }));
    marks.push(make("text", { x: start + length / 2, y: height - 5, "text-anchor": "middle" }, stage.name));
    freeFrom = start + length + 14;
  });
  return { x, y, marks, radius: Math.max(1.3, Math.min(4, step / 2.5)), indexAt: (offset) => Math.floor((offset - left) / step) };
}

// On a long run a dot is wider than its column, so a breach's dot wins over the column under the pointer.
function chartFrame(label, width, stages, { x, y, indexAt }, open, marks, heightOf) {
  const hint = make("title");
  const breaches = heightOf ? stages.flatMap((stage, at) => (stage.status === "fail" ? [{ stage, x: x(at), y: y(heightOf(stage)) }] : [])) : [];
  const under = (event) => {
    const frame = event.currentTarget.getBoundingClientRect();
    const [across, down] = [event.clientX - frame.left, event.clientY - frame.top];
    const distance = (dot) => Math.hypot(dot.x - across, dot.y - down);
    const near = breaches.filter((dot) => distance(dot) <= CHART.reach).sort((a, b) => distance(a) - distance(b));
    return near[0]?.stage ?? stages[indexAt(across)];
  };
  const describe = (event) => fill(hint, under(event) && stageSummary(under(event)));
  const click = (event) => under(event) && open(under(event));
  return make("svg", { class: "chart", width, height: CHART.height, role: "img", "aria-label": label, pointermove: describe, click }, hint, marks);
}

const ring = (x, y, radius, colour) => make("circle", { class: "ring", cx: x, cy: y, r: radius + 2, fill: "none", stroke: colour });

// To the left of the mark where there is room, since later breaches crowd the right. Otherwise above the chart.
function breachLabel(stage, x, y, width) {
  const text = stage.deciding ? `${stage.name}: ${stage.deciding.text}` : stage.name;
  const length = text.length * (CHART.characterWidth + 1);
  const place = x - length > CHART.left + 10 ? { x: x - 10, y: y + 4, "text-anchor": "end" } : { x: Math.max(0, Math.min(x - 10, width - length)), y: 11 };
  return make("text", { class: `label ${stateOf(stage)}`, ...place }, text);
}

function shareMarks(stages, { x, y, radius }, width) {
  const leading = stages.find((stage) => stateOf(stage) === "fail") ?? stages.find((stage) => stage.status === "fail");
  const colours = { pass: "var(--own)", fail: "var(--fail)", known: "var(--known)" };
  return stages.map((stage, at) => {
    const [earlier, height] = [earlierShare(stage), y(shareOf(stage))];
    const colour = colours[stateOf(stage)];
    const dot = { class: stateOf(stage), cx: x(at), cy: height, r: stage.status === "fail" ? radius + 1.5 : radius, fill: colour };
    const cross = { class: stateOf(stage), d: `M${x(at) - 4} ${height - 4}l8 8m0 -8l-8 8`, stroke: colour, "stroke-width": 2 };
    return [
      earlier !== null && make("line", { x1: x(at), x2: x(at), y1: y(earlier), y2: height, stroke: "var(--total)", opacity: 0.4 }),
      earlier !== null && ring(x(at), y(earlier), radius, "var(--total)"),
      Number.isFinite(shareOf(stage)) ? make("circle", dot) : make("path", cross),
      stage === leading && breachLabel(stage, x(at), height, width),
    ];
  });
}

function earlierShare({ baseline }) {
  return numberOf(baseline?.share_of_limit) ?? (baseline?.status === "fail" ? Infinity : null);
}

// Each stage's deciding statistic as a share of its limit, so that every breach is above the one line.
function shareChart(testCase, open) {
  const stages = testCase.stages.filter((stage) => stage.deciding || stage.status === "fail");
  if (!stages.length) return null;
  const shares = [...stages.map(shareOf), ...stages.map(earlierShare), 0.1, 3];
  const draw = (width) => {
    const scale = axes(stages, shares, width, (power) => `${Math.abs(power) < 3 ? Number(`1e${power}`) : `1e${power}`}x`);
    const limit = scale.y(1);
    return chartFrame("Each stage as a share of its limit. The stage list has the same figures.", width, stages, scale, open, [
      make("rect", { x: CHART.left, width: width - CHART.left, y: limit, height: scale.y(0) - limit, fill: "var(--band)" }),
      scale.marks,
      make("line", { class: "limit", x1: CHART.left, x2: width, y1: limit, y2: limit, stroke: "var(--pass)", "stroke-width": 2 }),
      shareMarks(stages, scale, width),
    ], shareOf);
  };
  const has = (state) => stages.some((stage) => stateOf(stage) === state);
  return figure("The statistic that decides each stage, as a share of its limit", fitted(draw), legend([
    { colour: "var(--pass)", label: "limit" },
    has("pass") && { colour: "var(--own)", label: "passed" },
    has("fail") && { colour: "var(--fail)", label: "breach" },
    has("known") && { colour: "var(--known)", label: "known breach" },
    stages.some((stage) => !Number.isFinite(shareOf(stage))) && { colour: "var(--fail)", label: "breach with no finite share", sign: "✕" },
    stages.some((stage) => stage.baseline) && { colour: "var(--total)", label: "in the baseline", sign: "○" },
  ]));
}

// How the error adds up along the model. It decides nothing, so it has no limit drawn.
function errorChart(testCase, open) {
  const errorsOf = (stage) => [stage.own_error, stage.noise_floor, stage.total_error];
  const stages = testCase.stages.filter((stage) => stage.status !== "not_run" && errorsOf(stage).some(isPlottable));
  if (!stages.length) return null;
  const draw = (width) => {
    const scale = axes(stages, stages.flatMap(errorsOf), width, (power) => `1e${power}`);
    const { x, y, radius } = scale;
    const marks = stages.map(({ own_error: own, noise_floor: floor, total_error: total }, at) => [
      isPlottable(floor) && make("line", { x1: x(at - 0.5), x2: x(at + 0.5), y1: y(floor), y2: y(floor), stroke: "var(--soft)", "stroke-width": 2 }),
      isPlottable(total) && ring(x(at), y(total), radius, "var(--total)"),
      isPlottable(own) && make("circle", { cx: x(at), cy: y(own), r: radius, fill: "var(--own)" }),
    ]);
    return chartFrame("Relative error by stage", width, stages, scale, open, [scale.marks, marks]);
  };
  return make("details", {}, make("summary", {}, "Own error, noise floor and total error"), fitted(draw), legend([
    { colour: "var(--own)", label: "own error" },
    { colour: "var(--soft)", label: "noise floor" },
    { colour: "var(--total)", label: "total error", sign: "○" },
  ]));
}
