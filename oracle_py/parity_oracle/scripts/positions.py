"""The positions of each call's tokens, by transformers' two conventions: `forward`'s and `generate`'s."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..engine.precision import Precision, computing_in
from .calls import Call
from .media import Media, pixels_of

# What a model may be wrong with, if it is given no pictures or too few.
MISFITS = (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError, StopIteration)


@dataclass
class _Table:
    """Positions in time, height and width, for the tokens up to the last picture's chunk."""

    positions: Tensor
    # `[batch, 1]`: after those, a token's position less the number of real tokens before it.
    delta: Tensor


@dataclass(frozen=True)
class _Convention:
    counts_padding: bool
    first: int

    def positions(self, call: Call) -> Tensor:
        indexed = torch.arange(call.past, call.past + call.length).expand(call.batch, -1)
        return (indexed if self.counts_padding else _counted(call)) + self.first


class Positions:
    def __init__(self, backend: Backend, calls: list[Call], media: Media) -> None:
        self._backend, self._calls, self._media = backend, calls, media
        self._indexer = backend.generation.indexer if backend.generation else None
        # The calls that each call shares its cache with.
        self._passages: list[list[int]] = []
        self._tables: dict[int, _Table | None] = {}
        self._unknown: set[int] = set()
        self._conventions: dict[int, _Convention | None] = {}

    def add(self, step: int) -> None:
        """Takes the next of the calls into account."""
        call = self._calls[step]
        self._passages.append(self._passages[-1 if call.follows is None else call.follows] if call.past else [])
        self._passages[-1].append(step)

    def of_a_prompt(self) -> Tensor:
        """`[axes, tokens]`, for the first call's one sequence."""
        spatial = self.spatial(0)
        return _counted(self._calls[0]).expand(3 if self._indexer else 1, -1) if spatial is None else spatial[:, 0]

    def spatial(self, step: int) -> Tensor | None:
        """`[3, batch, length]`, where pictures have positions of their own."""
        call, passage = self._calls[step], self._passages[step]
        if passage[0] not in self._tables:
            self._tables[passage[0]] = self._table(passage)
        table = self._tables[passage[0]]
        if table is None:
            return None
        known = table.positions[:, :, call.past : call.past + call.length]
        later = (_counted(call) + table.delta)[:, known.shape[2] :]
        return torch.cat([known.expand(-1, len(later), -1), later.expand(len(known), -1, -1)], dim=2)

    def _table(self, passage: list[int]) -> _Table | None:
        if self._indexer is None:
            return None
        with_pictures = [step for step in passage if self._media.types(step).any()]
        steps = [step for step in passage if step <= max(with_pictures, default=-1)]
        calls = [self._calls[step] for step in steps]
        if any(self._calls[step].ids is None for step in steps or passage[:1]):
            self._unknown.add(passage[0])
            return None
        if not steps:
            return None
        sources = dict.fromkeys(self._media.prompts[step].pictures_from for step in with_pictures)
        arguments: dict[str, Any] = {}
        for source in sources:
            for name, tensor in self._calls[source].given.items():
                if tensor.ndim and not pixels_of({name: tensor}) and not name.endswith(("_ids", "attention_mask")):
                    arguments[name] = torch.cat([arguments[name], tensor]) if name in arguments else tensor
        tokens = {
            "input_ids": torch.cat([call.ids for call in calls if call.ids is not None], dim=1),
            "mm_token_type_ids": torch.cat([self._token_types(step) for step in steps], dim=1),
        }
        real = torch.ones_like(tokens["input_ids"]) if calls[-1].mask is None else calls[-1].mask.long()
        tokens["attention_mask"] = real
        taken = inspect.signature(self._indexer.get_rope_index).parameters
        # Beams copy each row of the prompt, but not its grids.
        for copies in (count for count in range(1, len(real) + 1) if len(real) % count == 0):
            asked = arguments | {name: tensor[::copies] for name, tensor in tokens.items()}
            try:
                positions = self._indexer.get_rope_index(**{name: asked[name] for name in asked if name in taken})[0]
            except MISFITS:
                continue
            positions = positions.repeat_interleave(copies, dim=1)
            highest = positions.masked_fill(real == 0, 0).amax(dim=(0, 2))
            return _Table(positions, (highest + 1 - real.sum(-1))[:, None])
        self._unknown.add(passage[0])
        return None

    def _token_types(self, step: int) -> Tensor:
        """Some models mark a video's frames with the picture's placeholder, and only the type tells them apart."""
        own, given = self._media.types(step), self._calls[step].given.get("mm_token_type_ids")
        return given if given is not None and given.shape == own.shape and torch.equal(given != 0, own != 0) else own

    def can_check(self, step: int, given: Tensor) -> bool:
        """Embeddings do not show where the pictures are, and some models have positions of a kind of their own."""
        self.spatial(step)
        is_known_kind = given.ndim <= 2 or self._indexer is not None
        return self._calls[step].length > 0 and is_known_kind and self._passages[step][0] not in self._unknown

    def check(self, step: int, given: Tensor) -> tuple[Tensor, Tensor]:
        """What `given` should be, by its cache's convention; and the same for the model to take."""
        call, spatial = self._calls[step], self.spatial(step)
        if spatial is not None:
            return _in_form_of(given, spatial, call), spatial
        convention = self._convention(step)
        assert convention, "this step has positions"
        own = convention.positions(call)
        return _in_form_of(given, own[None], call), own

    def unstated(self, step: int) -> Tensor | None:
        """The positions of a step that has none in the trace, where the model would not derive them by itself."""
        call, spatial = self._calls[step], self.spatial(step)
        if spatial is not None:
            return spatial
        convention = self._convention(step) if call.mask is not None else None
        return convention.positions(call) if convention else None

    def _convention(self, step: int) -> _Convention | None:
        """One holds for the life of a cache: that which fits its earliest steps. None if no step has positions."""
        passage = self._passages[step]
        if passage[0] not in self._conventions:
            self._conventions[passage[0]] = self._nearest_convention(passage)
        return self._conventions[passage[0]]

    def _nearest_convention(self, passage: list[int]) -> _Convention | None:
        argument = f"{self._backend.token_prefix}position_ids"
        stated = {step: self._calls[step].given[argument] for step in passage if argument in self._calls[step].given}
        stated = {step: given for step, given in stated.items() if self.can_check(step, given)}
        if not stated:
            return None

        def misses(convention: _Convention) -> list[int]:
            def in_step(call: Call, given: Tensor) -> int:
                expected = _in_form_of(given, convention.positions(call)[None], call)
                return int((expected != given).sum()) if expected.shape == given.shape else given.numel()

            return [in_step(self._calls[step], given) for step, given in stated.items()]

        by_generate = [_Convention(counts_padding=False, first=0)] if self._backend.can_generate else []
        # Finding `forward`'s first position takes runs of the model.
        if by_generate and not any(misses(by_generate[0])):
            return by_generate[0]
        by_forward = [_Convention(counts_padding, self._first_position) for counts_padding in (True, False)]
        return min([*by_forward, *by_generate], key=misses)

    @cached_property
    def _first_position(self) -> int:
        """Where `forward` starts to count, found by trying it: RoBERTa starts after its padding id."""
        model, prefix = self._backend.model, self._backend.token_prefix
        padding = getattr(model.config, "pad_token_id", None) or 0
        ids = {
            name: torch.tensor([[5, 6, 7]]) + (padding in (5, 6, 7)) * 3 for name in ("input_ids", f"{prefix}input_ids")
        }
        try:
            with computing_in(Precision(torch.float32)):
                own = model(**ids)[0]
                for first in dict.fromkeys((0, 1, padding + 1)):
                    if torch.equal(model(**ids, **{f"{prefix}position_ids": torch.arange(3)[None] + first})[0], own):
                        return first
        except MISFITS:
            pass
        return 0


def _counted(call: Call) -> Tensor:
    """`generate`'s convention: a token's position is the number of real tokens before it."""
    if call.mask is None:
        return torch.arange(call.past, call.past + call.length).expand(call.batch, -1)
    return (call.mask.cumsum(-1)[:, call.past :] - 1).clamp(min=0)


def _in_form_of(given: Tensor, own: Tensor, call: Call) -> Tensor:
    """`own`, which is `[axes, batch, length]`, in the shape of `given` if it can have that. Padding may be anywhere."""
    has_axes = given.ndim == 3 or (given.ndim == 2 and call.batch == 1)
    port = given.reshape(-1, *given.shape[-2:]) if given.ndim == 3 or not has_axes else given[:, None]
    if given.ndim not in (2, 3) or port.shape[2] != call.length or port.shape[1] not in (1, call.batch):
        return own.squeeze(0)
    if len(port) == 4:
        # `generate` puts the text's own positions first.
        text = _counted(call)
        is_right = (
            (port[0] == text) | (port[0] == torch.arange(call.past, call.past + call.length)) | (port[0] == own[0])
        )
        own = torch.cat([torch.where(is_right, port[0], text)[None], own.expand(3, -1, -1)])
    if len(port) not in (1, len(own)) and len(own) > 1:
        return own
    port, own = torch.broadcast_tensors(port, own)
    own = torch.where(call.real_tokens(), own, port)
    if torch.equal(own, port):
        return given
    return own.reshape(given.shape) if own.numel() == given.numel() else own
