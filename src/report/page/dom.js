// Text only ever goes in as text nodes, so nothing in a report can become markup.
const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "circle", "text", "image", "title"]);

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function scientific(value) {
  if (value === null || value === undefined) return "–";
  return typeof value === "string" || value === 0 ? String(value) : value.toExponential(1);
}

function multiple(ratio) {
  if (typeof ratio === "string") return ratio;
  return `${ratio < 10 ? ratio.toFixed(2) : ratio < 1e4 ? ratio.toFixed(0) : ratio.toExponential(1).replace("+", "")}×`;
}

function table(headings, rows) {
  const row = (cells) => make("tr", {}, cells.map((cell) => make("td", { class: "number" }, cell)));
  const head = make("thead", {}, make("tr", {}, headings.map((heading) => make("th", { scope: "col" }, heading))));
  return make("div", { class: "scroll" }, make("table", {}, head, make("tbody", {}, rows.map(row))));
}

function facts(pairs) {
  return make("dl", {}, pairs.map(([label, value]) => [make("dt", {}, label), make("dd", {}, value)]));
}

function legend(entries) {
  return make("div", { class: "legend" }, entries.map(([colour, label]) => make("span", {}, make("i", { style: `background:${colour}` }), label)));
}

// Arrow keys move within a group of buttons, and Tab leaves it.
function arrowKeys(buttons) {
  return (event) => {
    const at = buttons.indexOf(document.activeElement);
    const targets = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: buttons.length - 1 };
    const target = buttons[targets[event.key]];
    if (!target) return;
    event.preventDefault();
    target.focus();
    target.click();
  };
}

function markCurrent(buttons, current, attribute) {
  buttons.forEach((button, at) => {
    button.setAttribute(attribute, at === current);
    button.tabIndex = at === current ? 0 : -1;
  });
}
