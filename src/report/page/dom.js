// Text only ever goes in as text nodes, so nothing in a report can become markup.
const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "circle", "text", "image", "title"]);
const FOLDED_ITEMS = 5;
const FOLDED_CHARACTERS = 300;

const nodesOf = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  return fill(node, children);
}

// Children are added one by one, since there can be more than a call takes arguments.
function fill(node, ...children) {
  node.replaceChildren();
  for (const child of nodesOf(children)) node.append(child);
  return node;
}

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function scientific(value) {
  if (value === null || value === undefined) return "–";
  return typeof value === "string" || value === 0 ? String(value) : value.toExponential(1).replace("+", "");
}

function multiple(ratio) {
  if (typeof ratio === "string") return "not finite";
  return `${ratio < 10 ? ratio.toFixed(2) : ratio < 1e6 ? ratio.toFixed(0) : scientific(ratio)}x`;
}

// A long path breaks at its dots, and not within a word.
const breakable = (name) => name.split(/(?<=\.)/).map((part) => [part, make("wbr")]);
const badge = (state) => make("span", { class: `badge ${state}` }, state.replace("_", " ").toUpperCase());
const figure = (title, ...content) => make("section", {}, make("h3", {}, title), content);

// Shows the first few of `items` in `holder`, and all of them when asked.
function folded(holder, items, draw) {
  const isShort = items.length <= FOLDED_ITEMS + 1;
  const show = (count) => fill(holder, items.slice(0, count).map(draw));
  show(isShort ? items.length : FOLDED_ITEMS);
  const toggle = ({ target }) => {
    const expands = target.getAttribute("aria-expanded") === "false";
    show(expands ? items.length : FOLDED_ITEMS);
    target.setAttribute("aria-expanded", expands);
    target.textContent = expands ? "Show fewer" : `Show all ${items.length}`;
  };
  return !isShort && make("button", { class: "more", "aria-expanded": false, click: toggle }, `Show all ${items.length}`);
}

function list(items, draw = (item) => item) {
  const holder = make("ul");
  return [holder, folded(holder, items, (item) => make("li", {}, draw(item)))];
}

function foldedText(text) {
  if (typeof text !== "string" || text.length <= FOLDED_CHARACTERS) return text;
  const shown = make("span", {}, `${text.slice(0, FOLDED_CHARACTERS)}… `);
  return [shown, make("button", { class: "more", click: () => fill(shown, text).nextSibling.remove() }, "Show all")];
}

function table(headings, rows, { folds = false } = {}) {
  const row = (cells) => make("tr", {}, cells.map((cell) => make("td", { class: "number" }, cell)));
  const head = make("thead", {}, make("tr", {}, headings.map((heading) => make("th", { scope: "col" }, heading))));
  const body = make("tbody", {}, !folds && rows.map(row));
  return make("div", { class: "scroll" }, make("table", {}, head, body), folds && folded(body, rows, row));
}

function facts(pairs) {
  return make("dl", {}, pairs.map(([label, value]) => [make("dt", {}, label), make("dd", {}, foldedText(value))]));
}

function legend(entries) {
  const entry = ({ colour, label, sign }) =>
    make("span", {}, sign ? make("b", { style: `color:${colour}` }, `${sign} `) : make("i", { style: `background:${colour}` }), label);
  return make("div", { class: "legend" }, nodesOf(entries).map(entry));
}

// Drawn at the width that it has, and again when that changes, so that its text keeps its size.
function fitted(draw) {
  const holder = make("div");
  let drawnAt = 0;
  const redraw = () => {
    if (holder.clientWidth === drawnAt || !holder.clientWidth) return;
    drawnAt = holder.clientWidth;
    fill(holder, draw(drawnAt));
  };
  queueMicrotask(redraw);
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(holder);
  return holder;
}

const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;

// Arrow keys move within a group of buttons, and Tab leaves it. With a modifier they are the browser's.
function arrowKeys(choose) {
  return (event) => {
    if (hasModifier(event)) return;
    const buttons = [...event.currentTarget.querySelectorAll("button:not([hidden])")];
    const at = buttons.indexOf(document.activeElement);
    const targets = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: buttons.length - 1 };
    const target = buttons[targets[event.key]];
    if (!target) return;
    event.preventDefault();
    target.focus();
    choose(Number(target.value), event);
  };
}

function markCurrent(buttons, current, attribute) {
  buttons.forEach((button, at) => {
    button.setAttribute(attribute, at === current);
    button.tabIndex = at === current ? 0 : -1;
  });
}
