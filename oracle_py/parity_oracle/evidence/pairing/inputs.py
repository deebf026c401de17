"""Guesses which of a dump's tensors are the arguments of the model's first call."""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backends.base import Backend
from .pieces import Piece
from .pool import Pool

MOST_IDS, MOST_FLOATS, MOST_FLAGS = 6, 16, 3
# The endings of arguments that have a 0 or a 1 for each token.
MARKS = ("token_type_ids", "position_mask")
MEDIA = ("pixel_values", "input_features", "input_values")
FRAME_MASKS = ("feature_attention_mask", "input_features_mask")
# Arguments with a row of so many integers for each picture.
PER_PICTURE = {"image_grid_thw": 3, "image_sizes": 2, "spatial_shapes": 2}

# One way to fill some arguments: the dump's name for each.
Option = dict[str, str]


@dataclass
class Guess:
    arguments: dict[str, Tensor]
    sources: Option


def _is_flags(tensor: Tensor) -> bool:
    return bool(tensor.min() >= 0 and tensor.max() <= 1)


class Guesser:
    """`named` are the inputs that have their own names in the dump, and `made` the processor's for the request."""

    def __init__(self, backend: Backend, pool: Pool, named: dict[str, Tensor], made: dict[str, Tensor]) -> None:
        self._backend, self._pool, self._named, self._made = backend, pool, named, made
        self._rows = {name: torch.atleast_2d(ids) for name, ids in pool.integers.items() if ids.ndim <= 2}
        self._own_ids = backend.main_input if backend.main_input.endswith("ids") else "input_ids"

    def _is_open(self, argument: str) -> bool:
        return argument in self._backend.arguments and argument not in self._named

    def _ids(self) -> list[str]:
        """Ids vary more than positions do, and a prompt is longer than a token."""
        rows = {
            name: ids for name, ids in self._rows.items() if not (_is_flags(ids) and ids.numel() > 1) and ids.min() >= 0
        }

        def unlikeliness(name: str) -> tuple[bool, int, str]:
            steps = rows[name].diff()
            return steps.numel() > 0 and bool(((steps == 0) | (steps == 1)).all()), -rows[name].numel(), name

        return sorted(rows, key=unlikeliness)[:MOST_IDS]

    def _with_companions(self, name: str) -> Iterator[Option]:
        """Ids with the mask, the positions and the other marks that they may have, such as token types."""
        alike = [other for other, rows in self._rows.items() if other != name and rows.shape == self._rows[name].shape]
        flags = [other for other in alike if _is_flags(self._rows[other])][:MOST_FLAGS]
        masks = [other for other in flags if self._is_open("attention_mask") and self._rows[other].unique().numel() > 1]
        marks = [one for one in self._backend.arguments if one.endswith(MARKS) and self._is_open(one)]
        for mask in (*masks, None):
            option = {self._own_ids: name} | ({"attention_mask": mask} if mask else {})
            for other in alike if mask and self._is_open("position_ids") else ():
                is_real = self._rows[mask or ""] != 0
                if torch.equal(self._rows[other][is_real], (is_real.cumsum(1) - 1)[is_real]):
                    option["position_ids"] = other
            yield option
            yield from (option | {mark: other} for mark in marks for other in flags if other != mask)

    def _floats(self) -> list[str]:
        """An input's shape is seldom that of many other tensors."""
        shapes = {one.source: shape for one, shape in self._pool.shapes.items() if one == Piece(one.source)}
        counts = Counter(shapes.values())
        names = [name for name in shapes if not name.startswith("output.")]
        return sorted(names, key=lambda name: (counts[shapes[name]], -len(shapes[name]), name))[:MOST_FLOATS]

    def _media(self) -> list[Option]:
        """Of a model that also takes text alone."""
        layouts: Option = {}
        for argument, width in PER_PICTURE.items():
            fitting = [name for name, rows in self._rows.items() if rows.shape[1] == width and rows.min() > 0]
            layouts |= {argument: fitting[0]} if fitting and self._is_open(argument) else {}
        arguments = [one for one in MEDIA if self._is_open(one) and one not in self._made]
        options = ({argument: name} | self._frame_mask(name) for name in self._floats() for argument in arguments)
        return [*(option | layouts for option in options), {}]

    def _frame_mask(self, features: str) -> Option:
        frames = self._pool.shapes[Piece(features)][-2:]
        fitting = [name for name, rows in self._rows.items() if _is_flags(rows) and rows.shape[1] in frames]
        return {argument: fitting[0] for argument in FRAME_MASKS if fitting and self._is_open(argument)}

    def _slots(self) -> list[list[Option]]:
        """Each has its likeliest option first."""
        backend, main = self._backend, self._backend.main_input
        slots: list[list[Option]] = []
        if not backend.has_tokens:
            required = [name for name, one in backend.arguments.items() if _is_required(one) or name == main]
            names = [*self._floats(), *self._pool.integers][: MOST_FLOATS + MOST_IDS]
            return [[{argument: name} for name in names] for argument in required if self._is_open(argument)]
        is_embedded, is_of_ids = "inputs_embeds" in self._named, main == self._own_ids
        if self._is_open(main) and not (is_embedded or is_of_ids):
            slots.append([{}] * (main in self._made) + [{main: name} for name in self._floats()])
        if self._is_open(self._own_ids) and not is_embedded:
            own = [option for name in self._ids() for option in self._with_companions(name)]
            slots.append(own + ([{}] if self._own_ids in self._made or not is_of_ids else []))
        if is_of_ids and not self._named.keys() & MEDIA:
            slots.append(self._media())
        shortest = sorted(self._ids(), key=lambda name: self._rows[name].numel())
        for argument, parameter in backend.arguments.items():
            is_needed = _is_required(parameter) or argument == f"{backend.token_prefix}input_ids"
            if is_needed and argument.endswith("_input_ids") and self._is_open(argument):
                slots.append([{argument: name} for name in shortest])
        return slots

    def _guess(self, sources: Option) -> Guess:
        made = self._made
        if self._own_ids in sources or self._backend.main_input in sources:
            made = {name: one for name, one in made.items() if not name.endswith(("attention_mask", "token_type_ids"))}
        integers = self._rows if self._backend.has_tokens else self._pool.integers
        found = {
            argument: integers[name] if name in integers else self._pool.values(Piece(name))
            for argument, name in sources.items()
        }
        return Guess(made | self._named | found, sources)

    def guesses(self) -> Iterator[Guess]:
        ranked = itertools.product(*(enumerate(slot) for slot in self._slots()[:4]))
        for choice in sorted(ranked, key=lambda choice: sum(rank for rank, _ in choice)):
            sources = {argument: name for _, option in choice for argument, name in option.items()}
            if len(set(sources.values())) == len(sources):
                yield self._guess(sources)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_KEYWORD,
        parameter.VAR_POSITIONAL,
    )
