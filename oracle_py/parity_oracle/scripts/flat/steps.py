"""Reads a flat step: whose each row is, and which rows each of its tensors has."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...protocol.errors import InputError
from ...protocol.stages import Role, has_token_rows
from ...protocol.tensors import HeldTensor, read
from ..names import Name, Place

REQUEST = Place(Role.INPUT, "request")
KEPT_ROWS = "logits_to_keep"
# The model gets a request's rows of these.
PASSED_ON = ("input_ids", "position_ids", "inputs_embeds")
_PREFIX_IDS = re.compile(r"prefix_ids\.([0-9]{1,18})")


def is_flat(names: list[Name]) -> bool:
    return any(name.place == REQUEST for name in names)


@dataclass(eq=False)
class Segment:
    """One request's rows in one step."""

    step: int
    request: int
    rows: list[int]
    ids: list[int]
    # The position of its first row, or what that should have been.
    start: int
    # The ids before it, where the trace states that they came from the prefix cache.
    prefix_ids: list[int] | None = None
    # The segment that computed the position before `start`.
    base: "Segment | None" = None
    # Whether any of its history was computed for another request.
    borrows: bool = False
    # The positions within it that later segments go on from.
    cuts: set[int] = field(default_factory=set)

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    def holder_of(self, position: int) -> "Segment":
        """The segment of its history that computed `position`."""
        holder: Segment = self
        while holder.start > position:
            assert holder.base
            holder = holder.base
        return holder

    def ids_before(self, end: int) -> list[int]:
        parts = []
        holder: Segment | None = self.holder_of(end - 1) if end else None
        while holder:
            parts.append(holder.ids[: end - holder.start])
            end, holder = holder.start, holder.base
        return [token for part in reversed(parts) for token in part]


@dataclass
class RowAxis:
    axis: int
    # By the step's row, the tensor's.
    places: dict[int, int]


class FlatStep:
    def __init__(self, index: int, names: list[Name], tensors: dict[str, HeldTensor]) -> None:
        self._tensors = tensors
        self.inputs = {name.place.select: name for name in names if name.place.role == Role.INPUT}
        self.outputs = [name for name in names if name.place.role != Role.INPUT]
        self._refuse_unknown(index, names)
        requests, ids, positions = map(self._integers, (REQUEST.select, "input_ids", "position_ids"))
        mask = self._integers("attention_mask") if "attention_mask" in self.inputs else [1] * len(requests)
        if min(len(ids), len(positions), len(mask)) < len(requests):
            raise InputError(
                f"`{self.inputs[REQUEST.select].text}` has {len(requests)} rows, and another input of its step has "
                "fewer. Give one id and one position for each row."
            )
        self.row_count, self._padded_count = len(requests), max(len(ids), len(positions))
        rows: dict[int, list[int]] = {}
        for row, request in enumerate(requests):
            if request >= 0 and mask[row]:
                rows.setdefault(request, []).append(row)
        if not rows:
            raise InputError(
                f"`{self.inputs[REQUEST.select].text}` marks every row as padding, so none would be compared. "
                "Leave out the steps that serve no request."
            )
        self.segments = [
            Segment(index, request, own, [ids[row] for row in own], positions[own[0]]) for request, own in rows.items()
        ]
        self._read_prefixes()
        self._kept_rows = self._stated_rows()
        self._all_rows = {row: row for own in rows.values() for row in own}
        self._last_rows = {row: at for at, row in enumerate(sorted(own[-1] for own in rows.values()))}
        # By their number, the rows of tensors that have some only, where the trace does not say which.
        self.found_rows: dict[int, dict[int, int]] = {}

    def _refuse_unknown(self, index: int, names: list[Name]) -> None:
        for argument in (REQUEST.select, "input_ids", "position_ids"):
            if argument not in self.inputs:
                raise InputError(
                    f"{f'later step {index}' if index else 'the first step'} has no `input.{argument}`. Every step of "
                    "a flat trace needs `input.request`, `input.input_ids` and `input.position_ids`."
                )
        known = {REQUEST.select, "attention_mask", KEPT_ROWS, *PASSED_ON}
        for name in names:
            role, argument = name.place.role, name.place.select
            if role == Role.TOKENS or (
                role == Role.INPUT and not (argument in known or _PREFIX_IDS.fullmatch(argument))
            ):
                raise InputError(
                    f"`{name.text}` cannot be shared out among the requests of a flat step. Ignore it in a map if the "
                    "model does without it, or else give each request an ordinary trace of its own."
                )

    def _integers(self, argument: str) -> list[int]:
        text = self.inputs[argument].text
        tensor = read(self._tensors[text])
        is_whole = not tensor.is_complex() and bool((tensor.double() == tensor.double().round()).all())
        if not is_whole or tensor.shape[:-1].numel() != 1:
            raise InputError(
                f"`{text}` is {self._tensors[text].dtype} of shape {list(tensor.shape)}. In a flat step it must be "
                "one row of integers."
            )
        return tensor.long().flatten().tolist()

    def _read_prefixes(self) -> None:
        by_request = {segment.request: segment for segment in self.segments}
        for argument, name in self.inputs.items():
            if stated := _PREFIX_IDS.fullmatch(argument):
                if int(stated[1]) not in by_request:
                    raise InputError(
                        f"`{name.text}` is of a request with no row in that step. Record it with its rows."
                    )
                by_request[int(stated[1])].prefix_ids = self._integers(argument)

    def _stated_rows(self) -> dict[int, int] | None:
        # A single number, as transformers takes it, counts the last rows of each request.
        if KEPT_ROWS not in self.inputs or not self._tensors[self.inputs[KEPT_ROWS].text].shape:
            return None
        rows = self._integers(KEPT_ROWS)
        if not all(0 <= row < self._padded_count for row in rows):
            raise InputError(f"`{self.inputs[KEPT_ROWS].text}` must list rows of its step, which has {self.row_count}.")
        # An engine may pad the list by repeating a row.
        return {row: at for at, row in reversed(list(enumerate(rows)))}

    def axis_of(self, name: Name) -> int:
        """Some engines keep a batch axis of 1."""
        shape = self._tensors[name.text].shape
        least_rank = 2 if name.place.role == Role.INPUT and name.place.select.endswith("ids") else 3
        has_batch_axis = len(shape) >= least_rank and shape[0] == 1 and (self.row_count > 1 or shape[1] == 1)
        return int(has_batch_axis and not self._is_for_each_request(name))

    def _is_for_each_request(self, name: Name) -> bool:
        return name.place.role == Role.STATE and not has_token_rows(name.place.select)

    def count_of(self, name: Name) -> int:
        shape = self._tensors[name.text].shape
        return shape[self.axis_of(name)] if shape else 0

    def rows_of(self, name: Name, is_logits: bool) -> RowAxis | None:
        """None for logits whose rows only their values can tell."""
        count, axis, kept = self.count_of(name), self.axis_of(name), self._kept_rows
        is_stated = kept is not None and count == self._tensors[self.inputs[KEPT_ROWS].text].shape[-1]
        if self._is_for_each_request(name):
            if count == len(self.segments):
                return RowAxis(axis, self._last_rows)
        elif kept is not None and is_stated and (is_logits or count < self.row_count):
            return RowAxis(axis, kept)
        elif count >= self.row_count or count > max(self._all_rows):
            return RowAxis(axis, self._all_rows)
        elif count in self.found_rows:
            return RowAxis(axis, self.found_rows[count])
        elif count == len(self.segments):
            return RowAxis(axis, self._last_rows)
        elif is_logits and not count:
            return RowAxis(axis, {})
        elif is_logits and kept is None and count <= len(self._all_rows):
            return None
        raise InputError(
            f"`{name.text}` has shape {list(self._tensors[name.text].shape)}, and its step has {self.row_count} rows "
            f"of {len(self.segments)} requests. Its first axis must count either, or `input.{KEPT_ROWS}`."
        )

    def read_rows(self, name: Name) -> Tensor:
        """With its rows on the first axis."""
        tensor = read(self._tensors[name.text])
        return tensor[0] if self.axis_of(name) else torch.atleast_1d(tensor)
