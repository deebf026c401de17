// The page shows the place that its address names, so links, reload and Back all work alike.
const detailPane = make("div", { id: "detail", "aria-live": "polite", tabindex: -1 });
const casePanel = make("div", { role: "tabpanel" });
const notice = make("p", { class: "incomplete", role: "alert", tabindex: -1 });
let shown = { testCase: null, list: null };

function caseState({ counts }) {
  return ["fail", "known", "not_run"].find((state) => counts[state] > 0) ?? (counts.pass > 0 ? "pass" : "not_run");
}

const chooseCase = (at, event) => go({ testCase: report.cases[at] }, { replaces: event.repeat });
const tabs = report.cases.map((testCase, at) =>
  make("button", { role: "tab", value: at, click: (event) => chooseCase(at, event) }, mark(caseState(testCase)), " ", testCase.name));

// Where a case opens when no stage is named: on what went wrong, or else on its answer.
function firstStage({ stages }) {
  const tests = [
    (stage) => stateOf(stage) === "fail",
    (stage) => stage.status === "fail",
    (stage) => stage.status === "not_run",
    (stage) => stage.id.holds === "tokens",
  ];
  const nearestStage = () => stages.reduce((best, stage) => (shareOf(stage) > shareOf(best) ? stage : best), stages[0]);
  return tests.map((test) => stages.find(test)).find(Boolean) ?? nearestStage();
}

// Where the page opens when its address names nothing: on what its headline is about, or else on no stage.
function firstPlace() {
  if (data.state === "pass") return nearestFirst[0] ?? { testCase: report.cases[0] };
  const unjudged = places.find(({ stage }) => stage.status === "not_run" && stage.known === undefined);
  const subjects = { stale: [placeOf(data.mended)], incomplete: report.error ? [leadingPlace, unjudged] : [unjudged, leadingPlace] };
  return (subjects[data.state] ?? [leadingPlace, unjudged]).find(Boolean) ?? { testCase: report.cases[0], stage: null };
}

function addressedPlace() {
  const [caseName, stageName] = ["case", "stage"].map((key) => addressed().get(key));
  if (caseName === null && stageName === null) return firstPlace();
  const testCase = report.cases.find(({ name }) => name === caseName);
  const matches = places.filter((place) => place.stage.name === stageName && (caseName === null || place.testCase === testCase));
  const found = stageName === null ? testCase && { testCase } : (matches.find(({ stage }) => stage.status === "fail") ?? matches[0]);
  if (found) return found;
  fill(notice, `This page has no ${caseName !== null && !testCase ? `case ${caseName}` : `stage ${stageName}`}.`);
  return testCase ? { testCase } : firstPlace();
}

function showCase(testCase) {
  const open = (stage) => go({ testCase, stage }, { reveals: true });
  shown = { testCase, list: stageList(testCase) };
  markCurrent(tabs, report.cases.indexOf(testCase), "aria-selected");
  fill(casePanel,
    testCase.prompt && make("p", { class: "soft" }, "Prompt: ", foldedText(testCase.prompt)),
    shareChart(testCase, open),
    weightGrid(testCase, open),
    decodeGrids(testCase, open),
    make("div", { class: "columns" }, shown.list.node, detailPane),
    errorChart(testCase, open));
}

function showAddressed() {
  fill(notice);
  const { testCase, stage = firstStage(testCase) } = addressedPlace();
  if (testCase !== shown.testCase) showCase(testCase);
  fill(detailPane, stage ? stageDetail({ testCase, stage }) : make("p", { class: "soft" }, "Choose a stage to see its figures."));
  shown.list.select(stage);
}

// Once the charts above it have been drawn.
function reveal() {
  queueMicrotask(() => {
    const target = notice.textContent ? notice : detailPane;
    target.scrollIntoView({ block: "nearest" });
    target.focus({ preventScroll: true });
  });
}

// A held key replaces its entry in the history, so that one Back undoes it.
function go({ testCase, stage = firstStage(testCase) }, { replaces = false, reveals = false } = {}) {
  const address = addressOf({ testCase, stage });
  if (address !== location.hash) history[replaces ? "replaceState" : "pushState"](null, "", address);
  showAddressed();
  if (reveals) reveal();
}

const isPass = data.state === "pass";
fill(document.getElementById("page"),
  header(),
  isPass && overview(),
  notice,
  make("div", { role: "tablist", "aria-label": "Cases", keydown: arrowKeys(chooseCase) }, tabs),
  casePanel,
  !isPass && overview(),
  make("details", {}, make("summary", {}, "Provenance"), provenance(report.provenance)));

if (report.cases.length > 0) {
  const followAddress = () => {
    showAddressed();
    if (addressed().has("stage")) reveal();
  };
  addEventListener("hashchange", followAddress);
  followAddress();
}
