"""Finds by value what a map would have to say for a trace to fit the model. It is proposed, and not applied."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ...protocol.stages import Role
from ...protocol.tensors import read
from ...scripts.names import Name, without_step
from ...scripts.trace import TraceScript

# The largest relative error at which a tensor is taken for the model's.
PROPOSAL_ERROR = 0.05
TABLES = ("rename", "permute", "slice", "pairs", "rows")
_NUMBER = re.compile(r"[0-9]+")


@dataclass
class Match:
    error: float
    path: str
    order: tuple[int, ...] | None


def _error(port: Tensor, reference: Tensor) -> float:
    return float((port.reshape(reference.shape).float() - reference).norm() / reference.float().norm())


def _orders(port: Tensor, reference: Tensor) -> list[tuple[int, ...] | None]:
    if port.numel() != reference.numel():
        return []
    wanted = [size for size in reference.shape if size != 1]
    orders = itertools.permutations(range(port.ndim)) if port.ndim <= 4 else ()
    fitting = [order for order in orders if [port.shape[axis] for axis in order if port.shape[axis] != 1] == wanted]
    return [None, *fitting]


def _layouts(port: Tensor, reference: Tensor, role: Role) -> Iterator[tuple[str, Any, Tensor, Tensor]]:
    """A table, its rule's value, and the two tensors as that rule would compare them."""
    reference = (
        reference.reshape(reference.shape[reference.ndim - port.ndim :])
        if reference.shape[: reference.ndim - port.ndim].numel() == 1
        else reference
    )
    if port.ndim != reference.ndim or port.ndim < 2:
        return
    if port.shape == reference.shape:
        for width in range(port.shape[-1] // 2 * 2, 3, -2) if role == Role.STATE else ():
            halves = port[..., :width].unflatten(-1, (-1, 2)).mT.flatten(-2)
            yield "pairs", width, torch.cat([halves, port[..., width:]], dim=-1), reference
        return
    spare = [have - want for have, want in zip(port.shape, reference.shape, strict=True)]
    if min(spare) >= 0:
        for keeps_start in (True, False):
            cuts = [
                slice(None) if not extra else slice(-extra) if keeps_start else slice(extra, None) for extra in spare
            ]
            bounds = [f"{cut.start or ''}:{cut.stop or ''}" for cut in cuts]
            yield (
                "slice",
                bounds[: max(axis for axis, extra in enumerate(spare) if extra) + 1],
                port[tuple(cuts)],
                reference,
            )
    elif port.shape[-2] and not any(spare[:-2]) and not spare[-1]:
        yield "rows", "last", port, reference[..., -port.shape[-2] :, :]


class Proposals:
    def __init__(self, script: TraceScript) -> None:
        self._script = script
        self._unknown: dict[int, dict[str, Tensor]] = {}
        # By the name in the trace, less its step.
        self._matches: dict[str, Match] = {}
        self._rules: dict[str, dict[str, Any]] = {table: {} for table in TABLES}
        # The names that need no rule, which a rule with `*` must therefore not match.
        self._fitting: set[str] = set()

    def _unknown_in(self, step: int) -> dict[str, Tensor]:
        if step not in self._unknown:
            names = self._script.names[step].values()
            unknown = [name for name in names if name.place.module not in self._script.oracle.modules]
            self._unknown = {
                step: {without_step(name.text): read(self._script.held(step, name.text)) for name in unknown}
            }
        return self._unknown[step]

    def try_names(self, step: int, call: tuple[str, int], reference: Tensor | None) -> None:
        """Sees whether a tensor whose name matches no module is this module's output."""
        if reference is None or not reference.is_floating_point():
            return
        for name, tensor in self._unknown_in(step).items():
            for order in _orders(tensor, reference):
                error = _error(tensor.permute(order) if order else tensor, reference)
                # A parent that passes its child's output on is no better a match than the child.
                if error < (self._matches[name].error if name in self._matches else PROPOSAL_ERROR):
                    self._matches[name] = Match(error, call[0] + (f"#{call[1]}" if call[1] else ""), order)

    def try_layouts(self, name: Name, reference: Tensor) -> None:
        """Sees whether a tensor that does not fit as it is would fit under one rule."""
        offered, bare = self._script.held(name.step, name.text), without_step(name.text)
        has_shape = torch.Size(offered.shape).numel() == reference.numel()
        is_key = name.place.role == Role.STATE and name.place.select == "keys"
        if not reference.is_floating_point() or (has_shape and not is_key):
            self._fitting.add(bare)
            return
        port = read(offered)
        if has_shape and _error(port, reference) < PROPOSAL_ERROR:
            self._fitting.add(bare)
            return
        for table, value, adapted, wanted in _layouts(port, reference, name.place.role):
            if _error(adapted, wanted) < PROPOSAL_ERROR:
                self._rules[table].setdefault(bare, value)
                return

    def as_map(self) -> str | None:
        renamed = {name: match.path for name, match in self._matches.items()}
        turned = {match.path: list(match.order) for match in self._matches.values() if match.order}
        straight = {match.path for match in self._matches.values() if not match.order}
        rules: dict[str, dict[str, Any]] = {**self._rules, "rename": renamed, "permute": turned}
        lines = []
        for table, entries in rules.items():
            # A rule may match a name that fits in one step, if another step needs it there.
            others = (self._fitting | (straight if table != "rename" else set())) - entries.keys()
            starred = with_stars(entries, others, renames=table == "rename")
            if entries:
                lines += [
                    f"[{table}]",
                    *(f"{json.dumps(key)} = {json.dumps(value)}" for key, value in starred.items()),
                    "",
                ]
        return "\n".join(lines).rstrip() or None


def with_stars(entries: dict[str, Any], others: set[str], renames: bool) -> dict[str, Any]:
    """Joins the rules that differ only in their numbers, unless the pattern would also match one of `others`."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in entries.items():
        groups.setdefault(_pattern(name, value if renames else None), {})[name] = value
    rules: dict[str, Any] = {}
    for pattern, members in groups.items():
        values = {json.dumps(_pattern(value, name) if renames else value) for name, value in members.items()}
        value = json.loads(next(iter(values)))
        is_sound = not renames or all(_filled(value, pattern, name) == path for name, path in members.items())
        catches_others = any(fnmatchcase(other, pattern.replace("[", "[[]")) for other in others)
        rules |= (
            {pattern: value} if len(members) > 1 and len(values) == 1 and is_sound and not catches_others else members
        )
    return rules


def _pattern(name: str, other: str | None) -> str:
    """Stars the number that counts layers: the first, unless `other` lacks it or it ends a word, as in `fc1`."""

    def star(number: re.Match[str]) -> str:
        ends_word = number.start() > 0 and name[number.start() - 1].isalpha() and other is None
        is_shared = other is None or int(number[0]) in map(int, _NUMBER.findall(other)[:1])
        return "*" if is_shared and not ends_word and not _NUMBER.search(name, 0, number.start()) else number[0]

    return _NUMBER.sub(star, name)


def _filled(target: str, pattern: str, name: str) -> str:
    before, _, after = pattern.partition("*")
    return target.replace("*", name.removeprefix(before).removesuffix(after), 1)
