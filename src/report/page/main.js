const data = JSON.parse(document.getElementById("data").textContent);
const { report } = data;
const MARKS = { pass: "✓", fail: "✗", not_run: "–" };

function caseView(testCase) {
  const detail = make("div", { id: "detail", "aria-live": "polite" });
  const open = (index) => {
    markCurrent(buttons, index, "aria-current");
    detail.replaceChildren(make("div", {}, stageDetail(testCase.stages[index], testCase)));
    const top = buttons[index].offsetTop;
    if (top < list.scrollTop || top > list.scrollTop + list.clientHeight - 24) list.scrollTop = top - list.clientHeight / 3;
  };
  const buttons = testCase.stages.map((stage, index) =>
    make("button", { click: () => open(index) },
      make("span", { class: stage.status, role: "img", "aria-label": stage.status.replace("_", " ") }, MARKS[stage.status]),
      make("span", { class: "name" }, stage.name),
      stage.status !== "not_run" && stage.statistics && make("span", { class: stage.status === "fail" ? "fail" : "soft" }, multiple(stage.statistics[0].ratio))));
  const list = make("nav", { class: "stages", "aria-label": "Stages", keydown: arrowKeys(buttons) }, buttons);
  const first = [(stage) => stage.status === "fail", (stage) => stage.name.startsWith("tokens") && stage.status === "pass", () => true];
  return {
    nodes: [testCase.prompt && make("p", { class: "soft" }, `Prompt: ${testCase.prompt}`), chart(testCase.stages, open), make("div", { class: "columns" }, list, detail)],
    start: () => buttons.length && open(first.map((test) => testCase.stages.findIndex(test)).find((index) => index >= 0)),
  };
}

function provenance(value) {
  if (value === null || typeof value !== "object") return String(value);
  if (Array.isArray(value)) return value.map((item) => (typeof item === "object" ? JSON.stringify(item) : item)).join(" ");
  return facts(Object.entries(value).map(([key, inner]) => [key, provenance(inner)]));
}

function page() {
  const panel = make("div", { role: "tabpanel" });
  const show = (index) => {
    markCurrent(tabs, index, "aria-selected");
    const view = caseView(report.cases[index]);
    panel.replaceChildren(make("div", {}, view.nodes));
    view.start();
  };
  const tabs = report.cases.map((testCase, index) => {
    const [, failed, skipped] = data.counts[index];
    const status = failed ? "fail" : skipped ? "not_run" : "pass";
    return make("button", { role: "tab", click: () => show(index) }, make("span", { class: status }, `${MARKS[status]} `), testCase.name);
  });
  const remarks = [...data.remarks, ...(data.thinned ? ["To keep this page small, some stages and drawings are left out. report.json has them all."] : [])];
  document.getElementById("page").replaceChildren(
    make("header", {},
      make("p", { class: "soft" }, `parity · ${report.title}`),
      make("h1", {}, make("span", { class: `badge ${report.verdict}` }, report.verdict.toUpperCase()), " ", data.headline),
      make("pre", { "aria-label": "The command that repeats this run" }, report.command),
      data.facts && facts(data.facts),
      remarks.map((remark) => make("p", { class: "soft" }, `Note: ${remark}`))),
    make("div", { role: "tablist", "aria-label": "Cases", keydown: arrowKeys(tabs) }, tabs),
    panel,
    make("details", {}, make("summary", {}, "Provenance"), provenance(report.provenance)));
  if (tabs.length) show(Math.max(0, report.cases.findIndex((testCase) => testCase.name === report.first_breach?.case)));
}

page();
