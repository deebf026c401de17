"""A pairing as the map that says it."""

import json
import re
from collections import defaultdict
from typing import Any

from ...scripts.names import without_step
from ..alignment.proposals import with_stars
from .assignment import NUMBER, Assignment, layer_forms
from .pieces import Piece
from .pool import Form, Pool

# The dump's names for one of the model's, or patterns of both.
Sources = dict[str, tuple[str, ...]]


def _unbatched(shape: list[int]) -> list[int]:
    return _unbatched(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _in_every_step(values: dict[str, Any], needed: set[str]) -> dict[str, Any]:
    """A rule for a name of the first step holds in all, so the others get their own where they differ."""
    bare = {without_step(name) for name in needed}
    return {
        name: value
        for name, value in values.items()
        if without_step(name) in bare and (name == without_step(name) or values.get(without_step(name)) != value)
    }


def _layout_rules(assignment: Assignment, pool: Pool) -> tuple[dict[str, Any], dict[str, Any]]:
    orders: dict[str, Any] = {}
    shapes: dict[str, Any] = {name: shape for name, (_, shape) in assignment.inputs.items() if shape}
    turned, misshapen = set(), set(shapes)
    for target, paired in assignment.pairs.items():
        order, shape, match = list(paired.match.order), list(paired.shape), paired.match
        orders[target] = order
        shapes[target] = [-1 if axis == len(shape) - 2 else size for axis, size in enumerate(shape)]
        stored = list(pool.shapes[match.pieces[0]])
        stored[-1] *= len(match.pieces) if match.form is Form.JOIN else 1
        if order != sorted(order):
            turned.add(target)
        if _unbatched([stored[axis] for axis in order]) != _unbatched(shape):
            misshapen.add(target)
    return _in_every_step(orders, turned), _in_every_step(shapes, misshapen)


def _starred(target: str, names: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """The ways to write the rule with `*` for its layer."""
    bare = without_step(target)
    number = re.search(r"(?<![^.])[0-9]+(?![^.:#])", bare)
    if not number or any("*" in name for name in names):
        return []
    ways = []
    for offset in (0, 1):
        forms = [sorted(form for form in layer_forms(name, int(number[0])) if form[2] == offset) for name in names]
        for choice in range(max(map(len, forms)) if all(forms) else 0):
            chosen = [options[min(choice, len(options) - 1)] for options in forms]
            is_plain = all(name == f"{form[0]}{number[0]}{form[1]}" for name, form in zip(names, chosen, strict=True))
            star = "*" if is_plain else "{*-1}" if offset else "{*}"
            pattern = target.removesuffix(bare) + bare[: number.start()] + star + bare[number.end() :]
            ways.append((pattern, tuple(f"{before}*{after}" for before, after, _ in chosen)))
    return ways


def _compacted(sources: Sources, others: set[str]) -> Sources:
    """Joins the rules that differ only in their layer, if the pattern takes no name that it should not."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for target, names in sources.items():
        for way in _starred(target, names):
            groups[way].append(target)
    every = {*others, *(name for names in sources.values() for name in names)}
    rules: Sources = {}
    left = dict(sources)
    for (pattern, starred), targets in sorted(groups.items(), key=lambda group: -len(group[1])):
        targets = [target for target in targets if target in left]
        if len(targets) < 2 or pattern in rules:
            continue
        own = {name for target in targets for name in sources[target]}
        ends = [one.split("*") for one in starred]
        caught = {
            name for name in every - own for before, after in ends if name.startswith(before) and name.endswith(after)
        }
        # A rule with no `*` is more specific, and one with more text around it.
        if caught.isdisjoint(others) and all(_has_its_own_rule(name, ends) for name in caught):
            rules[pattern] = starred
            left = {target: names for target, names in left.items() if target not in targets}
    return rules | left


def _has_its_own_rule(name: str, ends: list[list[str]]) -> bool:
    """Its own pattern could star only one number, and so has more text than these."""
    longest = max((len(number[0]) for number in NUMBER.finditer(name)), default=0)
    fillers = [
        name[len(before) : len(name) - len(after)]
        for before, after in ends
        if name.startswith(before) and name.endswith(after)
    ]
    return all(len(filler) > longest or filler.isdecimal() for filler in fillers)


def _splits(pieces: frozenset[Piece], is_stepped: bool) -> tuple[dict[str, Any], list[str]]:
    """The rules, and the names of all the parts that they make."""
    rules: dict[str, Any] = {}
    parts = []
    for piece in sorted(pieces, key=str):
        name = piece.source
        for cut in piece.cuts:
            rules[name] = {"axis": cut.axis, "sizes": list(cut.sizes)}
            if cut.is_of_tokens and is_stepped:
                rules[f"step.*.{name}"] = {"axis": cut.axis, "sizes": [min(size, 1) for size in cut.sizes]}
            parts += [f"{name}.{index}" for index in range(len(cut.sizes))]
            name = f"{name}.{cut.index}"
    return rules, [part for part in dict.fromkeys(parts) if part not in rules]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(member)}' for key, member in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


def as_map(assignment: Assignment, pool: Pool, ignored: list[str], kept: set[str], is_stepped: bool) -> str:
    """`kept` are the dump's names that need no rule."""
    pieces, pairs = assignment.pieces(), assignment.pairs
    stacks = sorted({piece.source for piece in pieces if piece.layer is not None})
    splits, parts = _splits(pieces, is_stepped)
    parts += [piece.name for piece in pool.shapes if piece.layer is not None and piece.source in stacks]
    sources: Sources = {target: tuple(piece.name for piece in one.match.pieces) for target, one in pairs.items()}
    sources |= {target: (name,) for target, (name, _) in assignment.inputs.items()}
    used, targets = {name for names in sources.values() for name in names}, {*sources, *kept}
    ignored = [*ignored, *(part for part in parts if part not in used)]

    def rules_for(*forms: Form) -> Sources:
        chosen = {
            target for target in sources if (pairs[target].match.form if target in pairs else Form.WHOLE) in forms
        }
        others = kept | {name for target in sources.keys() - chosen for name in sources[target]}
        return _compacted({target: names for target, names in sources.items() if target in chosen}, others)

    def starred(rules: dict[str, Any], others: set[str]) -> dict[str, Any]:
        return with_stars(rules, others - rules.keys(), renames=False)

    turned, merged = _layout_rules(assignment, pool)
    is_logits = {target for target in pairs if without_step(target) == "output.logits"}
    last_rows = {
        target: "last" for target, one in pairs.items() if one.match.form is Form.LAST_ROW and target not in is_logits
    }
    renames = rules_for(Form.WHOLE, Form.LAST_ROW)
    tables: dict[str, dict[str, Any]] = {
        "given": assignment.given,
        "split": starred(splits, {*pool.tensors, *parts}),
        "rename": {name: target for target, (name,) in renames.items()},
        "join": rules_for(Form.JOIN),
        "sum": rules_for(Form.SUM),
        "permute": starred(turned, targets),
        "merge": starred(merged, targets),
        "rows": starred(last_rows, targets),
    }
    lines = ["schema = 1", *([f"unstack = {_toml(stacks)}"] if stacks else [])]
    if patterns := list(starred(dict.fromkeys(ignored, True), {*used, *kept, *stacks, *splits})):
        lines.append(f"ignore = {_toml(patterns)}")
    for table, rules in tables.items():
        lines += (
            ["", f"[{table}]", *(f"{_toml(key)} = {_toml(value)}" for key, value in rules.items())] if rules else []
        )
    return "\n".join(lines) + "\n"
