"""The script of a flat trace: a forward call for each request's rows of each step, on that request's own cache."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.states import snapshot
from ...engine.taps import Step, View
from ...protocol.errors import InputError
from ...protocol.stages import Part, Role, has_token_rows
from ...protocol.tensors import HeldTensor
from .. import inputs
from ..calls import Call, as_argument
from ..held import Rows
from ..names import Name, Place
from ..trace import TraceScript
from ..views import ChosenRows, NewestCacheRows
from . import by_value
from .histories import Histories, Witness
from .steps import PASSED_ON, FlatStep, RowAxis, Segment


@dataclass
class Piece:
    """The part of a segment that one call computes.

    A segment is cut wherever a later one goes on from, so no cache is ever cropped, which a recurrent state cannot be.
    """

    segment: Segment
    start: int
    end: int

    def of(self, members: list[int]) -> list[int]:
        """Its part of the segment's rows or ids."""
        return members[self.start - self.segment.start : self.end - self.segment.start]


class FlatScript(TraceScript):
    def _lay_out(self, names: list[Name]) -> None:
        if self.request:
            raise InputError(
                "a flat trace has several requests, so --prompt, --image and --audio fit none. Leave them out."
            )
        by_step: list[list[Name]] = [[] for _ in range(max(name.step for name in names) + 1)]
        for name in names:
            by_step[name.step].append(name)
        self._steps = [FlatStep(index, own, self.dumped.tensors) for index, own in enumerate(by_step)]
        self._histories = Histories(Witness(self._nearest_prefix, self._likeliest))
        self._likeliest_tokens: dict[int, list[int]] = {}
        # An encoder may count from 2. Whether it should is checked with the positions.
        first = 0 if self.backend.can_generate else min(segment.start for segment in self._steps[0].segments)
        for step in self._steps:
            for segment in step.segments:
                segment.start -= first
            self._histories.add(step)
        for step in self._steps:
            self._find_rows_with_logits(step)
        self.pieces: list[Piece] = []
        self.calls, self.names = [], []
        # By call and name in the trace.
        self._parts: list[dict[str, Part]] = []
        self._add_calls()
        self._plan_releases()
        self._refuse_unjudged()

    # What the trace's values say.

    def _rows_of(self, step: FlatStep, name: Name) -> RowAxis | None:
        return step.rows_of(name, self._is_logits(name.place))

    def _logits_of(self, step: FlatStep) -> Name | None:
        return next((name for name in step.outputs if self._is_logits(name.place)), None)

    def _likeliest(self, segment: Segment, position: int) -> int | None:
        step = self._steps[segment.step]
        name = self._logits_of(step)
        rows = self._rows_of(step, name) if name and segment.rows else None
        if name is None or rows is None or (row := segment.rows[position - segment.start]) not in rows.places:
            return None
        if segment.step not in self._likeliest_tokens:
            self._likeliest_tokens[segment.step] = step.read_rows(name).float().argmax(-1).flatten().tolist()
        return self._likeliest_tokens[segment.step][rows.places[row]]

    def _nearest_prefix(self, segment: Segment, prefixes: list[list[int]]) -> int:
        step, port = self._steps[segment.step], by_value.PortRows()
        addends = {name.place.module: name for name in step.outputs if name.place.select == "1"}

        def rows_in(name: Name, places: dict[int, int]) -> tuple[list[int], Tensor]:
            own = [at for at, row in enumerate(segment.rows) if row in places]
            tensor, addend = step.read_rows(name).float(), addends.get(name.place.module)
            if addend and self.dumped.tensors[addend.text].shape == self.dumped.tensors[name.text].shape:
                tensor = tensor + step.read_rows(addend)
            return own, tensor[[places[segment.rows[at]] for at in own]]

        for name in step.outputs:
            is_block = (
                name.place == Place(Role.MODULE, module=name.place.module) and name.place.module in self.oracle.blocks
            )
            rows = self._rows_of(step, name) if is_block or self._is_logits(name.place) else None
            if rows and segment.rows[-1] in rows.places:
                port[name.place.module] = partial(rows_in, name, rows.places)
        if not port:
            raise InputError(
                f"request {segment.request} begins at position {segment.start}, after any of {len(prefixes)} prefixes. "
                f"Give the ids of its own as `input.prefix_ids.{segment.request}`."
            )
        return by_value.nearest_prefix(self.oracle, segment, prefixes, port)

    def _find_rows_with_logits(self, step: FlatStep) -> None:
        name = self._logits_of(step)
        if name and self._rows_of(step, name) is None:
            rows = by_value.rows_with_logits(self.oracle, step.segments, step.read_rows(name))
            step.found_rows[len(rows)] = {row: at for at, row in enumerate(rows)}

    # The calls.

    def _add_calls(self) -> None:
        ending_at: dict[tuple[Segment | None, int], int] = {}
        for index, segments in itertools.groupby(self._histories.segments, lambda segment: segment.step):
            step = self._steps[index]
            given = {
                argument: step.read_rows(step.inputs[argument]) for argument in PASSED_ON if argument in step.inputs
            }
            axes = [(name, self._rows_of(step, name)) for name in (*map(step.inputs.__getitem__, given), *step.outputs)]
            for segment in segments:
                for start, end in itertools.pairwise(sorted({segment.start, *segment.cuts, segment.end})):
                    piece = Piece(segment, start, end)
                    call = self._call(piece, step, given)
                    call.follows = ending_at.get((segment if start > segment.start else segment.base, start))
                    ending_at[segment, end] = len(self.calls)
                    self.pieces.append(piece)
                    self.calls.append(call)
                    self._share_out(piece, axes)

    def _call(self, piece: Piece, step: FlatStep, given: dict[str, Tensor]) -> Call:
        call, rows = Call(), piece.of(piece.segment.rows)
        call.given = {
            "input_ids": torch.tensor([piece.of(piece.segment.ids)]),
            "cache_length": torch.tensor(piece.start),
        }
        for argument in given if rows else ():
            tensor = given[argument][rows]
            call.given[argument] = as_argument(self.backend, argument, tensor.long() if "ids" in argument else tensor)
            call.texts[argument] = step.inputs[argument].text
        return call

    def _share_out(self, piece: Piece, axes: list[tuple[Name, RowAxis | None]]) -> None:
        self.names.append({})
        self._parts.append({})
        for name, rows in axes:
            assert rows, "the rows with logits have been found"
            own = [(rows.places[row], at) for at, row in enumerate(piece.of(piece.segment.rows)) if row in rows.places]
            if own:
                places, positions = [place for place, _ in own], [piece.start + at for _, at in own]
                shape = self.dumped.tensors[name.text].shape
                self._parts[-1][name.text] = Part(
                    piece.segment.request, piece.segment.step, shape, rows.axis, places, positions
                )
            if own and name.place.role != Role.INPUT:
                self._file(replace(name, step=len(self.calls) - 1))

    def _refuse_unjudged(self) -> None:
        shared = {text for parts in self._parts for text in parts}
        for name in (name for step in self._steps for name in step.outputs if name.text not in shared):
            if torch.Size(self.dumped.tensors[name.text].shape).numel():
                raise InputError(f"`{name.text}` has only rows of padding. Record the rows of the step's requests.")

    def _plan_releases(self) -> None:
        """A cache is let go after the last step that goes on from it. Those that none does stay, for the diagnosis."""
        last_use = {call.follows: piece.segment.step for call, piece in zip(self.calls, self.pieces, strict=True)}
        self._released_by_step: defaultdict[int, list[int | None]] = defaultdict(list)
        for call, step in last_use.items():
            self._released_by_step[step + 1].append(call)

    def step(self, index: int, carried: dict[str, Any], is_truth: bool) -> Step | None:
        if index >= len(self.calls):
            return None
        # A replay comes with what the call started from.
        if "ended" in carried or not carried:
            carried = self.resumed(index, self._kept_after(carried, index))
        step = super().step(index, carried, is_truth)
        assert step
        step.starts_from, step.keeps_history = carried, True
        step.carried |= {"kept": carried["kept"], "ended": index}
        return step

    def _kept_after(self, carried: dict[str, Any], index: int) -> dict[int | None, dict[str, Any]]:
        kept: dict[int | None, dict[str, Any]] = carried.get("kept", {})
        if carried:
            kept[carried["ended"]] = {"cache": carried["cache"], "states": carried["states"]}
        if index and (step := self.pieces[index].segment.step) != self.pieces[index - 1].segment.step:
            for call in self._released_by_step[step]:
                kept.pop(call, None)
        return kept

    def resumed(self, index: int, kept: dict[int | None, dict[str, Any]]) -> dict[str, Any]:
        """What a call starts from. `kept` has what each earlier call of the pass has left."""
        left = kept.get(self.calls[index].follows, {})
        return {**left, "cache": snapshot(self.backend.caches, left.get("cache")), "kept": kept}

    def _lost_caches(self, *_: object) -> inputs.Checks:
        return {}

    # The stages.

    def part(self, step: int, text: str) -> Part | None:
        return self._parts[step].get(text)

    def held(self, step: int, text: str) -> HeldTensor:
        part = self._parts[step][text]
        return Rows(super().held(step, text), part.axis, part.rows)

    def _view(self, name: Name) -> View:
        piece, shape = self.pieces[name.step], tuple(self.held(name.step, name.text).shape)
        places = [position - piece.start for position in self._parts[name.step][name.text].positions]
        if name.place.role == Role.STATE:
            return (
                NewestCacheRows(shape, piece.end - piece.start, places) if has_token_rows(name.place.select) else View()
            )
        return ChosenRows(piece.end - piece.start, places)

    def calls_for_steps(self) -> list[int]:
        """A call with logits, if the step has any, and so with every tensor of the step."""
        steps = itertools.groupby(range(len(self.calls)), lambda call: self.pieces[call].segment.step)
        return [max(calls, key=lambda call: (len(self.names[call]), len(self.calls[call].texts))) for _, calls in steps]

    def chunks(self) -> set[int]:
        last_step = {piece.segment.request: piece.segment.step for piece in self.pieces}

        def is_of_chunks(step: FlatStep) -> bool:
            return all(len(one.rows) > 1 and one.step < last_step[one.request] for one in step.segments)

        whole = {
            call for call in self.calls_for_steps() if not is_of_chunks(self._steps[self.pieces[call].segment.step])
        }
        return set(range(len(self.calls))) - whole

    def unstated(self) -> list[str]:
        return [f"input.prefix_ids.{segment.request}" for segment in self._histories.guessed_prefixes]

    def notes(self) -> list[str]:
        histories = self._histories
        requests = {segment.request for segment in histories.segments}
        hits = sum(one.base is not None and one.base.request != one.request for one in histories.segments)
        notes = [
            f"the trace is flat. Requests: {len(requests)}; steps: {len(self._steps)}; prefix hits on another request: "
            f"{hits}; rows taken back, as drafts or by preemption: {histories.rows_taken_back}"
        ]
        if histories.guessed_prefixes:
            notes.append(
                "a prefix hit with no `input.prefix_ids.REQUEST` is judged on the earlier rows that fit it best, so a "
                "hit on the wrong request cannot show"
            )
        if unrecorded := sum(len(segment.ids) for segment in histories.segments if not segment.rows):
            notes.append(f"{unrecorded} tokens of cached prefixes are in no step, so the oracle computed them alone")
        return notes
