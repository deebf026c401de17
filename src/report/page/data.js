// The report, what its stages are, and the address that names one of them.
const data = JSON.parse(document.getElementById("data").textContent);
const { report } = data;
const MARKS = { pass: "✓", fail: "✗", known: "!", not_run: "–" };

// A place is a stage in its case.
const places = report.cases.flatMap((testCase) => testCase.stages.map((stage) => ({ testCase, stage })));

const requestOf = (stage) => stage.id.request ?? 0;
const stepOf = (stage) => stage.id.step ?? 0;
const stateOf = (stage) => (stage.status === "fail" && stage.known !== undefined ? "known" : stage.status);
// What is not finite is stored as a string.
const numberOf = (value) => (typeof value === "string" ? Infinity : value);
// A breach that no number decides, such as a wrong shape, is beyond every limit.
const shareOf = (stage) => (stage.deciding ? numberOf(stage.deciding.share) : stage.status === "fail" ? Infinity : 0);

function stageSummary(stage) {
  const share = stage.deciding && `, ${stage.deciding.text} its limit (${stage.deciding.statistic})`;
  return `${stage.name}: ${stateOf(stage).replace("_", " ")}${share || ""}`;
}

function mark(state) {
  return make("span", { class: state, role: "img", "aria-label": state.replace("_", " ") }, MARKS[state]);
}

const nearestFirst = places.filter(({ stage }) => stage.status === "pass" && shareOf(stage) > 0).sort((a, b) => shareOf(b.stage) - shareOf(a.stage));

const addressed = () => new URLSearchParams(location.hash.slice(1));

// An index that lists this run says so in the address. Only a relative path to an index is followed.
const toldIndex = addressed().get("index")?.match(/^\.\/[\w.%/-]*index\.html$/)?.[0];
const indexAddress = toldIndex ?? (report.standing && "../../index.html");

function addressOf({ testCase, stage }) {
  const parts = [["case", testCase.name], ["stage", stage?.name], ["index", toldIndex]].filter(([, value]) => value !== undefined);
  return `#${parts.map(([key, value]) => `${key}=${encodeURIComponent(value)}`).join("&")}`;
}

function linkTo(place, text = place.stage.name) {
  const follow = (event) => {
    if (hasModifier(event)) return;
    event.preventDefault();
    go(place, { reveals: true });
  };
  return make("a", { href: addressOf(place), click: follow }, text);
}
