"""Tests a 16-bit stage that spans several blocks for a fault in any one of them. `docs/contract.md` has the method.

A few backward passes give a first look at every fault. Only a suspect gets a run of its own, which alone can fail it.
"""

import math
from collections import Counter, defaultdict
from dataclasses import astuple, dataclass, field

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.replay import offered, replay
from ..engine.session import Session
from ..evidence.gradients import Fault, Gradients
from ..evidence.shares import NoiseMetric, OutputMetric
from ..protocol.limits import Limits
from ..protocol.shares import Share
from . import edits
from .context import StageContext
from .findings import Finding, OpenBlock, Shares
from .hypotheses.layers import other_activation
from .hypotheses.modules import measured_gain
from .probes import NUDGE, activation_habits

# These shape only the advice and the search, and no verdict.
MOST_TOKENS_ADVISED = 1 << 17
SUSPECT_BLOCKS = 2


@dataclass
class Look:
    """The sums behind a share. Unlike a share's, they give rows of several steps the weight of as many in one."""

    along: float = 0.0
    baseline_along: float = 0.0
    energy: float = 0.0
    scatter: float = 0.0
    concentration: float = 0.0

    def __add__(self, other: "Look") -> "Look":
        return Look(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def share(self, metric: NoiseMetric) -> Share:
        if not (self.energy > 0 and math.isfinite(sum(astuple(self)))):
            return Share()
        variance = max(self.scatter, metric.least_variance(self.energy, self.concentration))
        return Share(self.along, self.baseline_along, self.energy, variance)


@dataclass
class Evidence:
    """What a case's steps have shown. A fault may be in decode alone, so later steps are also kept apart."""

    looks: defaultdict[Fault, Look] = field(default_factory=lambda: defaultdict(Look))
    later_looks: defaultdict[Fault, Look] = field(default_factory=lambda: defaultdict(Look))
    # By the fault, and whether the step is a later one.
    exact: defaultdict[tuple[Fault, bool], Share] = field(default_factory=lambda: defaultdict(Share))
    rows: Counter[str] = field(default_factory=Counter)


def blocks_among(session: Session, modules: list[str]) -> list[str]:
    return [path for path in modules if path in session.script.oracle.blocks]


def first_looks(
    gradients: Gradients, metric: NoiseMetric, error: Tensor, noise_passes: int, seed: int
) -> dict[Fault, Look]:
    """A direction's squared product with random signs is its energy on average, and each token gives one sample."""
    generator = torch.Generator().manual_seed(seed)
    signs = (torch.randint(2, error.shape, generator=generator) * 2.0 - 1 for _ in range(noise_passes))
    noises = [gradients.products(one) for one in signs]
    port, honest = gradients.products(error), gradients.products(metric.baseline_error)
    noisier, looks = max(1.0, metric.floors(error)) ** 2, {}
    for fault, along in port.items():
        samples = torch.stack([noise[fault] for noise in noises])
        by_token = samples.square().mean(0)
        energy = float(by_token.sum())
        # The square of a mean of few samples is too large by this factor.
        concentration = float(by_token.square().sum()) / (1 + 2 / noise_passes)
        scatter = noisier * float(honest[fault].square().sum())
        # Through attention, tokens' directions can add up. Each pass gives one sample of that, so half is believed.
        overlap = max(1.0, float(samples.sum(1).square().mean()) / 2 / energy) if energy > 0 else 1.0
        concentration = overlap**2 * max(concentration, energy**2 / metric.real_rows)
        sums = float(along.sum()), float(honest[fault].sum())
        looks[fault] = Look(*sums, overlap * energy, overlap * scatter, concentration)
    return looks


def _strongest_first(shares: dict[Fault, Share]) -> list[Fault]:
    """Of modules that only hand on each other's output, the last and outermost stands for all."""
    last = {(fault.block, f"{share.along:.3e}"): fault for fault, share in shares.items() if share.energy > 0}
    return sorted(last.values(), key=lambda fault: -abs(shares[fault].value) / shares[fault].standard_error)


def spans_blocks_in_16_bits(session: Session, blocks: list[str]) -> bool:
    return len(blocks) > 1 and session.offers["baseline"].dtype.itemsize == 2


def suspect_faults(context: StageContext, blocks: list[str], limits: Limits) -> list[Fault]:
    """The faults of these blocks, by how much of a failing stage's error lies along each."""
    metric = context.metric(limits.noise, OutputMetric)
    error = metric.between(metric.port, offered(context.session.offers["truth"]))
    gradients = Gradients(context.session, blocks, metric.weighed)
    looks = first_looks(gradients, metric, error, limits.end_to_end.noise_passes, context.step)
    return _strongest_first({fault: look.share(metric) for fault, look in looks.items()})


def suspect_blocks(context: StageContext, limits: Limits) -> list[str]:
    """The blocks of a failing stage along whose faults its error lies most."""
    blocks = blocks_among(context.session, context.span)
    faults = suspect_faults(context, blocks, limits) if spans_blocks_in_16_bits(context.session, blocks) else []
    return list(dict.fromkeys(fault.block for fault in faults))[:SUSPECT_BLOCKS]


class EndToEndTests:
    def __init__(self, context: StageContext, blocks: list[str], evidence: Evidence, limits: Limits) -> None:
        self._context, self._blocks, self._evidence, self._limits = context, blocks, evidence, limits
        self._truth, self._metric = offered(context.session.offers["truth"]), context.metric(limits.noise, OutputMetric)
        self._error = self._metric.between(context.port, self._truth)
        self._is_later = context.step > 0
        self.result = Shares()

    def run(self) -> list[Finding]:
        """The faults that show, the likeliest first."""
        evidence, limits = self._evidence, self._limits.end_to_end
        looks, branches = self._look()
        suspects = self._suspects(looks)[: limits.exact_runs]
        findings = list(filter(None, (self._test(fault, looks) for fault in suspects)))
        if not findings and not self._is_later:
            # A first look is rough, so it may not be all that keeps an honest port from passing.
            unsure = [one for one in branches if not self._is_ruled_out(looks[one]) and one not in suspects]
            for fault in sorted(unsure, key=lambda fault: fault.path) if len(unsure) <= limits.exact_runs else ():
                findings += filter(None, [self._test(fault, looks)])
        for fault, look in looks.items():
            evidence.looks[fault] += look
            evidence.later_looks[fault] += look if self._is_later else Look()
        evidence.rows.update(dict.fromkeys(self._blocks, self._metric.real_rows))
        self.result.open = list(filter(None, (self._open(block, branches) for block in self._blocks)))
        label = f"the output of any one branch {limits.gain:.0%} too large or too small, from end to end"
        self.result.tested.note("module-gain", label, not self.result.open)
        return sorted(findings, key=lambda finding: -finding.share.explained)

    def _look(self) -> tuple[dict[Fault, Look], set[Fault]]:
        context, metric, limits = self._context, self._metric, self._limits.end_to_end
        gradients = Gradients(context.session, self._blocks, metric.weighed)
        if not metric.floors(metric.between(gradients.stage, self._truth)) < self._limits.replay_drift:
            raise RuntimeError("the reference gives another result when it runs the stage again")
        # Where caches are traced, those took the span, though the blocks lead here.
        context.span = list(dict.fromkeys([*gradients.span, *context.span]))
        passes = limits.later_noise_passes if metric.real_rows == 1 and self._is_later else limits.noise_passes
        return first_looks(gradients, metric, self._error, passes, context.step), gradients.branches

    def _least(self, fault: Fault) -> float:
        return self._limits.least_share if fault.activation else self._limits.end_to_end.least_gain

    def _suspects(self, looks: dict[Fault, Look]) -> list[Fault]:
        suspected = {}
        for fault, look in looks.items():
            pools = (look, look + self._evidence.looks[fault], look + self._evidence.later_looks[fault])
            for share in (pool.share(self._metric) for pool in pools):
                if self._limits.suspects(share, self._least(fault)):
                    suspected[fault] = share
        return _strongest_first(suspected)

    def _direction(self, change: Change) -> Tensor:
        return self._metric.between(replay(self._context.session, change, is_truth=True), self._truth)

    def _test(self, fault: Fault, looks: dict[Fault, Look]) -> Finding | None:
        """Its exact share takes the place of the first look."""
        context, metric, limits = self._context, self._metric, self._limits
        rounded_constant = limits.least_gain_half * metric.roundoff / limits.standard_errors
        habits = [metric.weighed(self._truth.nan_to_num(0, 0, 0)) * rounded_constant]
        if fault.activation:
            swap = other_activation(context, [fault.path], fault.activation)
            direction = self._direction(swap.change)
            for habit in activation_habits([fault.path], context.session.offers["baseline"].dtype):
                habits.append(self._direction(habit.change) * (rounded_constant / NUDGE if habit.is_gain else 1))
        else:
            direction = self._direction(edits.gain([fault.path], 1 + NUDGE)) / NUDGE
        share = metric.share(self._error, direction, habits)
        looks[fault] = Look(share.along, share.baseline_along, share.energy, share.variance)
        exact = self._evidence.exact
        exact[fault, self._is_later] += share
        for evidence in (share, exact[fault, self._is_later], exact[fault, False] + exact[fault, True]):
            size = evidence.value
            is_large = (
                abs(size) >= self._least(fault) and metric.floors(size * direction) >= limits.end_to_end.least_floors
            )
            if is_large and limits.shows(evidence.stretched(size)):
                reach = max(limits.causes.standard_errors * evidence.standard_error, rounded_constant)
                hypothesis = swap if fault.activation else measured_gain(context, fault.path, size, reach)
                return Finding(hypothesis, evidence if fault.activation else evidence.stretched(size))
        return None

    def _is_ruled_out(self, look: Look) -> bool:
        return self._limits.rules_out_gain(look.share(self._metric), self._limits.end_to_end.gain)

    def _open(self, block: str, branches: set[Fault]) -> OpenBlock | None:
        limits, rows = self._limits, self._evidence.rows[block]
        looks = {fault.path: self._evidence.looks[fault] for fault in branches if fault.block == block}
        if not looks:
            return OpenBlock(block, block, rows, None)
        shares = {
            path: looks[path].share(self._metric) for path in sorted(looks) if not self._is_ruled_out(looks[path])
        }
        if not shares:
            return None
        weakest = max(shares, key=lambda path: shares[path].standard_error)
        # An honest share strays too, and the error falls with the root of the rows.
        wanted = limits.end_to_end.gain / (limits.standard_errors + limits.causes.standard_errors)
        needed = rows * max(2, (shares[weakest].standard_error / wanted) ** 2)
        return OpenBlock(
            block, weakest, rows, 1 << math.ceil(math.log2(needed)) if needed < MOST_TOKENS_ADVISED else None
        )
