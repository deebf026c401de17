"""Slips in the arithmetic of a module's own code: a step is left out, mistaken or taken over another axis."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.activations import ACTIVATIONS, Activation
from ..own_code import ARITHMETIC, Slip, Step, with_arguments

# The word that leads to a second operand.
JOINTS = {"addition": "of", "subtraction": "of", "multiplication": "by", "division": "by"}
REDUCTIONS = ("sum", "norm", "mean", "var")
OMISSIBLE = set(ARITHMETIC.values()) - set(REDUCTIONS)
ALONG_AN_AXIS = ("softmax", "normalize", "cumsum", *REDUCTIONS)
OPPOSITES: dict[str, tuple[str, Callable[[Tensor, Any], Tensor]]] = {
    "addition": ("a subtraction", torch.sub),
    "subtraction": ("an addition", torch.add),
    "multiplication": ("a division", torch.div),
    "division": ("a multiplication", torch.mul),
}
CURVES = ("tanh", "sigmoid", "silu", "gelu", "relu", "softplus")
OTHER_CURVES = {**ACTIVATIONS, "tanh": Activation("tanh", torch.tanh)}


def _operand_words(step: Step, at: int) -> str:
    name = step.operands[at].name if at < len(step.operands) else None
    return f" {JOINTS.get(step.kind, 'of')} {name}," if name else ""


def _keeping(kept: int, _function: Any, *operands: Any, **_: Any) -> Any:
    return operands[kept].clone()


def _omissions(step: Step, last_sum: Step | None) -> Iterator[Slip]:
    normalises = step.kind == "division" and last_sum and step.operands[-1].shape == last_sum.shape
    words = f"out the {step.kind}{' that normalises' if normalises else ''}"
    for kept, operand in enumerate(step.operands[: 2 if step.kind in ("addition", "multiplication") else 1]):
        if operand.shape == step.shape and step.kind in OMISSIBLE:
            lost = _operand_words(step, 1 - kept if step.kind in JOINTS else 0)
            ending = ", and keeps only its right side" if kept else ""
            yield Slip(step.site, "step-skipped", "leave", words, partial(_keeping, kept), lost, ending)


def _in_place_of(other: Callable[..., Tensor], count: int, _function: Any, *operands: Any, **_: Any) -> Tensor:
    return other(*operands[:count])


def _with_function(other: Callable[..., Tensor], _function: Any, *args: Any, **kwargs: Any) -> Tensor:
    return other(*args, **kwargs)


def _mistakes(step: Step) -> Iterator[Slip]:
    """A wrong number is a setting's or a gain's business, so only tensors are combined otherwise."""

    def using(title: str, other: Callable[..., Tensor], count: int) -> Slip:
        edit, words = partial(_in_place_of, other, count), f"{title} for the {step.kind}"
        return Slip(step.site, "step-mistaken", "use", words, edit, _operand_words(step, count - 1))

    shapes = [operand.shape for operand in step.operands]
    if step.kind in OPPOSITES and len(shapes) == 2 and None not in shapes:
        is_gate = step.kind == "multiplication" and shapes[0] == shapes[1]
        yield using("an addition", torch.add, 2) if is_gate else using(*OPPOSITES[step.kind], 2)
    if other := {"sum": "mean", "mean": "sum"}.get(step.kind):
        edit = partial(_with_function, getattr(torch, other))
        yield Slip(step.site, "step-mistaken", "use", f"a {other} for the {step.kind}", edit)
    for key, (title, curve) in OTHER_CURVES.items() if step.kind in CURVES else ():
        # torch's `gelu` may be either kind.
        if key != step.kind or key == "gelu":
            yield using(title, curve, 1)


def _other_axes(step: Step) -> Iterator[Slip]:
    """A reduction that drops its axis would change the shape of all that follows."""
    shape, own = step.operands[0].shape, step.arguments.get("dim")
    if step.kind not in ALONG_AN_AXIS or not shape or len(shape) != len(step.shape) or not isinstance(own, int):
        return
    own = own % len(shape) - len(shape)
    # Tokens and channels, or queries and keys, are the last two.
    for axis in sorted({-2, -1} - {own}) if len(shape) > 1 else ():
        words, edit = f"the {step.kind} over axis {axis}", partial(with_arguments, {"dim": axis})
        yield Slip(step.site, "step-axis", "take", words, edit, ending=f"; the reference takes axis {own}")


def slips(step: Step, last_sum: Step | None, is_in_an_activation: bool) -> Iterator[Slip]:
    """An activation that is a module has hypotheses of its own about what it is mistaken for."""
    yield from _omissions(step, last_sum)
    yield from _other_axes(step)
    yield from () if is_in_an_activation else _mistakes(step)
