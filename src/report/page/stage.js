// One stage, opened.
function pictures({ reference, actual, difference }) {
  const row = (title, views) => views.length > 0 && figure(title, make("div", { class: "views" }, views.map((view) => make("img", { src: jpeg(view), alt: title }))));
  return make("div", { class: "figures" }, row(actual.length ? "Reference" : "Reference and port, which are equal", reference), row("Port", actual), row("Difference, times 8", difference));
}

function integers(diff, hasFailed) {
  const { start, exact: [actual, reference] = [diff.actual, diff.reference] } = diff;
  const offsets = Array.from({ length: Math.max(actual.length, reference.length) }, (_, at) => at);
  const cell = (values, at) => (actual[at] === reference[at] ? String(values[at]) : make("b", { class: "fail" }, String(values[at] ?? "–")));
  const row = (label, values) => [label, ...offsets.map((at) => cell(values, at))];
  const headings = ["index", ...offsets.map((at) => String(start + at))];
  return figure(hasFailed ? "Values around the first difference" : "The first values", table(headings, [row("port", actual), row("reference", reference)]));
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

function stageFigures(stage) {
  const { detail, gate, baseline, deciding } = stage;
  const pairs = [];
  const add = (label, value, word = scientific) => value !== null && value !== undefined && pairs.push([label, word(value)]);
  add("tensor", detail, () => `${detail.dtype} [${detail.shape.join(", ")}]`);
  add("decided by", deciding, () => `${deciding.statistic}, at ${deciding.text} its limit`);
  add("own error", stage.own_error);
  add("noise floor", stage.noise_floor);
  add("total error", stage.total_error);
  add("loss from quantising", stage.quantisation_loss);
  add("against the unquantised model", stage.agreement, ({ kl_divergence: divergence, same_top_token: same, positions }) =>
    `KL divergence ${scientific(divergence)} nats; the same top token at ${same} of ${counted(positions, "position")}`);
  add("routing", stage.choices, ({ made, flips, baseline_flips: ofBaseline }) =>
    `the port decided ${flips} of ${counted(made, "choice")} otherwise than the truth, as near-ties; the reference's own rounding flips ${ofBaseline}`);
  add("tolerance", gate?.enforced, ({ atol, rtol }) => `atol ${atol}, rtol ${rtol}`);
  add("outside the tolerance", gate?.misses, (count) => counted(count, "element"));
  add("the reference's own misses", gate?.reference_misses, String);
  add("in the baseline", baseline, ({ status, own_error: error, share_of_limit: share }) =>
    nodesOf([status.replace("_", " "), error !== null && `own error ${scientific(error)}`, share !== null && `${multiple(share)} its limit`]).join(", "));
  add("answers for", stage.modules, (modules) => modules.join(", "));
  return facts(pairs);
}

function statistics(stage) {
  const row = ({ name, ratio, limit }) => {
    const share = name === stage.deciding?.statistic ? make("b", {}, stage.deciding.text) : multiple(typeof ratio === "string" ? ratio : ratio / limit);
    return [name, multiple(ratio), multiple(limit), make("span", { class: numberOf(ratio) <= limit ? "" : stateOf(stage) }, share)];
  };
  return table(["statistic", "of the floor", "limit", "share"], stage.statistics.map(row));
}

function stageFinding(stage) {
  if (stage.status === "fail") return make("p", {}, stage.headline ?? `It ${stage.reason}`);
  const known = stage.known !== undefined ? ` Known: ${stage.known}` : "";
  return stage.reason && make("p", {}, `${stage.status === "pass" ? "Note" : "Not judged"}: ${stage.reason}.${known}`);
}

function stageDetail({ testCase, stage }) {
  const { detail } = stage;
  const answer = testCase.answers?.find((candidate) => candidate.stage === stage.name);
  const isLeading = data.leading?.case === testCase.name && data.leading.stage === stage.name;
  const isTrimmed = data.left_out && stage.status !== "not_run" && !detail && !answer && (stepOf(stage) === 0 || stage.status === "fail");
  return [
    make("h2", {}, badge(stateOf(stage)), " ", stage.name, stage.label && ` (${stage.label} attention)`, stage.dump_name && ` (${stage.dump_name} in the dump)`),
    stageFinding(stage),
    // The header has those of the leading breach.
    !isLeading && stage.facts && facts(stage.facts),
    placeFigures(stage),
    make("div", { class: "figures" }, stageFigures(stage), stage.statistics && statistics(stage)),
    detail && [
      onPicture(testCase, stage),
      onTokens(testCase, stage),
      detail.pictures && pictures(detail.pictures),
      detail.heatmap && elementFigures(stage),
      detail.integers && integers(detail.integers, stage.status === "fail"),
    ],
    answer && tokens(answer),
    isTrimmed && make("p", { class: "soft" }, "This page has no drawing of this stage. report.json has all that was kept."),
  ];
}
