"""Hypotheses about what a cache has kept, and about how attention reads it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...engine.change import Change
from .. import edits
from ..context import Source, StageContext
from ..hypothesis import TILES, Fit, Hypothesis, Rank
from .attention import PLACES, argument, attention_sets

# What a quantised cache's scale may have left on its contents.
STARTS = (1 / 64, 1 / 16, 1 / 4, 4.0, 16.0, 64.0)


def _with_cache(context: StageContext, extra: int, keeps_positions: bool) -> Change:
    """The cache holds `extra` more tokens than it should, or fewer."""
    call, prefix = context.script.driver.calls[context.step], context.backend.token_prefix

    def called(forward: Any, *args: Any, **kwargs: Any) -> Any:
        mask, positions = kwargs.get(f"{prefix}attention_mask"), kwargs.get(f"{prefix}position_ids")
        if mask is not None and mask.ndim == 2:
            past = functional.pad(mask[:, : call.past], (0, extra), value=1)
            kwargs[f"{prefix}attention_mask"] = torch.cat([past, mask[:, call.past :]], 1)
        positions = torch.arange(call.past, call.past + call.length)[None] if positions is None else positions
        if f"{prefix}position_ids" in context.backend.arguments:
            kwargs[f"{prefix}position_ids"] = positions + (0 if keeps_positions else extra)
        return forward(*args, **kwargs)

    def cache_for(index: int, left: Any) -> Any:
        if call.dropped > extra:
            left.crop(extra - call.dropped)
        return left

    return Change({"": called}, patches=[edits.attribute(context.script.driver, "cache_for", cache_for)])


def kept_tokens(context: StageContext) -> Iterator[Hypothesis]:
    calls = context.script.driver.calls
    call, before = calls[context.step], calls[max(0, context.step - 1)]
    drafts = f"{call.dropped} rejected draft token{'s' * (call.dropped > 1)} that `cache_length` takes back"
    options = {
        1: f"one of the {drafts} is not dropped from the cache",
        call.dropped: f"the cache still holds the {drafts}: they were not dropped",
        -1: f"the cache drops one token more than the {drafts}",
    }
    options = options if call.dropped else {}
    if (
        context.step
        and not call.past
        and before.length
        and call.batch == before.batch
        and context.backend.caches.argument
    ):
        held = before.past + before.length
        for keeps_positions, after in ((True, ""), (False, ", and positions go on from them")):
            detail = f"the cache or state still holds the {held} tokens of the earlier request{after}"
            yield Hypothesis("cache-stale", detail, _with_cache(context, held, keeps_positions))
    for extra, words in options.items():
        for keeps_positions, after in ((True, ""), (False, ", and positions follow the cache's length")):
            yield Hypothesis("cache-rollback", words + after, _with_cache(context, extra, keeps_positions))


def _with_unwritten(context: StageContext, paths: list[str], count: float) -> Change:
    """One key and value of zeros stand for `count` of them."""
    chosen = {id(context.modules[path]) for path in paths}

    def attend(real: Any, *args: Any, **kwargs: Any) -> Any:
        if id(args[0]) not in chosen:
            return real(*args, **kwargs)
        module, query, key, value = args[:4]
        mask = argument(args, kwargs, "attention_mask")
        mask = query.new_zeros(1, 1, query.shape[2], key.shape[2]) if mask is None else mask[..., : key.shape[2]]
        mask = functional.pad(mask, (0, 1), value=math.log(count) if count > 0 else -math.inf)
        key, value = (functional.pad(one, (0, 0, 0, 1)) for one in (key, value))
        kwargs.pop("attention_mask", None)
        if (bias := kwargs.get("position_bias")) is not None:
            kwargs["position_bias"] = functional.pad(bias, (0, 1))
        return real(module, query, key, value, mask, *args[PLACES["attention_mask"] + 1 :], **kwargs)

    return Change(functions={"attention": attend}, patched=paths)


def unwritten_slots(context: StageContext, where: str, paths: list[str], keys: int) -> Fit:
    to_an_edge = {-keys % size: size for size in reversed(TILES) if keys % size}

    def spell(count: float) -> str:
        whole = round(count)
        if abs(count - whole) > 1e-6:
            return f"{count:.3g}"
        if whole in to_an_edge:
            return f"{whole} (the rest of a {to_an_edge[whole]}-token page)"
        return f"{whole} (one page)" if whole in TILES and keys % whole == 0 else f"{whole}"

    def sentence(count: str) -> str:
        return (
            f"{where}attention sees unwritten slots of zeros beyond the end of its {keys} keys; their number is {count}"
        )

    likely = sorted({1, *to_an_edge, *(size for size in TILES if keys % size == 0)})
    change = partial(_with_unwritten, context, paths)
    return Fit("cache-overrun", 0.0, change, sentence, likely, (1, 16, 256), step=1.0, odd_rank=Rank.KNOWN, spell=spell)


def beyond_the_end(context: StageContext) -> Iterator[Fit]:
    for where, paths in attention_sets(context):
        key = context.attentions[paths[0]].args[2]
        if key.ndim == 4:
            yield unwritten_slots(context, where, paths, key.shape[2])


def cache_scale(context: StageContext) -> Iterator[Fit]:
    """On keys alone it is the scores' scale, and on values alone a gain, which have their own hypotheses."""

    def change(paths: list[str], factor: float) -> Change:
        chosen = {id(context.modules[path]) for path in paths}

        def attend(real: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
            scale = factor if id(module) in chosen else 1
            return real(module, query, key * scale, value * scale, *args, **kwargs)

        return Change(functions={"attention": attend}, patched=paths)

    for where, paths in attention_sets(context):
        sentence = f"{where}the cache's keys and values are {{}} times the reference's, as if a scale were not undone"
        yield Fit("cache-scale", 1.0, partial(change, paths), sentence.format, starts=STARTS, odd_rank=Rank.KNOWN)


HYPOTHESES: list[Source] = [kept_tokens, beyond_the_end, cache_scale]
