"""Finds choices by what they do: any top-k or arg-max that a module takes of floats, and any threshold after one."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Site(NamedTuple):
    module: str
    # How many choices that module has already made in this call of the model.
    number: int


@dataclass
class Choice:
    site: Site
    # `[rows, options]`, negated where the smallest are wanted.
    scores: Tensor
    # `[rows, k]`: what these scores pick, and what the pass went on with.
    own: Tensor
    taken: Tensor
    # An arg-max promises the first of equals, and models find positions by that. A top-k promises nothing.
    orders_equals: bool


@dataclass
class ForcedPicks:
    """Picks to go on with, in each row where they lose to the best by no more than `tolerance`."""

    picks: Tensor
    rows: Tensor
    tolerance: float


def shortfall(scores: Tensor, picks: Tensor) -> Tensor:
    """By how much each row's best option that was left out beats the worst that was picked."""
    left_out = scores.scatter(1, picks, -torch.inf)
    return left_out.amax(1) - scores.gather(1, picks).amin(1)


def differing_rows(picks: Tensor, others: Tensor) -> Tensor:
    return (picks.sort(1).values != others.sort(1).values).any(1)


class Chooser:
    """Makes one pass's choices: as `forced_picks` ask, or else as `leader` made them, or else by their own scores."""

    def __init__(self, forced_picks: dict[Site, ForcedPicks] | None = None, leader: list[Choice] | None = None) -> None:
        self.forced_picks = forced_picks or {}
        self.leader = deque(leader or ())
        self.made: list[Choice] = []
        self.counts: Counter[str] = Counter()

    def pick(self, module: str, scores: Tensor, own: Tensor, orders_equals: bool) -> Tensor:
        site, taken = Site(module, self.counts[module]), own
        self.counts[module] += 1
        led, forced = self.leader.popleft() if self.leader else None, self.forced_picks.get(site)
        if forced and forced.picks.shape == own.shape and int(forced.picks.max()) < scores.shape[1]:
            is_granted = forced.rows & (shortfall(scores, forced.picks) <= forced.tolerance)
            taken = torch.where(is_granted[:, None], forced.picks, own)
        elif led and led.site == site and led.scores.shape == scores.shape and led.taken.shape == own.shape:
            taken = led.taken
        self.made.append(Choice(site, scores, own, taken, orders_equals))
        return taken


class _Active(threading.local):
    chooser: Chooser | None = None
    # The module whose own code is running. None while parity's is.
    module: str | None = None
    depth = 0


_active = _Active()


@contextmanager
def choosing(chooser: Chooser | None) -> Iterator[None]:
    outer, _active.chooser = _active.chooser, chooser
    try:
        yield
    finally:
        _active.chooser = outer


def has_chooser() -> bool:
    return _active.chooser is not None


def run_as(module: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Credits the choices that `function` makes to `module`, or with None overlooks them."""
    if _active.chooser and not _active.depth:
        _active.chooser.counts.clear()
    outer, _active.module = _active.module, module
    _active.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        _active.module = outer
        _active.depth -= 1


def _picked(scores: Tensor, own: Tensor, dim: int, largest: bool, orders_equals: bool) -> Tensor:
    """`own` has the axes of `scores`."""
    chooser, module = _active.chooser, _active.module
    if not chooser or module is None or not scores.is_floating_point():
        return own
    if not own.numel() or own.numel() == scores.numel():
        return own
    last = own.movedim(dim, -1)
    rows = scores.movedim(dim, -1).reshape(-1, scores.shape[dim])
    # Copies, since a model may write into either.
    signed = rows.to(torch.promote_types(rows.dtype, torch.float32)) * (1 if largest else -1)
    taken = chooser.pick(module, signed, last.reshape(len(rows), -1).clone(), orders_equals)
    return taken.reshape(last.shape).movedim(-1, dim).clone()


def _top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    indices = _picked(input, torch.topk(input, k, dim, largest, sorted).indices, dim, largest, orders_equals=False)
    return torch.return_types.topk((input.gather(dim, indices), indices))


def _best(function: Callable[..., Any], largest: bool, with_values: bool) -> Callable[..., Any]:
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
        dim = given.get("dim")
        # With four axes these are attention scores, whose maximum only steadies a softmax.
        if not isinstance(dim, int) or "out" in given or not 0 < input.ndim < 4:
            return function(input, *args, **kwargs)
        own = (torch.argmax if largest else torch.argmin)(input, dim, keepdim=True)
        indices = _picked(input, own, dim, largest, orders_equals=True)
        values = input.gather(dim, indices)
        if not given.get("keepdim"):
            values, indices = values.squeeze(dim), indices.squeeze(dim)
        pair = torch.return_types.max if largest else torch.return_types.min
        return pair((values, indices)) if with_values else indices

    return call


def _threshold(function: Callable[..., Tensor], sign: int) -> Callable[..., Tensor]:
    """A router may also drop the options that are too far behind. Each is then a choice of two."""

    def call(input: Tensor, other: Any, **kwargs: Any) -> Tensor:
        own, chooser, module = function(input, other, **kwargs), _active.chooser, _active.module
        has_chosen = chooser and module is not None and chooser.counts[module]
        if not (has_chosen and isinstance(other, float) and input.is_floating_point() and input.ndim == 2) or kwargs:
            return own
        margins = (input.to(torch.promote_types(input.dtype, torch.float32)) - other).flatten() * sign
        scores = torch.stack([torch.zeros_like(margins), margins], 1)
        return _picked(scores, own.reshape(-1, 1).long(), 1, largest=True, orders_equals=True).reshape(own.shape).bool()

    return call


# What runs in place of each of torch's functions.
REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.topk: _top_k,
    Tensor.topk: _top_k,
    **{
        getattr(owner, name): _threshold(getattr(owner, name), 1 if name.startswith("g") else -1)
        for owner in (torch, Tensor)
        for name in ("gt", "ge", "lt", "le")
    },
    **{
        getattr(owner, name): _best(getattr(owner, name), name.endswith("max"), not name.startswith("arg"))
        for owner in (torch, Tensor)
        for name in ("max", "min", "argmax", "argmin")
    },
}
