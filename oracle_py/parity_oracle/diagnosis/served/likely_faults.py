"""Tests each case that has passed for the faults that servers often have, and adds the evidence up.

`docs/servers.md` has the method. A setting costs one run of the model, and all branches together a few backward passes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...engine.activations import ACTIVATIONS
from ...engine.change import Change
from ...evidence.gradients import Fault
from ...protocol.limits import Limits
from ...protocol.served import ServerLimits
from ...protocol.shares import Share
from ..end_to_end import EndToEndTests, Evidence, Look
from ..findings import BelowFloor, Finding
from ..fitting import fitted
from ..hypothesis import Fit, Hypothesis, plain
from . import hypotheses
from .context import ServedContext

# A case that is this many times as long as any before tests each setting again.
LONGER = 4
SPELT_BRANCHES = 3


@dataclass
class Probe:
    # A phrase for the report's lists.
    label: str
    hypothesis: Hypothesis
    # For a number that may be off either way by any amount: the value that is tried.
    value: float | None = None


@dataclass
class Tally:
    name: str
    is_two_sided: bool
    # The length of the shortest case that could show it, and of the longest that it was tested in.
    shortest: int
    longest: int = 0
    share: Share = field(default_factory=Share)


class _BranchTests(EndToEndTests):
    def __init__(self, context: ServedContext, evidence: Evidence, limits: Limits) -> None:
        super().__init__(context, context.blocks, evidence, limits)
        self._served, self._is_later = context, bool(evidence.looks)
        self.branches: set[Fault] = set()

    def _look(self) -> tuple[dict[Fault, Look], set[Fault]]:
        looks, self.branches = super()._look()
        return looks, self.branches

    def _direction(self, change: Change) -> Tensor:
        return self._metric.between(self._served.truth_under(change), self._truth)


@dataclass
class Standing:
    tested: BelowFloor
    shortfall: str | None
    # How many times the evidence so far would rule out the nearest fault that is open. None if there is none.
    more_needed: float | None


class LikelyFaults:
    """Lives as long as a run."""

    def __init__(self, limits: Limits, server: ServerLimits) -> None:
        self._limits, self._server = limits, server
        self._tallies: dict[str, Tally] = {}
        self._evidence = Evidence()
        self._branches: dict[Fault, Share] = {}
        # The squared norm of an honest error, over the cases that the branches were tested in.
        self._noise = 0.0

    def _probes(self, context: ServedContext) -> Iterator[Probe]:
        def off_by(part: float, subject: str, fit: Fit) -> Probe:
            value = fit.reference * (1 + part)
            return Probe(f"{subject} {part:.0%} off", fit.at(value), value)

        gain, thetas = self._limits.end_to_end.gain, hypotheses.thetas(context)
        for fit in thetas:
            yield off_by(self._server.theta, f"RoPE's theta of {plain(fit.reference)}", fit)
        yield off_by(gain, "attention's scale", hypotheses.attention_scale(context))
        yield off_by(gain, "the logits' scale", hypotheses.temperature(context))
        for fit in hypotheses.epsilons(context):
            other = 1e-6 if fit.reference >= 1e-5 else 1e-5
            yield Probe(f"epsilon {plain(other)} for {plain(fit.reference)}", fit.at(other))
        for key, swap in hypotheses.activations(context):
            yield Probe(f"{ACTIVATIONS[key].title} as the activation", swap)
        shifts = list(hypotheses.decode_positions(context))[:2]
        for one in (*hypotheses.ignored_settings(context), *hypotheses.windows(context), *shifts):
            yield Probe(f"that {one.detail}", one)

    def _is_ruled_out(self, tally: Tally) -> bool:
        signs = (1, -1) if tally.is_two_sided else (1,)
        return all(self._limits.rules_out(tally.share.stretched(sign)) for sign in signs)

    def _finding(
        self, context: ServedContext, probe: Probe, share: Share, floors: float, limits: Limits
    ) -> Finding | None:
        fit, size = probe.hypothesis.fit, 1.0 if probe.value is None else share.value
        if not (limits.shows(share.stretched(size)) and abs(size) * floors >= limits.end_to_end.least_floors):
            return None
        if fit is None or probe.value is None:
            return Finding(probe.hypothesis, share)
        step = probe.value - fit.reference
        if abs(size * step / fit.reference) < limits.end_to_end.least_gain:
            return None
        value, reach = fit.reference + size * step, abs(limits.causes.standard_errors * share.standard_error * step)
        best = fitted(fit, context.own_metric, context.truth_under, context.truth)
        if best is None and value <= reach:
            return Finding(replace(probe.hypothesis, is_odd=True), share.stretched(size))
        return Finding(best or fit.within(value, value - reach, value + reach), share.stretched(size))

    def _test_settings(self, context: ServedContext, limits: Limits) -> Iterator[Finding]:
        metric, length = context.own_metric, context.script.tokens().shape[1]
        error = metric.between(metric.port, context.truth)
        for probe in self._probes(context):
            new = Tally(probe.hypothesis.name, probe.value is not None, length)
            tally = self._tallies.get(probe.label, new)
            if self._is_ruled_out(tally) and (metric.is_f32 or length < LONGER * tally.longest):
                continue
            direction = metric.between(context.truth_under(probe.hypothesis.change), context.truth)
            # The model has no such part.
            if not direction.any():
                continue
            share = metric.share(error, direction)
            tally.share, tally.longest = tally.share + share, max(tally.longest, length)
            tally.shortest, self._tallies[probe.label] = min(tally.shortest, length), tally
            found = (
                self._finding(context, probe, one, metric.floors(direction), limits) for one in (share, tally.share)
            )
            yield from filter(None, [next(filter(None, found), None)])

    def _test_branches(self, context: ServedContext, limits: Limits) -> list[Finding]:
        metric = context.own_metric
        # In f32 the floor itself shows any gain that matters, in every later case.
        if metric.is_f32 and self._branches and not self._open_branches():
            return []
        tests = _BranchTests(context, self._evidence, limits)
        findings = tests.run()
        self._branches = {one: self._evidence.looks[one].share(metric) for one in {*self._branches, *tests.branches}}
        self._noise += metric.noise**2
        return findings

    def limits_for(self, dtype: torch.dtype) -> Limits:
        if dtype == torch.bfloat16:
            return self._limits
        return replace(
            self._limits, end_to_end=replace(self._limits.end_to_end, least_gain=self._server.least_gain_f16)
        )

    def test(self, context: ServedContext, limits: Limits, with_branches: bool) -> list[Finding]:
        """The faults that show, the likeliest first."""
        findings = [
            *self._test_settings(context, limits),
            *(self._test_branches(context, limits) if with_branches else ()),
        ]
        return sorted(findings, key=lambda finding: -finding.share.explained)

    def _open_branches(self) -> dict[str, Share]:
        """Each as the share of the gain that a pass speaks of."""
        gain = self._limits.end_to_end.gain
        unsure = {
            one.path: share for one, share in self._branches.items() if not self._limits.rules_out_gain(share, gain)
        }
        return {path: unsure[path].stretched(gain) for path in sorted(unsure)}

    def _bars_a_pass(self, share: Share) -> bool:
        """It could be a breach, or it looks like one. A gain that hardly moves the logprobs is only listed."""
        is_large = share.energy >= self._limits.end_to_end.least_floors**2 * self._noise
        excess = replace(share, along=share.along - share.baseline_along)
        return is_large or all(self._limits.suspects(one, self._limits.least_share) for one in (share, excess))

    def _more_needed(self, share: Share) -> float:
        """An honest share strays too, and the error falls with the root of the tokens."""
        wanted = self._limits.standard_errors + 1
        return max(1.0, (wanted * share.standard_error) ** 2)

    def standing(self, sample_length: int) -> Standing:
        """`sample_length` is that of the requests that more cases would have."""
        tested, branches, gain = BelowFloor(), self._open_branches(), self._limits.end_to_end.gain
        total, paths = len(self._branches), [f"`{path}`" for path in branches]
        wrong = f"{gain:.0%} too large or too small"
        if total > len(branches):
            which = f"any of {total - len(branches)} of the {total} branches" if branches else "any one branch"
            tested.note("module-gain", f"the output of {which} {wrong}", is_ruled_out=True)
        if branches:
            others = f" and {len(paths) - SPELT_BRANCHES} more" if len(paths) > SPELT_BRANCHES else ""
            tested.note("module-gain", f"the output of {', '.join(paths[:SPELT_BRANCHES])}{others} {wrong}", False)
        for label, tally in self._tallies.items():
            tested.note(tally.name, label, self._is_ruled_out(tally))

        barring = [path for path, share in branches.items() if self._bars_a_pass(share)]
        if not total or total - len(branches) < self._server.least_ruled_out * total:
            barring = list(branches) or ["any branch"]
        unsure = [
            *branches.values(),
            *(
                one.share
                for one in self._tallies.values()
                if not self._is_ruled_out(one) and one.shortest <= sample_length
            ),
        ]
        needed = min(map(self._more_needed, unsure), default=math.inf)
        shortfall = f"that the output of `{barring[0]}` is {wrong}" if barring else None
        return Standing(tested, shortfall, 1.0 if barring else needed if needed < math.inf else None)
