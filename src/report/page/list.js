// A case's stages as a list that can be searched. The search outlasts a change of case.
const FILTERS = {
  "All stages": () => true,
  "Failed or not judged": (stage) => stage.status !== "pass",
  Failed: (stage) => stage.status === "fail",
  "Not judged": (stage) => stage.status === "not_run",
};
const search = { words: "", filter: "All stages" };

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
    const { words, filter } = Object.assign(search, change);
    const wanted = words.toLowerCase().split(/\s+/);
    const isShown = (stage) => FILTERS[filter](stage) && wanted.every((word) => stage.name.toLowerCase().includes(word));
    buttons.forEach((button, at) => (button.hidden = !isShown(stages[at])));
    const shown = buttons.filter((button) => !button.hidden).length;
    fill(count, shown < stages.length ? `${shown} of ${counted(stages.length, "stage")}` : counted(shown, "stage"));
    placeTabStop();
  };
  const openFirst = (event) => event.key === "Enter" && buttons.find((button) => !button.hidden)?.click();
  const box = make("input", { type: "search", value: search.words, placeholder: "Search stages", "aria-label": "Search stages", keydown: openFirst, input: () => narrow({ words: box.value }) });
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
