// Where inside a failing stage its error arises.
function blockParts({ parts, suspects }) {
  const part = (name) => (suspects.includes(name) ? make("li", { class: "fail", "aria-label": `${name}, suspect` }, "✗ ", name) : make("li", {}, name));
  return parts.length > 1 && figure(`Its parts, in the order that they run${suspects.length ? "; the suspect is marked" : ""}`, make("ol", { class: "parts" }, parts.map(part)));
}

function profile({ unit, first, members_per_bar: members, floors }) {
  const worst = largest(floors);
  const name = (at) => `${unit} ${first + at * members}${members > 1 ? ` to ${first + (at + 1) * members - 1}` : ""}`;
  const bar = (value, at) => make("i", { style: `height:${Math.max(1, (100 * value) / worst)}%`, title: `${name(at)}: ${multiple(value)} the noise floor` });
  const summary = `The worst is ${name(floors.indexOf(worst))}, at ${multiple(worst)} the noise floor.`;
  return figure(`Error by ${unit}`,
    make("div", { class: "bars", role: "img", "aria-label": summary }, floors.map(bar)),
    make("p", { class: "soft" }, `From ${name(0)}, on the left. ${summary}`));
}

function placeFigures({ place, folded_facts: folded }) {
  return [
    place && [blockParts(place), make("div", { class: "grids" }, place.profiles.map(profile))],
    folded?.length > 0 && make("details", { class: "tried" }, make("summary", {}, "What did not fit, and what could not be run"), facts(folded)),
  ];
}
