"""Hypotheses about the rule by which a router chooses and weighs its experts."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...engine.change import Change
from ...evidence.experts import picks_given
from ..context import Source, StageContext
from ..hypothesis import Hypothesis

# Gets the calls that the router has made so far, the last being the one to make. None makes it unchanged.
Step = Callable[[list["_Call"]], Any]


class _Call:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.scores = function.__name__, args[0]
        self.function, self.rest, self.kwargs = function, args[1:], kwargs
        self.count = int(kwargs.get("k") or args[1]) if self.name == "topk" else 0

    def with_count(self, count: int) -> Any:
        named = {name: value for name, value in self.kwargs.items() if name != "k"}
        return self.function(self.scores, count, *self.rest[0 if "k" in self.kwargs else 1 :], **named)


class _Stepping(TorchFunctionMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step, self.calls = step, list[_Call]()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("topk", "sigmoid", "softmax", "gather", "max") and args:
            self.calls.append(_Call(func, args, kwargs or {}))
            if (result := self._step(self.calls)) is not None:
                return result
        return func(*args, **kwargs or {})


def _stepping(path: str, step: Step) -> Change:
    def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with _Stepping(step):
            return forward(*args, **kwargs)

    return Change({path: call})


def _at(path: str, place: int, result: Callable[[_Call, list[_Call]], Any]) -> Change:
    return _stepping(path, lambda calls: result(calls[-1], calls) if len(calls) == place + 1 else None)


def _calls_of(context: StageContext, path: str) -> list[_Call]:
    seen: list[_Call] = []
    context.replay(_stepping(path, lambda calls: seen.append(calls[-1])))
    return seen


def _groups(path: str, calls: list[_Call]) -> Iterator[tuple[str, Change]]:
    """Every top-k but the last ranks groups: first the experts within each, and then the groups."""
    for place in [place for place, call in enumerate(calls) if call.name == "topk"][:-1]:
        count, options = calls[place].count, calls[place].scores.shape[-1]
        if calls[place].scores.ndim == 3:
            own = f"the reference by the sum of its best {count}"
            others = {1: f"ranks each group of experts by its best score; {own}"}
            others[options] = f"ranks each group of experts by the sum of all its scores; {own}"
        else:
            own = f"the reference keeps the best {count} of {options} groups (`topk_group`)"
            others = {other: f"keeps {other} groups of experts; {own}" for other in (count - 1, count + 1) if other}
            others[options] = f"ignores the groups of experts; {own}"
        for other, words in others.items():
            if other != count and other <= options:
                yield words, _at(path, place, partial(lambda other, call, _: call.with_count(other), other))


def _best_of_groups(path: str, calls: list[_Call]) -> Iterator[tuple[str, Change]]:
    """For a router that ranks a group by its best score, with no top-k."""

    def summed(count: int, call: _Call, _: list[_Call]) -> Any:
        best = call.scores.topk(count)
        return torch.return_types.max((best.values.sum(-1), best.indices[..., 0]))

    for place, call in enumerate(calls):
        if call.name == "max" and call.scores.ndim == 3 and (options := call.scores.shape[-1]) > 1:
            for count, words in {options: "all its scores", 2: "its best 2"}.items():
                words = f"ranks each group of experts by the sum of {words}; the reference by its best score"
                yield words, _at(path, place, partial(summed, count))


def _scores(path: str, calls: list[_Call]) -> Iterator[tuple[str, Change]]:
    swaps = {
        "sigmoid": ("a softmax", lambda call, _: call.scores.softmax(-1)),
        "softmax": (
            "a sigmoid",
            lambda call, _: call.scores.sigmoid().to(call.kwargs.get("dtype") or call.scores.dtype),
        ),
    }
    for place, call in enumerate(calls):
        if call.name in swaps and call.scores.shape[-1] > 1:
            words, result = swaps[call.name]
            yield f"scores the experts with {words}; the reference uses a {call.name}", _at(path, place, result)
        if call.name == "softmax" and place and calls[place - 1].name == "topk":
            words = (
                "takes the softmax over all experts and does not renormalise; the reference takes it over the chosen"
            )
            yield words, _at(path, place, partial(_softmax_over_all, place - 1))
        if call.name == "gather" and place and calls[place - 1].name == "topk":
            words = "weighs the experts by their scores with the correction bias; the reference only chooses by those"
            yield (
                words,
                _at(path, place, lambda call, calls: call.function(calls[-2].scores, *call.rest, **call.kwargs)),
            )


def _softmax_over_all(choice: int, call: _Call, calls: list[_Call]) -> Tensor:
    weights: Tensor = (call.scores - calls[choice].scores.logsumexp(-1, keepdim=True)).exp()
    return weights


def _weights(context: StageContext, path: str) -> Iterator[tuple[str, Change]]:
    """For a router that returns each row's picks beside their weights."""
    output = context.calls[path].output
    members = [one for one in output if isinstance(one, Tensor)] if isinstance(output, tuple) else []
    picks = next((one for one in members if not one.is_floating_point()), None)
    if picks is None:
        return

    def edited(edit: Callable[[Tensor], Tensor], forward: Any, *args: Any, **kwargs: Any) -> Any:
        def member(one: Any) -> Any:
            is_weights = isinstance(one, Tensor) and one.is_floating_point() and one.shape == picks.shape
            return edit(one) if is_weights else one

        return tuple(map(member, forward(*args, **kwargs)))

    edits: dict[str, Callable[[Tensor], Tensor]] = {
        "renormalises the chosen experts' weights to a sum of 1; the reference does not": (
            lambda weights: weights / weights.sum(-1, keepdim=True)
        ),
        "gives every chosen expert the same weight": lambda weights: weights.mean(-1, keepdim=True).expand_as(weights),
        "gives every chosen expert the weight 1": torch.ones_like,
        "loses each row's least expert, as if `top_k` were one less": lambda weights: weights.scatter(
            -1, weights.argsort(-1)[..., :1], 0.0
        ),
    }
    yield from ((words, Change({path: partial(edited, edit)})) for words, edit in edits.items())


def rules(context: StageContext) -> Iterator[Hypothesis]:
    for path in context.routers:
        calls = _calls_of(context, path)
        groups = chain(_groups(path, calls), _best_of_groups(path, calls))
        kinds = {"groups": groups, "scores": _scores(path, calls), "weights": _weights(context, path)}
        for kind, edits in kinds.items():
            for words, change in edits:
                yield Hypothesis(f"router-{kind}", f"the router {context.spelt([path])} {words}", change)


def _queue_places(picks: Tensor) -> Tensor:
    """For each pick, how many rows have gone to that expert by then, with its own."""
    return functional.one_hot(picks).sum(1).cumsum(0).gather(1, picks)


def _with_capacity(most: int, forward: Any, hidden: Tensor, picks: Tensor, weights: Tensor) -> Any:
    return forward(hidden, picks, weights * (_queue_places(picks) <= most))


def _weighing_inputs(forward: Any, hidden: Tensor, picks: Tensor, weights: Tensor) -> Any:
    each = zip(picks.split(1, 1), weights.split(1, 1), strict=True)
    return sum(forward(hidden * weight.to(hidden.dtype), pick, torch.ones_like(weight)) for pick, weight in each)


def dispatch(context: StageContext) -> Iterator[Hypothesis]:
    """What becomes of the picks on their way to the experts."""
    for path in (path for path in context.span if path in context.calls):
        picks = picks_given(context.modules[path], context.calls[path].args)
        if picks is None:
            continue
        name, row = context.spelt([path]), context.first_wrong_row
        detail = f"{name} weighs each expert's input; the reference weighs its output"
        yield Hypothesis("router-weights", detail, Change({path: _weighing_inputs}))
        for most in (_queue_places(picks)[row] - 1).unique().tolist() if row and row < len(picks) else ():
            detail = f"each expert of {name} takes only its first {most} rows, as under a capacity limit"
            yield Hypothesis("router-capacity", detail, Change({path: partial(_with_capacity, most)}))


HYPOTHESES: list[Source] = [rules, dispatch]
