// Own error against the noise floor and the limit, stage by stage, on a log scale.
function chart(stages, open) {
  const isDrawn = (stage) => stage.status === "fail" || (stage.status === "pass" && (stage.noise_floor > 0 || stage.own_error > 0 || stage.total_error > 0));
  const drawn = stages.map((stage, index) => ({ stage, index })).filter(({ stage }) => isDrawn(stage));
  const limitOf = (stage) => (stage.statistics ? stage.noise_floor * stage.statistics[0].limit : null);
  const isPlottable = (value) => typeof value === "number" && value > 0;
  const values = drawn.flatMap(({ stage }) => [stage.own_error, stage.noise_floor, stage.total_error, limitOf(stage)]).filter(isPlottable);
  if (!values.length) return make("p", { class: "soft" }, "This case has no finite error to draw.");

  const [width, height, left, top, bottom] = [1190, 250, 46, 22, 24];
  const logs = values.map(Math.log10);
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b)));
  const high = Math.max(low + 1, Math.ceil(logs.reduce((a, b) => Math.max(a, b))));
  const step = Math.min(90, (width - left) / drawn.length);
  const x = (at) => left + (at + 0.5) * step;
  // Zero sits on the lower edge, and what is not a number on the upper one.
  const y = (value) => (typeof value !== "number" ? top : top + (height - top - bottom) * (value > 0 ? (high - Math.log10(value)) / (high - low) : 1));

  const marks = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 8)) {
    marks.push(make("line", { x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power), stroke: "var(--rule)" }));
    marks.push(make("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, `1e${power}`));
  }
  let freeFrom = 0;
  drawn.forEach(({ stage }, at) => {
    const [start, limit] = [x(at) - step / 2, limitOf(stage)];
    if (isPlottable(limit)) {
      marks.push(make("rect", { x: start, width: step + 0.3, y: y(limit), height: y(stage.noise_floor) - y(limit), fill: "var(--band)" }));
      for (const [value, stroke] of [[limit, "var(--pass)"], [stage.noise_floor, "var(--soft)"]]) {
        marks.push(make("line", { x1: start, x2: start + step, y1: y(value), y2: y(value), stroke, "stroke-width": 1.5 }));
      }
    }
    if (start >= freeFrom && start + stage.name.length * 6 < width) {
      marks.push(make("line", { x1: x(at), x2: x(at), y1: height - bottom, y2: height - bottom + 5, stroke: "var(--soft)" }));
      marks.push(make("text", { x: Math.max(start, x(at) - 30), y: height - 6 }, stage.name));
      freeFrom = x(at) + stage.name.length * 6 + 10;
    }
  });
  const radius = Math.max(1.3, Math.min(3.5, step / 2.5));
  const firstFailure = drawn.findIndex(({ stage }) => stage.status === "fail");
  drawn.forEach(({ stage, index }, at) => {
    const failed = stage.status === "fail";
    if (isPlottable(stage.total_error)) marks.push(make("circle", { cx: x(at), cy: y(stage.total_error), r: radius + 1, fill: "none", stroke: "var(--total)" }));
    // Two dumps that are compared have no own error.
    const error = stage.own_error ?? stage.total_error;
    marks.push(make("circle", { cx: x(at), cy: y(error), r: failed ? 5.5 : radius, fill: failed ? "var(--fail)" : "var(--own)" }));
    if (at === firstFailure) {
      const side = x(at) > width / 2 ? -1 : 1;
      const label = `${stage.name}: ${typeof error === "number" ? scientific(error) : (error ?? "wrong shape")}`;
      marks.push(make("text", { x: x(at) + 10 * side, y: y(error) - 6, "text-anchor": side < 0 ? "end" : "start", style: "fill:var(--fail);font-weight:700" }, label));
    }
    const hint = make("title", {}, `${stage.name}: own ${scientific(stage.own_error)}, floor ${scientific(stage.noise_floor)}, total ${scientific(stage.total_error)}`);
    marks.push(make("rect", { class: "hit", x: x(at) - step / 2, width: step, y: top, height: height - top - bottom, click: () => open(index) }, hint));
  });
  return [
    make("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Relative error by stage. The stage list has the same figures." }, marks),
    legend([["var(--own)", "own error"], ["var(--fail)", "own error, breach"], ["var(--total)", "total error (rings)"], ["var(--soft)", "noise floor"], ["var(--pass)", "limit on the whole tensor"]]),
  ];
}
