"""Hypotheses about what a server does around the model, and about a setting that is wrong in every layer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...backends.transformers.config import reaches
from ...engine.activations import MISTAKEN, activation_key, is_activation
from ...engine.change import Change
from ...engine.precision import is_rotary
from ...engine.rounding import rounded
from ...scripts.served.queries import Queries, media_of
from ...scripts.served.weight_formats import WeightFormat
from .. import edits
from ..hypotheses.attention import scaled
from ..hypotheses.layers import epsilon_fits, epsilon_name, other_activation
from ..hypotheses.masks import Sight, seeing
from ..hypotheses.pixels import pixel_variants
from ..hypotheses.positions import _theta_fit, tables_of
from ..hypothesis import Fit, Hypothesis, plain
from .context import ServedContext
from .prompts import other_prompts

CACHE_FORMATS: dict[str, Callable[[Tensor], Tensor]] = {
    "FP8 (E4M3)": lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn).to(values.dtype),
    "FP8 (E5M2)": lambda values: values.to(torch.float8_e5m2).to(values.dtype),
    "Q8_0": partial(rounded, name="q8_0"),
}


def _with(context: ServedContext, name: str, value: Any) -> Change:
    return Change(patches=[edits.attribute(context.script, name, value)])


def _tables(context: ServedContext) -> list[Any]:
    rotary = [path for path in context.span if is_rotary(context.modules[path])]
    return [table for path in rotary for table in tables_of(context, path)]


def thetas(context: ServedContext) -> list[Fit]:
    known = [(table, theta) for table in _tables(context) if (theta := table.theta())]
    return [_theta_fit(table, theta, [theta for _, theta in known]) for table, theta in known]


def attention_scale(context: ServedContext) -> Fit:
    def sentence(factor: str) -> str:
        return f"attention's scale is {factor} times the reference's, in every layer"

    return Fit("attention-scale", 1.0, partial(scaled, context, context.span), sentence)


def temperature(context: ServedContext) -> Fit:
    def sentence(value: str) -> str:
        return f"the logits are divided by {value}, as by a temperature, before their logprobs are taken"

    heads = [path for path in context.span if context.modules[path] in context.backend.output_embeddings()]
    likely = [tenths / 10 for tenths in range(1, 21) if tenths != 10]
    return Fit("temperature", 1.0, lambda value: edits.gain(heads, 1 / value), sentence, likely, is_often_odd=True)


def epsilons(context: ServedContext) -> Iterator[Fit]:
    """Each of the model's epsilons, in all norms that have it."""
    by_value: dict[float, list[str]] = {}
    for path in context.span:
        if name := epsilon_name(context.modules[path]):
            by_value.setdefault(getattr(context.modules[path], name), []).append(path)
    for norms in by_value.values():
        subject = context.spelt(norms)
        yield next(fit for fit in epsilon_fits(context, norms) if fit.sentence("1").startswith(f"{subject} use"))


def activations(context: ServedContext) -> Iterator[tuple[str, Hypothesis]]:
    by_key: dict[str | None, list[str]] = {}
    for path in context.of_kind(is_activation):
        by_key.setdefault(activation_key(context.modules[path]), []).append(path)
    for key, paths in by_key.items():
        yield from ((other, other_activation(context, paths, other)) for other in MISTAKEN.get(key or "", ()))


def ignored_settings(context: ServedContext) -> Iterator[Hypothesis]:
    yield from (table.unscaled() for table in _tables(context) if table.scaling)
    settings = [(path, name, value) for path in context.span for name, value in vars(context.modules[path]).items()]
    caps = [(path, name) for path, name, value in settings if "softcap" in name and isinstance(value, float)]
    if caps:
        yield Hypothesis("setting", f"`{caps[0][1]}` is ignored", edits.with_attributes(context, caps, None))


def windows(context: ServedContext) -> Iterator[Hypothesis]:
    size = reaches(context.backend.config).get("sliding window", 0)

    def sees(width: float, sight: Sight) -> Tensor:
        return sight.window(width) if sight.reach() == size else sight.sees

    for width in (size + 1, size - 1, torch.inf) if 0 < size < context.script.tokens().shape[1] else ():
        state = "is ignored" if width == torch.inf else f"is {plain(width)}; the config has {size}"
        change = seeing(context, context.span, partial(sees, width))
        yield Hypothesis("attention-window", f"`sliding_window` {state}", change)


def decode_positions(context: ServedContext) -> Iterator[Hypothesis]:
    script = context.script
    has_decoded = any(row.offset > 0 for _, row in script.rows)
    if not has_decoded or script.transcripts[0].media or "position_ids" not in context.backend.arguments:
        return
    options: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
        ("position-shifted", "every position is 1 too high"): lambda right, _: right + 1,
        ("position-shifted", "every position is 1 too low"): lambda right, _: right - 1,
        ("position-restarted", "positions start again at 0"): lambda right, prompt: right - prompt,
        ("position-restarted", "every position is 0"): lambda right, _: right * 0,
        ("position-stuck", "every position is the first new token's"): lambda right, prompt: prompt.expand_as(right),
    }

    def in_decode(wrong: Callable[[Tensor, Tensor], Tensor], right: Tensor, prompt: Tensor) -> Tensor:
        return torch.where(right >= prompt, wrong(right, prompt), right)

    for (name, detail), wrong in options.items():
        yield Hypothesis(name, f"in decode steps, {detail}", _with(context, "positions", partial(in_decode, wrong)))


def around_the_model(context: ServedContext) -> Iterator[Hypothesis]:
    is_listed = context.script.is_listed

    def among_the_listed(logprobs: Tensor) -> Tensor:
        total = logprobs.masked_fill(~is_listed, -torch.inf).logsumexp(1, keepdim=True)
        return torch.where(is_listed, logprobs - total, 0)

    def cached(rounder: Any, attend: Any, module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        return attend(module, query, *map(rounder, args[:2]), *args[2:], **kwargs)

    detail = "the logprobs are normalised over the listed tokens alone, as after top-k sampling"
    yield Hypothesis("logprobs-renormalised", detail, Change(output=among_the_listed))
    for title, rounder in CACHE_FORMATS.items():
        detail = f"keys and values are cached in 8 bits, as {title}"
        yield Hypothesis("cache-precision", detail, Change(functions={"attention": partial(cached, rounder)}))


def quantised(context: ServedContext, weight_format: WeightFormat) -> Hypothesis:
    detail = f"the weights are quantised to {weight_format.bits} bits, as {weight_format.title}"
    return Hypothesis("quantised-weights", detail, _with(context, "weight_format", weight_format))


def prompts(context: ServedContext, queries: Queries) -> Iterator[Hypothesis]:
    transcripts = context.script.transcripts
    for other in other_prompts(queries, [transcript.query for transcript in transcripts]):
        changed = [replace(one, prompt=prompt) for one, prompt in zip(transcripts, other.prompts, strict=True)]
        yield Hypothesis(other.name, other.detail, _with(context, "transcripts", changed))


def pixels(context: ServedContext) -> Iterator[Hypothesis]:
    transcript, request = context.script.transcripts[0], context.script.request
    if not (request and request.pictures):
        return
    processor = context.backend.processors.load("torchvision")

    def patch(variant: Any) -> Any:
        changed = replace(transcript, media=media_of(variant.process(processor, request)))
        return edits.attribute(context.script, "transcripts", [changed])()

    for variant in pixel_variants(processor, request):
        yield Hypothesis(variant.name, variant.detail, Change(patches=[partial(patch, variant)]))
