"""Makes hypotheses of the slips that each step of a module's own code may have, and fits the residuals' gains."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...engine.activations import is_activation
from ...engine.change import Change
from ..context import StageContext, alone_and_in_groups, role_of, verb
from ..hypothesis import Fit, Hypothesis, Rank
from ..own_code import OwnCode, Slip, SourceSite, Step
from . import arithmetic, layouts, order, spatial

RESIDUAL_GAINS = (0.5, 0.5**0.5, 2**0.5, 2.0)


def _spelt(context: StageContext, holders: list[str]) -> str:
    return context.spelt(holders) if any(holders) else "the model"


def _slips(context: StageContext, code: OwnCode) -> Iterator[Hypothesis]:
    # For each module that may have a slip, the words for its own operand and line.
    places: dict[Slip, dict[str, str]] = {}
    last_sum = None
    for step in code.steps:
        last_sum = step if step.kind in ("sum", "norm") else last_sum
        of_arithmetic = arithmetic.slips(step, last_sum, is_activation(context.modules[step.holder]))
        for slip in (*of_arithmetic, *layouts.slips(step), *spatial.slips(step)):
            places.setdefault(slip, {})[step.holder] = (slip.operand + code.where(step)).rstrip(",")
    for slip, place_in in places.items():
        for chosen in alone_and_in_groups([*place_in], [role_of, lambda _: None]):
            subject = f"{_spelt(context, chosen)} {verb(chosen, f'{slip.verb}s', slip.verb)}"
            detail = f"{subject} {slip.words}{place_in[chosen[0]]}{slip.ending}"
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
