// A case's stages as a list that can be searched. The search outlasts a change of case.
const FILTERS = {
  "All stages": () => true,
  "Failed or not judged": (stage) => stage.status !== "pass",
  Failed: (stage) => stage.status === "fail",
  "Not judged": (stage) => stage.status === "not_run",
};
const search = { words: "", filter: "All stages" };
const LISTED_ELSEWHERE = 8;

function isWanted(stage) {
  const name = stage.name.toLowerCase();
  return FILTERS[search.filter](stage) && search.words.toLowerCase().split(/\s+/).every((word) => name.includes(word));
}

// An exact name comes before a part of one, and of equals the case that is open.
function bestMatch(openCase, found = places.filter(({ stage }) => isWanted(stage))) {
  const rank = ({ testCase, stage }) => 2 * (stage.name.toLowerCase() === search.words.trim().toLowerCase()) + (testCase === openCase);
  return found.reduce((best, place) => (rank(place) > rank(best) ? place : best), found[0]);
}

function matchesElsewhere(openCase) {
  const others = search.words.trim() ? report.cases.filter((testCase) => testCase !== openCase) : [];
  const byCase = others.map((testCase) => testCase.stages.filter(isWanted).map((stage) => ({ testCase, stage }))).filter((found) => found.length > 0);
  const link = (found) => [" ", linkTo(bestMatch(openCase, found), `${found[0].testCase.name} (${found.length})`)];
  const more = byCase.length - LISTED_ELSEWHERE;
  return byCase.length > 0 && ["; also in", byCase.slice(0, LISTED_ELSEWHERE).map(link), more > 0 && ` and ${counted(more, "other case")}`];
}

function stageButton(stage, at) {
  const share = stage.deciding && make("span", { class: `share ${stage.status === "fail" ? stateOf(stage) : "soft"}`, title: `${stage.deciding.statistic}, as a share of its limit` }, stage.deciding.text);
  return make("button", { value: at, tabindex: -1 }, mark(stateOf(stage)), make("span", { class: "name" }, stage.name.length > 24 ? breakable(stage.name) : stage.name), share);
}

function stageList(testCase) {
  const { stages } = testCase;
  const buttons = stages.map(stageButton);
  const choose = (at, event) => go({ testCase, stage: stages[at] }, { replaces: event.repeat });
  const click = (event) => event.target.closest("button") && choose(Number(event.target.closest("button").value), event);
  const nav = make("nav", { class: "stages", "aria-label": "Stages", keydown: arrowKeys(choose), click }, buttons);
  const count = make("p", { class: "soft", role: "status" });
  let [current, tabStop] = [null, null];

  // Tab stops at the open stage or, where that is filtered out, at the first that is shown.
  const placeTabStop = () => {
    if (tabStop) tabStop.tabIndex = -1;
    tabStop = current && !current.hidden ? current : buttons.find((button) => !button.hidden);
    if (tabStop) tabStop.tabIndex = 0;
  };
  const narrow = (change) => {
    Object.assign(search, change);
    buttons.forEach((button, at) => (button.hidden = !isWanted(stages[at])));
    const shown = buttons.filter((button) => !button.hidden).length;
    fill(count, shown < stages.length ? `${shown} of ${counted(stages.length, "stage")}` : counted(shown, "stage"), matchesElsewhere(testCase));
    placeTabStop();
  };
  const openBest = (event) => {
    const best = event.key === "Enter" && bestMatch(testCase);
    // Another case replaces this list, and the focus with it.
    if (best) go(best, { reveals: best.testCase !== testCase });
  };
  const box = make("input", { type: "search", value: search.words, placeholder: "Search stages", "aria-label": "Search stages", keydown: openBest, input: () => narrow({ words: box.value }) });
  const menu = make("select", { "aria-label": "Filter stages", change: () => narrow({ filter: menu.value }) }, Object.keys(FILTERS).map((name) => make("option", {}, name)));
  menu.value = search.filter;
  narrow({});

  const select = (stage) => {
    current?.removeAttribute("aria-current");
    current = buttons[stages.indexOf(stage)];
    current?.setAttribute("aria-current", true);
    placeTabStop();
    const top = current?.offsetTop ?? 0;
    if (top < nav.scrollTop || top > nav.scrollTop + nav.clientHeight - 24) nav.scrollTop = top - nav.clientHeight / 3;
  };
  return { node: make("div", { class: "list" }, nav, make("div", { class: "search", role: "search" }, box, menu), count), select };
}
