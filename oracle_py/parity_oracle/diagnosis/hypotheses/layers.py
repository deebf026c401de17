"""Hypotheses about norms, activations, biases and the output head."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.activations import ACTIVATIONS, activation_key, is_activation
from ...engine.change import Change
from ...engine.precision import Precision, cast_floats, computing_in
from .. import edits
from ..context import Source, StageContext, has_weight, verb
from ..hypothesis import Fit, Hypothesis, plain

SHARDS = (2, 4, 8)
RARE_EPSILONS = (1e-4, 1e-3, 1e-2)
EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, *RARE_EPSILONS)


def epsilon_name(module: nn.Module) -> str | None:
    names = (name for name, value in vars(module).items() if isinstance(value, float))
    return next((name for name in names if name.endswith(("eps", "epsilon"))), None)


def epsilon_fits(context: StageContext, norms: list[str]) -> Iterator[Fit]:
    for names, paths in context.target_sets(norms):
        places = [(path, str(epsilon_name(context.modules[path]))) for path in paths]
        references = {getattr(context.modules[path], name) for path, name in places}
        if len(references) > 1:
            continue
        reference, subject = references.pop(), f"{names} {verb(paths, 'uses', 'use')}"

        def sentence(value: str, reference: float = reference, subject: str = subject) -> str:
            epsilon = f"epsilon {value}" if value[0].isdigit() else f"an epsilon that is {value}"
            return f"{subject} {epsilon}; the reference uses {plain(reference)}"

        change = partial(edits.with_attributes, context, places)
        yield Fit("norm-epsilon", reference, change, sentence, EPSILONS, step=max(reference, 1e-5), rare=RARE_EPSILONS)


def norm_epsilon(context: StageContext) -> Iterator[Fit]:
    return epsilon_fits(context, context.of_kind(lambda module: bool(epsilon_name(module))))


def _is_rms_norm(context: StageContext, path: str) -> bool:
    """Its output is the same for a larger input, and another for a shifted one."""
    module, call = context.modules[path], context.calls.get(path)
    has_matrix = any(weight.ndim > 1 for weight in module.parameters())
    if has_matrix or not (call and call.args and isinstance(call.args[0], Tensor) and call.args[0].is_floating_point()):
        return False
    (x, *rest), kwargs = cast_floats((call.args, call.kwargs), torch.float32)
    x = 64 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    try:
        with computing_in(Precision(torch.float32)):
            plain, larger, shifted = (module.forward(one, *rest, **kwargs) for one in (x.clone(), 2 * x, x + 64))
    except Exception:  # A module of another kind may raise anything on such an input.
        return False
    if not isinstance(plain, Tensor) or plain.shape != x.shape:
        return False
    return bool((larger - plain).norm() < 1e-3 * plain.norm() < (shifted - plain).norm())


def norm_kind(context: StageContext) -> Iterator[Hypothesis]:
    def centred(forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(x - x.mean(-1, keepdim=True), *args, **kwargs)

    def uncentred(norm: Any, forward: Any, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x, norm.normalized_shape, norm.weight, norm.eps)
        return normed if norm.bias is None else normed + norm.bias

    for names, paths in context.target_sets([path for path in context.span if _is_rms_norm(context, path)]):
        detail = f"{names} {verb(paths, 'subtracts', 'subtract')} the mean; the reference uses an RMSNorm"
        yield Hypothesis("norm-kind", detail, Change(dict.fromkeys(paths, centred)))
    for names, paths in context.target_sets(context.of_kind(lambda module: type(module) is nn.LayerNorm)):
        detail = f"{names} {verb(paths, 'does', 'do')} not subtract the mean; the reference uses a LayerNorm"
        yield Hypothesis(
            "norm-kind", detail, Change({path: partial(uncentred, context.modules[path]) for path in paths})
        )


def norm_variance(context: StageContext) -> Iterator[Hypothesis]:
    """torch's `var` and `std` divide by one less than the count, unless they are told otherwise."""

    def unbiased(norm: Any, is_epsilon_outside: bool, _forward: Any, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, -1, keepdim=True)
        size = variance.sqrt() + norm.eps if is_epsilon_outside else (variance + norm.eps).sqrt()
        normed = (wide - mean) / size * (1 if norm.weight is None else norm.weight)
        return (normed if norm.bias is None else normed + norm.bias).to(x.dtype)

    norms = context.of_kind(lambda module: type(module) is nn.LayerNorm and len(module.normalized_shape) == 1)
    for names, paths in context.target_sets(norms):
        for is_outside, more in ((False, ""), (True, ", with epsilon outside the root")):
            detail = f"{names} {verb(paths, 'divides', 'divide')} the variance by n - 1{more}; the reference by n"
            change = Change({path: partial(unbiased, context.modules[path], is_outside) for path in paths})
            yield Hypothesis("norm-kind", detail, change)


def _rms(x: Tensor, width: int, epsilon: float) -> Tensor:
    """Of each run of `width` elements, in the shape of `x`."""
    runs = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(-1, width)
    return (runs.square().mean(1, keepdim=True) + epsilon).sqrt().expand_as(runs).reshape(x.shape)


def norm_extent(context: StageContext) -> Iterator[Hypothesis]:
    """Under tensor parallelism each rank has a part of the row, and must share its sum of squares."""

    def in_parts(width: int, module: Any, forward: Any, x: Tensor) -> Tensor:
        epsilon = getattr(module, epsilon_name(module) or "", 0.0)
        output: Tensor = forward(x)
        return (output * _rms(x, x.shape[-1], epsilon) / _rms(x, width, epsilon)).to(output.dtype)

    norms = [path for path in context.span if _is_rms_norm(context, path) and len(context.calls[path].args) == 1]
    for names, paths in context.target_sets(norms):
        widths = [context.calls[path].args[0].shape[-1] for path in paths]
        options = {
            f"each of {parts} parts of the row by itself, as if sharded {parts} ways": [one // parts for one in widths]
            for parts in SHARDS
            if not any(width % parts for width in widths)
        }
        if attention := context.attentions.get(paths[0].rpartition(".")[0]):
            head = attention.args[1].shape[-1]
            if all(width > head and width % head == 0 for width in widths):
                options = {"each head by itself, as if sharded by heads": [head] * len(paths)} | options
        for words, parts in options.items():
            norms_in_parts = zip(paths, parts, strict=True)
            change = Change({path: partial(in_parts, width, context.modules[path]) for path, width in norms_in_parts})
            detail = f"{names} {verb(paths, 'normalises', 'normalise')} {words}; the reference takes the whole row"
            yield Hypothesis("norm-extent", detail, change)


def norm_groups(context: StageContext) -> Iterator[Hypothesis]:
    grouped = context.of_kind(lambda module: bool(epsilon_name(module)) and "group_size" in vars(module))
    for names, paths in context.target_sets([path for path in grouped if context.calls[path].args]):
        width, size = context.calls[paths[0]].args[0].shape[-1], context.modules[paths[0]].group_size
        if size != width:
            normalises = verb(paths, "normalises", "normalise")
            detail = f"{names} {normalises} the whole row; the reference takes each group of {size} by itself"
            change = edits.with_attributes(context, [(path, "group_size") for path in paths], width)
            yield Hypothesis("norm-extent", detail, change)


def other_activation(context: StageContext, paths: list[str], key: str) -> Hypothesis:
    module, other = context.modules[paths[0]], ACTIVATIONS[key].function
    known = ACTIVATIONS.get(activation_key(module) or "")
    reference = known.title if known else type(module).__name__.removesuffix("Activation")
    detail = (
        f"{context.spelt(paths)} {verb(paths, 'is', 'are')} {ACTIVATIONS[key].title}; the reference uses {reference}"
    )
    return Hypothesis("activation", detail, Change(dict.fromkeys(paths, lambda forward, x: other(x))))


def activation(context: StageContext) -> Iterator[Hypothesis]:
    for _, paths in context.target_sets(context.of_kind(is_activation)):
        references = {activation_key(context.modules[path]) for path in paths}
        if len(references) == 1:
            yield from (other_activation(context, paths, key) for key in ACTIVATIONS if key not in references)


def biases(context: StageContext) -> Iterator[Hypothesis]:
    biased = context.of_kind(lambda module: has_weight(module, "bias"))
    sets = [paths for _, paths in context.target_sets(biased)]
    qkv = [path for path in biased if path.endswith(("q_proj", "k_proj", "v_proj"))]
    for paths in [*sets, *([qkv] if qkv and qkv not in sets else [])]:
        subject = f"the bias of {context.spelt(paths)}"
        yield Hypothesis("bias-dropped", f"{subject} is missing", edits.tensor_gain(context, paths, "bias", 0))
        for ranks in SHARDS if not epsilon_name(context.modules[paths[0]]) else ():
            detail = f"{subject} is added {ranks} times, as by each of {ranks} ranks"
            yield Hypothesis("bias-repeated", detail, edits.tensor_gain(context, paths, "bias", ranks))


def tied_head(context: StageContext) -> Iterator[Hypothesis]:
    def tied(forward: Any, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, context.model.get_input_embeddings().weight)

    for path in context.span:
        if path in context.script.oracle.heads and has_weight(context.modules[path], "weight"):
            yield Hypothesis(
                "tied-head", "the head is the embedding; the checkpoint has a head of its own", Change({path: tied})
            )


HYPOTHESES: list[Source] = [
    activation,
    norm_epsilon,
    biases,
    tied_head,
    norm_kind,
    norm_variance,
    norm_extent,
    norm_groups,
]
