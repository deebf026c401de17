"""Finds a dump's inputs and its forward calls, and pairs each call's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backends.refusals import some_of
from ...engine.instrument import InstrumentedModel
from ...engine.states import snapshot
from ...engine.taps import Step
from ...protocol.errors import InputError
from ...protocol.request import Request
from ...protocol.stages import Role
from ...protocol.tensors import HeldTensor, read
from ...scripts.base import CallScript
from ...scripts.calls import ABOUT_THE_CACHE, Call, as_argument
from ...scripts.driver import Driver
from ...scripts.names import Name, parse, without_step
from ..alignment.planning import BAD_ARGUMENTS
from .map_text import Assignment, as_map, complete_by_names
from .pool import Piece, Pool
from .walk import Walk, are_probabilities

# By the port's dtype: the error within which a tensor is taken for the model's. The contract then judges it.
NEAR = {torch.bfloat16: 0.025, torch.float16: 0.005, torch.float32: 0.001}
# No limit of the contract comes near this many times that.
SURELY_WRONG = 10
MOST_INPUTS_TRIED = 8


@dataclass
class Pairing:
    map: str
    notes: list[str]


class _Untapped(CallScript):
    def __init__(self, oracle: InstrumentedModel, given: dict[str, Tensor]) -> None:
        super().__init__(oracle, None)
        self.driver = Driver(self.backend, [Call(given, {name: f"input.{name}" for name in given})])

    def add_taps(self, step: Step, index: int, is_truth: bool) -> None:
        pass


@dataclass
class _Walked:
    walk: Walk
    carried: dict[str, Any]

    def near_pairs(self, near: float) -> int:
        return sum(paired.match.error <= near for paired in self.walk.pairs.values())

    def is_whole(self, near: float) -> bool:
        return self.walk.is_result_near and self.near_pairs(near) == len(self.walk.pairs)

    def score(self, near: float) -> tuple[int, float]:
        return self.near_pairs(near), -sum(paired.match.error for paired in self.walk.pairs.values())


def is_foreign(oracle: InstrumentedModel, name: Name) -> bool:
    place = name.place
    if place.role == Role.INPUT:
        return not (oracle.backend.takes(place.select) or place.select in ABOUT_THE_CACHE)
    # A language model's results have names. A port's that have only their places may be anything.
    if place.role == Role.OUTPUT:
        return oracle.backend.has_tokens and place.select.isdigit()
    return place.role == Role.MODULE and place.module not in oracle.modules


class _Pairer:
    def __init__(
        self, oracle: InstrumentedModel, tensors: dict[str, HeldTensor], request: Request | None, dtype: torch.dtype
    ) -> None:
        self._oracle, self._backend, self._tensors, self._near = oracle, oracle.backend, tensors, NEAR[dtype]
        self._names = parse(list(tensors), self._backend.path_prefix)
        self.foreign = [name for name in self._names if is_foreign(oracle, name)]
        self._is_stepped = any(name.step for name in self._names)
        self._request, self.assignment = request, Assignment()

    def _walk(self, script: CallScript, index: int, carried: dict[str, Any], wanted: set[str] | None) -> _Walked | None:
        def run(bold_after: str | None) -> _Walked:
            taken = {paired.match.piece for paired in self.assignment.pairs.values()}
            walk = Walk(script, self._pool, taken, self._near, wanted, bold_after)
            start = {**carried, "cache": snapshot(self._backend.caches, carried.get("cache"))}
            return _Walked(walk, walk.run_step(index, start) or {})

        try:
            walked = run(None)
            # After a fault in the last block, or in every one, no later module can prove which tensor is a block's.
            is_lost = not walked.walk.is_result_near and walked.near_pairs(self._near)
            return run(walked.walk.last_near_unit) if is_lost else walked
        except (*BAD_ARGUMENTS, AssertionError):
            return None

    def _first_inputs(self) -> Iterator[tuple[dict[str, Tensor], dict[str, str]]]:
        """Each guess at the first call's arguments, and the dump's name for those that it has found."""
        backend, main = self._backend, self._backend.main_input
        named = [
            name for name in self._names if name.place.role == Role.INPUT and not name.step and name not in self.foreign
        ]
        given = {
            name.place.select: as_argument(backend, name.place.select, read(self._tensors[name.text])) for name in named
        }
        made = backend.processors.run(self._request) if self._request else {}
        if main in given or "inputs_embeds" in given:
            yield made | given, {}
            return
        if main.endswith("ids"):
            integers = {name: torch.atleast_2d(ids) for name, ids in self._pool.integers.items() if ids.ndim <= 2}
            masks = {name: mask for name, mask in integers.items() if mask.min() == 0 and mask.max() == 1}
            # Ids vary more than positions do, and a prompt is longer than a token.
            for name in sorted(
                integers.keys() - masks.keys(),
                key=lambda name: (bool((integers[name].diff() == 1).all()), -integers[name].numel(), name),
            )[:MOST_INPUTS_TRIED]:
                others = {
                    argument: tensor
                    for argument, tensor in made.items()
                    if argument not in ("attention_mask", "token_type_ids")
                }
                fitting = [
                    mask
                    for mask in masks
                    if masks[mask].shape == integers[name].shape and "attention_mask" not in given
                ]
                for mask in fitting[:2]:
                    yield (
                        others | given | {main: integers[name], "attention_mask": masks[mask]},
                        {main: name, "attention_mask": mask},
                    )
                yield others | given | {main: integers[name]}, {main: name}
            if main in made:
                yield made | given, {}
            return
        floats = [
            piece for piece in self._pool.shapes if piece.layer is None and not piece.source.startswith("output.")
        ]
        shapes = [self._pool.shapes[piece] for piece in floats]
        # An input's shape is seldom that of many other tensors.
        for piece in sorted(floats, key=lambda piece: shapes.count(self._pool.shapes[piece]))[: 4 * MOST_INPUTS_TRIED]:
            yield given | {main: self._pool.values(piece)}, {main: piece.source}

    def _first_call(self) -> tuple[CallScript, _Walked] | None:
        best: tuple[tuple[int, float], _Untapped, _Walked, dict[str, Tensor], dict[str, str]] | None = None
        for given, sources in self._first_inputs():
            script = _Untapped(self._oracle, given)
            if not (walked := self._walk(script, 0, {}, None)) or not walked.walk.pairs:
                continue
            errors = [paired.match.error for paired in walked.walk.pairs.values()]
            score = walked.score(self._near)
            # A lone result that is far off may come of any input.
            is_told = not sources or (len(self._pool.integers) == 1 and sources.keys() == {"input_ids"})
            if (score[0] or is_told or min(errors) < 0.5) and (best is None or score > best[0]):
                best = score, script, walked, given, sources
            if walked.is_whole(self._near) and "attention_mask" not in sources:
                break
        if best is None:
            return None
        _, script, walked, given, sources = best
        self.assignment.inputs |= {f"input.{argument}": (name, []) for argument, name in sources.items()}
        if "input_ids" in given and "input_ids" not in sources and "input.input_ids" not in self._tensors:
            self.assignment.given["input.input_ids"] = given["input_ids"].tolist()
        return script, walked

    def _next_ids(self, index: int, prompt: Call, logits: Tensor) -> list[tuple[Tensor, str | None]]:
        """The port's likeliest token first, and then any that the dump holds."""
        likeliest = logits.reshape(prompt.batch, -1, logits.shape[-1])[:, -1].argmax(-1)
        used = self.assignment.used()
        own = [
            (ids.flatten(), name)
            for name, ids in self._pool.integers.items()
            if ids.numel() == prompt.batch and name not in used
        ]
        rows = [ids.reshape(prompt.batch, -1) for ids in self._pool.integers.values() if not ids.numel() % prompt.batch]
        listed = [row[:, at] for row in rows for at in (index - 1, prompt.length + index - 1) if at < row.shape[1]]
        options: dict[tuple[int, ...], tuple[Tensor, str | None]] = {}
        for ids, name in [
            *sorted(own, key=lambda one: not one[0].equal(likeliest)),
            *((ids, None) for ids in (likeliest, *listed)),
        ]:
            options.setdefault(tuple(ids.tolist()), (ids, name))
        return list(options.values())

    def _later_calls(self, script: CallScript, walked: _Walked) -> None:
        """Of a dump that does not mark its steps."""
        prompt, wanted = script.driver.calls[0], set(walked.walk.pairs)
        while (
            (logits := walked.walk.logits) is not None and self._backend.caches.argument and self._unexplained(logits)
        ):
            index, ids = len(script.driver.calls), torch.zeros(prompt.batch, 1, dtype=torch.long)
            script.add_decode_step(ids)
            tries = []
            for tokens, name in self._next_ids(index, prompt, logits):
                ids.copy_(tokens[:, None])
                if (tried := self._walk(script, index, walked.carried, wanted)) and tried.near_pairs(self._near):
                    tries.append((tried, tokens, name))
                    if tried.is_whole(self._near):
                        break
            if not tries:
                return
            # Under other ids the first block is far off, and the later ones may still fit.
            walked, tokens, name = max(tries, key=lambda one: one[0].score(self._near))
            target = f"step.{index}.input.input_ids"
            ids.copy_(tokens[:, None])
            if name:
                self.assignment.inputs[target] = name, [prompt.batch, 1]
            else:
                self.assignment.given[target] = ids.tolist()
            self.assignment.pairs |= {f"step.{index}.{name}": paired for name, paired in walked.walk.pairs.items()}

    def _unexplained(self, logits: Tensor) -> list[str]:
        """The tensors in the shape of logits that are not paired, and are no copy of rows that are."""
        width, used = logits.shape[-1], self.assignment.used()
        paired = [one.match for name, one in self.assignment.pairs.items() if one.shape[-1] == width]
        is_hidden_too = any(
            not without_step(name).startswith("output.") and without_step(name) not in self._oracle.heads
            for name, one in self.assignment.pairs.items()
            if one.shape[-1] == width
        )
        known = {
            row.numpy().tobytes()
            for one in paired
            for row in self._pool.values(one.piece, one.order).reshape(-1, width)
        }
        left = [
            piece
            for piece, shape in self._pool.shapes.items()
            if shape[-1:] == (width,) and piece.layer is None and piece.name not in used
        ]
        names = []
        for piece in left:
            rows = self._pool.values(piece).reshape(-1, width)
            if not (are_probabilities(rows) or all(row.numpy().tobytes() in known for row in rows)):
                names.append(piece.name)
        return [] if is_hidden_too and self._is_stepped else names

    def _ids_of_marked_steps(self, batch: int) -> None:
        """A later step's ids may have another name than the prompt's."""
        renamed = {name for target, (name, _) in self.assignment.inputs.items() if target == "input.input_ids"}
        for step in sorted({name.step for name in self._names} - {0}):
            names = [name.text for name in self._names if name.step == step]
            held = {name: self._tensors[name] for name in names if any(name == one.text for one in self.foreign)}
            lone = [name for name, one in held.items() if "int" in one.dtype and torch.Size(one.shape).numel() == batch]
            if not any(without_step(name) in (*renamed, "input.input_ids") for name in names) and len(lone) == 1:
                self.assignment.inputs[lone[0].removesuffix(without_step(lone[0])) + "input.input_ids"] = (
                    lone[0],
                    [batch, 1],
                )

    def run(self) -> Pairing | None:
        first = [name for name in self._names if not name.step]
        named = {
            name.text for name in first if name not in self.foreign and name.place.role in (Role.MODULE, Role.OUTPUT)
        }
        texts = [*named, *(name.text for name in first if name in self.foreign)]
        self._pool = Pool({text: self._tensors[text] for text in texts}, len(self._oracle.blocks))
        if not (found := self._first_call()):
            return None
        script, walked = found
        pairs = walked.walk.pairs
        complete_by_names(pairs, self._pool, set(self._oracle.modules))
        self.assignment.pairs |= pairs
        if self._is_stepped:
            self._ids_of_marked_steps(script.driver.calls[0].batch)
        else:
            self._later_calls(script, walked)
        is_surely_wrong = any(one.match.error > SURELY_WRONG * self._near for one in self.assignment.pairs.values())
        logits = walked.walk.logits
        doubts = (
            []
            if logits is None or is_surely_wrong
            else [name for name in self._unexplained(logits) if name not in named]
        )
        # A tensor that has a name of the model's keeps it, whatever its values.
        self.assignment.pairs = {
            target: one
            for target, one in self.assignment.pairs.items()
            if target not in named and one.match.piece.source not in named
        }
        if not (self.assignment.pairs or self.assignment.inputs):
            return None
        return self._pairing(doubts, logits)

    def _pairing(self, doubts: list[str], logits: Tensor | None) -> Pairing:
        used, pieces = self.assignment.used(), [one.match.piece for one in self.assignment.pairs.values()]
        stacks = {piece.source for piece in pieces if piece.layer is not None}
        layers = [piece.name for piece in self._pool.shapes if piece.source in stacks and piece != Piece(piece.source)]
        left = [
            name
            for name in (*(name.text for name in self.foreign), *layers)
            if not {name, without_step(name)} & (used | stacks)
        ]
        widths = () if logits is None else (logits.shape[-1],)
        doubts += [
            name
            for name in left
            if without_step(name) not in self._tensors
            and name in self._tensors
            and tuple(self._tensors[name].shape[-1:]) == widths
        ]
        if doubts:
            raise InputError(
                f"{len(pieces)} tensors were paired with the model's by their values. But {some_of(doubts)} may be "
                "logits too, and no step gives those values. Dump their step's ids, or leave them out."
            )
        ignored = list(dict.fromkeys(map(without_step, left)))
        kept = {name.text for name in self._names if name not in self.foreign}
        notes = [f"{len(pieces)} tensors were paired with the model's by their values"]
        notes += [f"{some_of(ignored)} matched nothing, and are not judged"] if ignored else []
        return Pairing(as_map(self.assignment, self._pool, ignored, kept), notes)


def pair(
    oracle: InstrumentedModel, tensors: dict[str, HeldTensor], request: Request | None, dtype: torch.dtype
) -> Pairing | None:
    """None if the trace needs no pairing, or has names of the model's and gains nothing by one."""
    pairer = _Pairer(oracle, tensors, request, dtype)
    if not pairer.foreign or oracle.backend.absent:
        return None
    pairing = pairer.run()
    if pairing is None and len(pairer.foreign) == len(tensors):
        raise InputError(
            f"none of the trace's {len(tensors)} tensors has a name of the model's, and no input among them makes "
            "the model give any other. Check that --model is the port's, and dump the ids or give --prompt."
        )
    return pairing
