"""Hypotheses about attention's arithmetic: its scale and its heads."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from ...engine.change import Change
from .. import edits
from ..context import Source, StageContext
from ..hypothesis import Fit, Hypothesis, Rank, plain

# Where transformers' attention functions have these arguments, if they are not given by name.
PLACES = {"attention_mask": 4, "scaling": 5}


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    return args[PLACES[name]] if len(args) > PLACES[name] else kwargs.get(name)


def with_argument(
    context: StageContext, paths: list[str], name: str, make: Callable[[Any, Tensor, Tensor], Any]
) -> Change:
    """`make` gets the argument's own value, the queries and the keys, when one of these modules attends."""
    chosen = {id(context.modules[path]) for path in paths}

    def attend(real: Any, *args: Any, **kwargs: Any) -> Any:
        if id(args[0]) not in chosen:
            return real(*args, **kwargs)
        value, place = make(argument(args, kwargs, name), args[1], args[2]), PLACES[name]
        if len(args) > place:
            return real(*args[:place], value, *args[place + 1 :], **kwargs)
        return real(*args, **{**kwargs, name: value})

    return Change(functions={"attention": attend}, patched=paths)


def scaled(context: StageContext, paths: list[str], factor: float) -> Change:
    return with_argument(
        context, paths, "scaling", lambda reference, query, _: (reference or query.shape[-1] ** -0.5) * factor
    )


def attention_sets(context: StageContext) -> Iterator[tuple[str, list[str]]]:
    """Each set with the words that place it, which a stage with one attention does without."""
    for names, paths in context.target_sets(list(context.attentions)):
        yield f"in {names}, " if context.has_several_attentions else "", paths


def _spelt_scale(scale: float) -> str:
    width = scale**-2
    return f"1/sqrt({width:.0f})" if width > 1.5 and abs(width - round(width)) < 1e-6 * width else plain(scale)


def _scale_fit(context: StageContext, where: str, paths: list[str]) -> Fit:
    call = context.attentions[paths[0]]
    module, query, _, value = call.args[:4]
    heads, head = query.shape[1], query.shape[-1]
    reference = argument(call.args, call.kwargs, "scaling") or head**-0.5
    # Some models scale the queries beforehand.
    reference = float(getattr(module, "scaling", None) or 1) if reference == 1 else reference
    widths = {head, heads * head, value.shape[-1], 2 * head, head // 2, head * head, 1, heads}
    widths.add(getattr(getattr(module, "config", None), "hidden_size", head))
    likely = [*(width**-0.5 for width in sorted(widths - {0})), reference * head**-0.5]
    return Fit(
        "attention-scale",
        reference,
        lambda scale: scaled(context, paths, scale / reference),
        lambda scale: f"{where}the scores' scale is {scale}; the reference uses {_spelt_scale(reference)}",
        likely,
        starts=likely,
        odd_rank=Rank.KNOWN,
        spell=_spelt_scale,
    )


def attention_scale(context: StageContext) -> Iterator[Fit]:
    return (_scale_fit(context, where, paths) for where, paths in attention_sets(context))


def gqa_order(context: StageContext) -> Iterator[Hypothesis]:
    def tiled(attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        times = query.shape[1] // key.shape[1]
        with edits.attribute(module, "num_key_value_groups", 1)():
            return attend(module, query, key.repeat(1, times, 1, 1), value.repeat(1, times, 1, 1), *args, **kwargs)

    if any(1 < call.args[2].shape[1] < call.args[1].shape[1] for call in context.attentions.values()):
        detail = "KV heads are tiled (0, 1, 0, 1); the reference repeats them (0, 0, 1, 1)"
        yield Hypothesis("gqa-order", detail, Change(functions={"attention": tiled}))


def head_layout(context: StageContext) -> Iterator[Hypothesis]:
    def rearranged(arrange: Callable[[Tensor], Tensor], attend: Any, *args: Any, **kwargs: Any) -> Any:
        output, *rest = attend(*args, **kwargs)
        return arrange(output).reshape(output.shape), *rest

    def crossed(attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        return attend(module, query, value, key, *args, **kwargs)

    if not context.attentions:
        return
    layouts: dict[str, Callable[[Tensor], Tensor]] = {
        "attention's heads are joined without moving them behind the tokens": lambda reference: reference.transpose(
            1, 2
        ),
        "attention's heads are interleaved; the reference puts them side by side": lambda reference: reference.mT,
    }
    for detail, arrange in layouts.items():
        yield Hypothesis("head-layout", detail, Change(functions={"attention": partial(rearranged, arrange)}))
    if all(call.args[2].shape == call.args[3].shape for call in context.attentions.values()):
        detail = "attention takes its values for keys, and its keys for values"
        yield Hypothesis("head-layout", detail, Change(functions={"attention": crossed}))


def operand_layout(context: StageContext) -> Iterator[Hypothesis]:
    """A view with no transpose, or a cache in another order than its kernel reads."""

    def misread(
        places: tuple[int, ...], read: Callable[[Tensor], Tensor], attend: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return attend(*(read(one) if place in places else one for place, one in enumerate(args)), **kwargs)

    readings: dict[str, Callable[[Tensor], Tensor]] = {
        "stored token by token, but read head by head": lambda one: one.transpose(1, 2).reshape(one.shape),
        "stored head by head, but read token by token": lambda one: one.reshape(one.transpose(1, 2).shape).transpose(
            1, 2
        ),
    }
    operands = {"values": (3,), "keys and values": (2, 3), "queries, keys and values": (1, 2, 3)}
    for (names, places), (words, read) in product(operands.items(), readings.items()) if context.attentions else ():
        change = Change(functions={"attention": partial(misread, places, read)})
        yield Hypothesis("head-layout", f"attention's {names} are {words}", change)


HYPOTHESES: list[Source] = [attention_scale, gqa_order, head_layout, operand_layout]
