"""Edits of the arithmetic that a module's own code does: a step is left out, mistaken or taken over another axis."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.activations import ACTIVATIONS, Activation, is_activation
from ...engine.change import Change
from ..context import StageContext, alone_and_in_groups, role_of, verb
from ..hypothesis import Fit, Hypothesis, Rank
from ..own_code import ARITHMETIC, OwnCode, Slip, SourceSite, Step, with_arguments
from . import layouts, order, spatial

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
RESIDUAL_GAINS = (0.5, 0.5**0.5, 2**0.5, 2.0)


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


def _mistakes(step: Step) -> Iterator[Slip]:
    """A wrong number is a setting's or a gain's business, so only tensors are combined otherwise."""

    def using(title: str, other: Callable[..., Tensor], count: int) -> Slip:
        edit, words = partial(_in_place_of, other, count), f"{title} for the {step.kind}"
        return Slip(step.site, "step-mistaken", "use", words, edit, _operand_words(step, count - 1))

    shapes = [operand.shape for operand in step.operands]
    if step.kind in OPPOSITES and len(shapes) == 2 and None not in shapes:
        is_gate = step.kind == "multiplication" and shapes[0] == shapes[1]
        yield using("an addition", torch.add, 2) if is_gate else using(*OPPOSITES[step.kind], 2)
    for key, (title, curve) in OTHER_CURVES.items() if step.kind in CURVES else ():
        # torch's `gelu` may be either kind.
        if key != step.kind or key == "gelu":
            yield using(title, curve, 1)


def _spelt(context: StageContext, holders: list[str]) -> str:
    return context.spelt(holders) if any(holders) else "the model"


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


def _slips(context: StageContext, code: OwnCode) -> Iterator[Hypothesis]:
    found: dict[Slip, dict[str, Step]] = {}
    last_sum = None
    for step in code.steps:
        last_sum = step if step.kind in ("sum", "norm") else last_sum
        slips = [*_omissions(step, last_sum), *_other_axes(step), *layouts.slips(step), *spatial.slips(step)]
        # An activation that is a module has hypotheses of its own.
        slips += [] if is_activation(context.modules[step.holder]) else _mistakes(step)
        for slip in slips:
            found.setdefault(slip, {})[step.holder] = step
    for slip, steps in found.items():
        for chosen in alone_and_in_groups([*steps], [role_of, lambda _: None]):
            subject = f"{_spelt(context, chosen)} {verb(chosen, f'{slip.verb}s', slip.verb)}"
            detail = f"{subject} {slip.words}{(slip.operand + code.where(steps[chosen[0]])).rstrip(',')}{slip.ending}"
            yield Hypothesis(slip.name, detail, code.change(chosen, {slip.site: slip.edit}), Rank.WEIGHT)


def _with_gain(at: int, gain: float, _function: Any, *operands: Any, **_: Any) -> Any:
    return operands[at] * gain + operands[1 - at]


def _residual_gain(context: StageContext, code: OwnCode, holders: list[str], sums: list[tuple[Step, int]]) -> Fit:
    def change(gain: float) -> Change:
        return code.change(holders, {step.site: partial(_with_gain, at, gain) for step, at in sums})

    def sentence(gain: str) -> str:
        step, at = sums[0]
        one = f"the residual{code.where(step)}, which is {step.operands[at].name},"
        return f"in {_spelt(context, holders)}, {'each residual' if sums[1:] else one} is {gain} times the reference's"

    return Fit("residual", 1.0, change, sentence, RESIDUAL_GAINS, rank=Rank.WEIGHT, is_often_odd=True)


def _residual_gains(context: StageContext, code: OwnCode) -> Iterator[Fit]:
    """A branch's gain is its module's, but what the branch is added to has no module."""
    sums: dict[str, dict[SourceSite, tuple[Step, int]]] = {}
    for step in code.steps:
        for at, operand in enumerate(step.operands if step.kind == "addition" and len(step.operands) == 2 else ()):
            if operand.is_residual and operand.shape == step.shape == step.operands[1 - at].shape:
                sums.setdefault(step.holder, {})[step.site] = (step, at)
    for holders in alone_and_in_groups([*sums], [role_of]):
        own = [*sums[holders[0]].values()]
        for chosen in [*([one] for one in own), *([own] if len(own) > 1 else [])]:
            yield _residual_gain(context, code, holders, chosen)


def own_steps(context: StageContext) -> Iterator[Hypothesis | Fit]:
    """One source, since one run shows all that these need."""
    code = OwnCode(context)
    yield from _slips(context, code)
    yield from _residual_gains(context, code)
    yield from order.moved_modules(context, code)


HYPOTHESES = [order.norms_and_rotation, own_steps]
