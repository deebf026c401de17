"""A pairing as the map that says it."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...scripts.names import without_step
from ..alignment.proposals import with_stars
from .pool import Match, Piece, Pool
from .walk import Paired

_NUMBER = re.compile(r"[0-9]+")


@dataclass
class Assignment:
    # By the name that a trace would give each.
    pairs: dict[str, Paired] = field(default_factory=dict)
    # Inputs: the dump's name for each and, where the dump lacks it, its values.
    inputs: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    given: dict[str, list[list[int]]] = field(default_factory=dict)

    def used(self) -> set[str]:
        return {
            *(paired.match.piece.name for paired in self.pairs.values()),
            *(name for name, _ in self.inputs.values()),
        }


def complete_by_names(pairs: dict[str, Paired], pool: Pool, modules: set[str]) -> None:
    """A faulty layer's tensors match nothing, but are named as the other layers' are. So they are judged too."""
    by_role: dict[str, list[tuple[int, Paired]]] = defaultdict(list)
    for target, paired in pairs.items():
        if number := _NUMBER.search(target):
            by_role[_NUMBER.sub("*", target, count=1)].append((int(number[0]), paired))
    free = {piece.name: piece for piece in pool.shapes.keys() - {paired.match.piece for paired in pairs.values()}}
    for role, members in by_role.items():
        forms = [_forms(paired.match.piece.name, layer) for layer, paired in members]
        model = members[0][1]
        for before, after, offset in set.intersection(*forms) if len(members) > 1 else ():
            for layer in range(len(modules)):
                target, piece = role.replace("*", str(layer)), free.get(f"{before}{layer + offset}{after}")
                is_open = target not in pairs and target.partition(":")[0] in modules
                if piece and is_open and pool.shapes[piece] == pool.shapes[model.match.piece]:
                    pairs[target] = Paired(Match(free.pop(piece.name), model.match.order, 0.0), model.shape)


def _forms(name: str, layer: int) -> set[tuple[str, str, int]]:
    """Each number in the name that may count the layers: what is around it, and what it counts from."""
    numbers = (number for number in _NUMBER.finditer(name) if int(number[0]) - layer in (0, 1))
    return {(name[: number.start()], name[number.end() :], int(number[0]) - layer) for number in numbers}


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
        order, shape = list(paired.match.order), list(paired.shape)
        orders[target] = order
        shapes[target] = [-1 if axis == len(shape) - 2 else size for axis, size in enumerate(shape)]
        if order != sorted(order):
            turned.add(target)
        if _unbatched([pool.shapes[paired.match.piece][axis] for axis in order]) != _unbatched(shape):
            misshapen.add(target)
    return _in_every_step(orders, turned), _in_every_step(shapes, misshapen)


def as_map(assignment: Assignment, pool: Pool, ignored: list[str], kept: set[str]) -> str:
    """`kept` are the dump's names that need no rule."""
    renamed = {paired.match.piece.name: target for target, paired in assignment.pairs.items()}
    renamed |= {name: target for target, (name, _) in assignment.inputs.items()}
    targets = {*renamed.values(), *kept}
    turned, merged = _layout_rules(assignment, pool)
    pieces: list[Piece] = [paired.match.piece for paired in assignment.pairs.values()]
    tables: dict[str, dict[str, Any]] = {
        "given": assignment.given,
        "unstack": {piece.source: True for piece in pieces if piece.layer is not None},
        "rename": with_stars(renamed, kept, renames=True),
        "permute": with_stars(turned, targets - turned.keys(), renames=False),
        "merge": with_stars(merged, targets - merged.keys(), renames=False),
    }
    lines = ["schema = 1"]
    if stacks := list(tables.pop("unstack")):
        lines.append(f"unstack = {json.dumps(stacks, ensure_ascii=False)}")
    if patterns := list(with_stars(dict.fromkeys(ignored, True), {*renamed, *kept, *stacks}, renames=False)):
        lines.append(f"ignore = {json.dumps(patterns, ensure_ascii=False)}")
    for table, rules in tables.items():
        written = [" = ".join(json.dumps(side, ensure_ascii=False) for side in rule) for rule in rules.items()]
        lines += ["", f"[{table}]", *written] if rules else []
    return "\n".join(lines) + "\n"
