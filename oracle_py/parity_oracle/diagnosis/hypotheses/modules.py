"""Edits of each module that the stage ran: skipped, dropped, repeated, or too strong."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.activations import is_activation
from ...engine.change import Change
from ...engine.precision import is_rotary
from ...engine.replay import replay
from ...engine.taps import selected
from ...engine.watcher import first_tensor
from .. import edits
from ..context import Source, StageContext, alone_and_in_groups, has_weight, role_of, verb
from ..hypothesis import Fit, Hypothesis, Rank
from ..own_code import own_methods
from .layers import epsilon_name

GAINS = (0.25, 0.5, 0.5**0.5, 2**0.5, 2.0, 4.0)


def _sets(context: StageContext, paths: list[str]) -> list[list[str]]:
    """The outermost come first, and of those the latest to run.

    An edit of such a module says all that its rivals within it and before it have in common.
    """

    def kind(path: str) -> type:
        return type(context.modules[path])

    keys: list[Callable[[str], Any]] = [role_of, lambda path: (kind(path), role_of(path.rpartition(".")[0]))]
    return sorted(alone_and_in_groups(paths, keys), key=lambda chosen: (chosen[0].count("."), -paths.index(chosen[0])))


def _outputs(context: StageContext) -> dict[str, Tensor]:
    ran = [path for path in context.span if path and path in context.calls and not is_rotary(context.modules[path])]
    # A port has no such modules, so what they hand on is spoken of by the module that made it.
    working = [path for path in ran if not isinstance(context.modules[path], nn.Dropout | nn.Identity)]
    outputs = {path: selected(context.calls[path].output, "output") for path in working}
    return {
        path: reference
        for path, reference in outputs.items()
        if reference is not None and reference.is_floating_point()
    }


def _twice(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(forward(*args, **kwargs), *args[1:], **kwargs)


def structure(context: StageContext) -> Iterator[Hypothesis]:
    outputs = _outputs(context)
    inputs = {path: first_tensor(context.calls[path].args, context.calls[path].kwargs) for path in outputs}
    keeping_shape = [path for path, given in inputs.items() if given is not None and given.shape == outputs[path].shape]
    options: list[tuple[str, str, Any, list[str]]] = [
        ("module-skipped", "{names} {are} skipped", edits.on_output(lambda _, given: given.clone()), keeping_shape),
        (
            "module-dropped",
            "the output of {names} is dropped",
            edits.on_output(lambda reference, _: reference * 0),
            [*outputs],
        ),
        ("residual", "the input of {names} is added to its output", edits.on_output(torch.add), keeping_shape),
        ("residual", "the output of {names} lacks its input", edits.on_output(torch.sub), keeping_shape),
        (
            "module-sign",
            "the output of {names} has the wrong sign",
            edits.on_output(lambda reference, _: -reference),
            [*outputs],
        ),
    ]
    alone = [path for path in keeping_shape if len(context.calls[path].args) == 1 and not context.calls[path].kwargs]
    repeatable = [path for path in alone if isinstance(context.calls[path].output, Tensor)]
    options.append(("module-twice", "{names} {are} applied twice", _twice, repeatable))
    for name, sentence, around, targets in options:
        for paths in _sets(context, targets):
            detail = sentence.format(names=context.spelt(paths), are=verb(paths, "is", "are"))
            yield Hypothesis(name, detail, Change(dict.fromkeys(paths, around)), Rank.MODULE)


def residual_after_its_norm(context: StageContext) -> Iterator[Hypothesis]:
    """Some families add a branch to its norm's output, and others to that norm's input."""

    def change(branches: dict[str, str]) -> Change:
        moved: dict[str, Tensor] = {}

        def noting(branch: str, normed: Tensor, given: Tensor) -> Tensor:
            moved[branch] = normed - given
            return normed

        def adding(branch: str, output: Tensor, _given: Tensor) -> Tensor:
            return output + moved.pop(branch)

        norms = {norm: edits.on_output(partial(noting, branch)) for branch, norm in branches.items()}
        return Change(norms | {branch: edits.on_output(partial(adding, branch)) for branch in branches})

    outputs, fed = _outputs(context), dict[str, str]()
    norm_of = {
        (path.rpartition(".")[0], id(output)): path
        for path, output in outputs.items()
        if epsilon_name(context.modules[path])
    }
    for branch, output in outputs.items():
        given = first_tensor(context.calls[branch].args, context.calls[branch].kwargs)
        norm = norm_of.get((branch.rpartition(".")[0], id(given)))
        is_a_branch = branch != norm and not is_activation(context.modules[branch])
        if norm and is_a_branch and output.shape == outputs[norm].shape:
            fed[branch] = norm
    for branches in alone_and_in_groups([*fed], [role_of, lambda _: None]):
        norms = context.spelt([fed[branch] for branch in branches])
        detail = f"the residual of {context.spelt(branches)} is taken after {norms}; the reference takes it before"
        yield Hypothesis("residual", detail, change({branch: fed[branch] for branch in branches}), Rank.MODULE)


def table_indexes(context: StageContext) -> Iterator[Hypothesis]:
    """Some families keep their first two positions for padding, and a port may have no token types."""

    def looking_up(rows: int, factor: int, offset: int, forward: Any, indexes: Tensor) -> Any:
        return forward((indexes * factor + offset).clamp(0, rows - 1))

    options = {"all 0": (0, 0), "2 too high": (1, 2), "2 too low": (1, -2)}
    for path in context.of_kind(lambda module: type(module) is nn.Embedding):
        for words, (factor, offset) in options.items() if path in context.calls else ():
            change = Change({path: partial(looking_up, context.modules[path].num_embeddings, factor, offset)})
            yield Hypothesis(
                "table-index", f"the indexes into {context.spelt([path])} are {words}", change, Rank.WEIGHT
            )


def gain_fit(context: StageContext, paths: list[str], likely: list[float] | None = None) -> Fit:
    def sentence(factor: str) -> str:
        return f"the output of {context.spelt(paths)} is scaled: it is {factor} times the reference's"

    change = partial(edits.gain, paths)
    return Fit(
        "module-gain", 1.0, change, sentence, likely or (), rank=Rank.MODULE, odd_rank=Rank.MODULE, is_often_odd=True
    )


def measured_gain(context: StageContext, path: str, excess: float, reach: float) -> Hypothesis:
    """A gain of `1 + excess`, give or take `reach`."""
    fit, digits = gain_fit(context, [path]), 1 - math.floor(math.log10(reach))
    words = f"{1 + excess:.{digits}f} ± {reach:.{digits}f}"
    return Hypothesis(fit.name, fit.sentence(words), fit.change(1 + excess), fit.rank, fit, is_odd=True)


def activation_slopes(context: StageContext) -> Iterator[Fit]:
    """An approximation with a wrong constant, which is much like a gain on the layer before it."""
    for names, paths in context.target_sets(context.of_kind(is_activation)):

        def sentence(factor: str, subject: str = f"{names} {verb(paths, 'bends', 'bend')}") -> str:
            return f"{subject} at another rate: f(kx) / k, where f is the reference's activation and k is {factor}"

        yield Fit("activation", 1.0, partial(edits.steeper, paths), sentence, rank=Rank.MODULE, odd_rank=Rank.MODULE)


def gains(context: StageContext) -> Iterator[Fit]:
    outputs = _outputs(context)
    for paths in _sets(context, [*outputs]):
        width = outputs[paths[0]].shape[-1]
        yield gain_fit(context, paths, [*GAINS, width**0.5, width**-0.5])


def gains_before_a_bias(context: StageContext) -> Iterator[Fit]:
    """Where all rows are about as large, this is what another epsilon looks like."""
    norms = context.of_kind(
        lambda module: bool(epsilon_name(module)) and all(has_weight(module, key) for key in ("weight", "bias"))
    )
    for paths in _sets(context, norms):
        sentence = f"the output of {context.spelt(paths)} is scaled before its bias: it is {{}} times the reference's"
        change = partial(edits.tensor_gain, context, paths, "weight")
        yield replace(gain_fit(context, paths), change=change, sentence=sentence.format)


def methods(context: StageContext) -> Iterator[Hypothesis]:
    """A step of the computation need not be a module."""
    keeping_shape: dict[tuple[str, str], None] = {}

    def noting(path: str, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        output, given = method(*args, **kwargs), first_tensor(args, kwargs)
        if isinstance(output, Tensor) and given is not None and given.shape == output.shape:
            keeping_shape[path, name] = None
        return output

    places = [
        (path, name) for path in context.holders for name in own_methods(context.modules[path]) if name != "forward"
    ]
    # transformers reads the signature of a method that it calls in chunks.
    own = {(path, name): getattr(context.modules[path], name) for path, name in places}
    patches = [
        edits.attribute(context.modules[path], name, wraps(method)(partial(noting, path, name, method)))
        for (path, name), method in own.items()
    ]
    if patches:
        replay(context.session, Change(patches=patches), is_truth=False)
    for path, name in keeping_shape:
        skipped = wraps(own[path, name])(lambda *args, **kwargs: first_tensor(args, kwargs))
        change = edits.with_attributes(context, [(path, name)], skipped)
        detail = f"`{context.short(f'{path}.{name}'.lstrip('.'))}` is skipped"
        yield Hypothesis("step-skipped", detail, change, Rank.MODULE)


def fitted_factors(context: StageContext) -> Iterator[Fit]:
    """One source, so that no search ends between these rivals."""
    yield from gains(context)
    yield from gains_before_a_bias(context)
    yield from activation_slopes(context)


HYPOTHESES: list[Source] = [structure, residual_after_its_norm, table_indexes, methods, fitted_factors]
