// What is said of the whole run: the header, and how far the verdict reaches.
const inCase = ({ testCase }) => report.cases.length > 1 && make("span", { class: "soft" }, ` in ${testCase.name}`);
const placeOf = (names) => places.find(({ testCase, stage }) => testCase.name === names?.case && stage.name === names.stage);
const leadingPlace = placeOf(data.leading);

function breachList() {
  const breached = ["fail", "known"].flatMap((state) => places.filter(({ stage }) => stateOf(stage) === state));
  const item = (place) => {
    const { stage } = place;
    const rest = stage.headline?.slice(stage.name.length) ?? ` ${stage.reason}`;
    return make("li", {}, mark(stateOf(stage)), " ", linkTo(place), inCase(place), rest);
  };
  const total = report.cases.reduce((sum, { counts }) => sum + counts.fail + counts.known, 0);
  const title = total > breached.length ? `The first ${breached.length} of ${total} breaches` : `${total} ${total === 1 ? "breach" : "breaches"}`;
  const isInHeadline = total === 1 && !report.standing?.headline;
  return total > 0 && !isInHeadline && figure(title, make("ul", { class: "breaches" }, breached.map(item)));
}

function leftOutNote({ drawings, figures, stages }) {
  const parts = [drawings && counted(drawings, "drawing"), figures && `the figures of ${counted(figures, "stage")}`, stages && `${counted(stages, "stage")} altogether`];
  return `to stay under 5 MB this page leaves out ${parts.filter(Boolean).join(", ")}, starting with what is furthest from a limit. report.json has them all`;
}

// A row for each kind of edge, and a cell for each edge.
function huntedEdges({ edges }) {
  const meaning = { pass: "reached", fail: "failed", not_run: "not reached" };
  const cell = ({ label, reason, status }) =>
    make("li", { title: [reason, meaning[status]].filter(Boolean).join(": "), style: `padding:0 6px;text-indent:0;border-radius:6px;border:1px ${status === "not_run" ? "dashed" : "solid"} var(--${status === "fail" ? "fail" : "rule"});background:${status === "pass" ? "var(--band)" : "none"}` },
      mark(status), " ", label, reason && make("span", { class: "soft" }, ` ${reason}`));
  const row = (kind) => [kind, make("ul", { style: "display:flex;flex-wrap:wrap;gap:4px;margin-bottom:4px" }, edges.filter((edge) => edge.kind === kind).map(cell))];
  const key = Object.entries(meaning).map(([status, word]) => [mark(status), ` ${word}  `]);
  return figure("The hunt's edges", facts([...new Set(edges.map(({ kind }) => kind))].map(row)), make("p", { class: "soft" }, key));
}

function hunted(hunt) {
  const variation = ({ input, status }) => [mark(status), " ", input];
  const varied = hunt.varied.length > 0 && figure("The smallest failing input, and with one thing changed",
    make("ul", {}, [{ input: hunt.smallest, status: "fail" }, ...hunt.varied].map((one) => make("li", {}, variation(one)))));
  return make("div", { role: "region", "aria-label": "What the hunt tried" }, varied, huntedEdges(hunt));
}

function header() {
  const { standing } = report;
  const remarks = nodesOf([data.remarks, data.left_out && leftOutNote(data.left_out)]);
  const back = indexAddress && [make("a", { href: indexAddress }, "← Index of all runs"), " · "];
  return make("header", {},
    make("p", { class: "soft" }, back, `parity · ${standing ? `${standing.run} · ` : ""}${report.title}`),
    make("h1", {}, badge(data.state), " ", data.finding, " ", make("span", { class: "reach" }, `[${data.reach}]`)),
    make("pre", { "aria-label": "The command that repeats this run" }, report.command),
    leadingPlace && !standing?.headline && facts(leadingPlace.stage.facts),
    breachList(),
    report.hunt && hunted(report.hunt),
    standing?.changes.length > 0 && figure("Since the baseline", list(standing.changes)),
    report.proposed_map && figure("A map under which the trace would fit the model", make("pre", {}, report.proposed_map)),
    remarks.map((remark) => make("p", { class: "soft" }, "Note: ", foldedText(remark))));
}

function nearest() {
  const item = (place) => [make("b", {}, place.stage.deciding.text), " ", linkTo(place), inCase(place), make("span", { class: "soft" }, `, ${place.stage.deciding.statistic}`)];
  return nearestFirst.length > 0 && figure(data.state === "pass" ? "Nearest to a limit" : "Nearest to a limit, of what passed", list(nearestFirst, item));
}

const isWithin = (module, outer) => module === outer || module.startsWith(`${outer}.`);
const overlaps = (a, b) => isWithin(a, b) || isWithin(b, a);

// Every step of every case, with the modules that its stages answer for.
const plannedSteps = report.cases.flatMap((testCase) => {
  const steps = new Map();
  for (const stage of testCase.stages) {
    const step = steps.get(stepOf(stage)) ?? steps.set(stepOf(stage), { testCase, label: stepLabel(stage), modules: [] }).get(stepOf(stage));
    step.modules.push(...(stage.modules ?? []));
  }
  return [...steps.values()];
});

// A module that only some steps cover is listed with those that do not.
function uncoveredModule(module) {
  const gaps = plannedSteps.filter(({ modules }) => !modules.some((outer) => isWithin(module, outer)));
  if (gaps.length === plannedSteps.length || gaps.length === 0 || data.left_out) return module;
  const name = ({ testCase, label }) => `${label === "prompt" ? "the prompt" : `step ${label}`}${report.cases.length > 1 ? ` of ${testCase.name}` : ""}`;
  return [module, make("span", { class: "soft" }, " in ", foldedText(gaps.map(name).join(", ")))];
}

function coverage() {
  const byCase = report.cases.map(({ counts }) => counts.pass + counts.fail + counts.known).filter(Boolean);
  const judged = byCase.reduce((sum, count) => sum + count, 0);
  const modules = [...new Set(places.flatMap(({ stage }) => (stage.status === "not_run" ? [] : (stage.modules ?? []))))]
    .filter((module) => !report.uncovered?.some((gap) => overlaps(module, gap)));
  const sentence = `${counted(judged, "stage")} in ${counted(byCase.length, "case")}${modules.length ? ", for these modules:" : "."}`;
  return figure("Covered", make("p", {}, sentence), modules.length > 0 && list(modules));
}

function overview() {
  const listed = (title, items, draw) => items?.length > 0 && figure(title, list(items, draw));
  const fault = ({ detail, stages }) => [detail, make("span", { class: "soft" }, ` in ${counted(stages, "stage")}`)];
  const knownBreach = ({ stage, case: caseName, reason }) => `${stage}${caseName ? ` in ${caseName}` : ""}: ${reason}`;
  return make("div", { class: "overview", role: "region", "aria-label": "What the verdict rests on" },
    nearest(),
    coverage(),
    listed("Not covered", report.uncovered, uncoveredModule),
    listed("Taken on trust", report.trusted) || (places.length > 0 && figure("Taken on trust", make("p", {}, "Nothing."))),
    listed("The input is too small to exercise", report.unexercised),
    // A breach's own cause may have been ruled out in the stages before it.
    !report.first_breach && listed("Ruled out below the noise floor", report.below_floor?.ruled_out, fault),
    listed("Too small to test on this input", report.below_floor?.too_small, fault),
    listed("Listed as known", report.standing?.known_breaches, knownBreach));
}

function provenance(value) {
  if (value === null || typeof value !== "object") return String(value);
  if (Array.isArray(value)) return value.map((item) => (typeof item === "object" ? JSON.stringify(item) : item)).join(" ");
  return facts(Object.entries(value).map(([key, inner]) => [key, provenance(inner)]));
}
