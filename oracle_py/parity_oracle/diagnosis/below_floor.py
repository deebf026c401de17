"""Tests a stage that has passed for faults below the floor. `docs/contract.md` has the method.

A first look is cheap and decides nothing against the port. Only a suspicion pays for the exact test.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.passes import arguments_by_key
from ..engine.replay import offered, replay, shown
from ..engine.watcher import Entry
from ..evidence.shares import dot
from ..protocol.limits import Limits
from ..protocol.shares import Share
from ..protocol.stages import Holds
from . import edits
from .context import StageContext
from .end_to_end import Evidence
from .findings import Finding, Shares
from .hypotheses.modules import measured_gain
from .hypothesis import Hypothesis
from .probes import NUDGE, Probe, faults_of_one_step, probes_for
from .search import both

# A sentence gives a measured number with a range of at least this part of it.
LEAST_RANGE = 0.05
# A step is compared with this many before it.
NEIGHBOURS = 16


@dataclass
class Memory:
    """What a session's earlier stages have shown. A wrong config value is in every layer and every step."""

    probes: dict[str, list[Probe]] = field(default_factory=dict)
    # The modules whose outputs add up to a block's, each with its factor.
    branches: dict[str, dict[str, float]] = field(default_factory=dict)
    # By the list of layers, whether the step is a later one, and the probe's label or the module's path.
    seen: Counter[tuple[str, bool, str]] = field(default_factory=Counter)
    looks: defaultdict[tuple[str, bool, str], Share] = field(default_factory=lambda: defaultdict(Share))
    exact: defaultdict[tuple[str, bool, str], Share] = field(default_factory=lambda: defaultdict(Share))
    runs_alone: dict[tuple[str, bool, str], bool] = field(default_factory=dict)
    spare_runs_used: int = 0
    # By block: the relative error of each step so far.
    errors: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The latest step that stood out from those before it, and the evidence of its layers so far.
    odd_step: int | None = None
    in_odd_step: defaultdict[str, Share] = field(default_factory=lambda: defaultdict(Share))
    end_to_end: Evidence = field(default_factory=Evidence)


class StageTests:
    def __init__(self, context: StageContext, entry: Entry, memory: Memory, limits: Limits) -> None:
        self._context, self._entry, self._memory, self._limits = context, entry, memory, limits
        offers = context.session.offers
        self._truth, self._dtype = offered(offers["truth"]), offers["baseline"].dtype
        self._metric = context.metric(limits.noise)
        self._error = self._metric.between(context.port, self._truth)
        in_roundoffs = limits.least_gain_half if self._dtype.itemsize == 2 else limits.least_gain_f32
        self._least_gain = in_roundoffs * self._metric.roundoff
        self.result = Shares()

    def _key(self, label: str) -> tuple[str, bool, str]:
        return self._entry.path.rpartition(".")[0], self._context.step > 0, label

    def _direction(self, change: Change) -> Tensor:
        changed = replay(self._context.session, change, is_truth=True, entry=self._entry)
        return self._metric.between(changed, self._truth)

    def _is_faithful(self) -> bool:
        return self._metric.floors(self._direction(Change())) < self._limits.replay_drift

    def _can_test(self) -> bool:
        """The fast path has no truth, so it hands a suspicion on to the full work."""
        self.result.is_in_doubt = self._context.session.is_fast_path
        return not self.result.is_in_doubt and self._is_faithful()

    def _runs_alone(self) -> bool:
        """Checked once for each list of layers. Only a cache is rebuilt, so without one nothing can differ."""
        key, entry = self._key(""), self._entry
        if key not in self._memory.runs_alone:
            has_cache = any(
                starmap(self._context.backend.caches.is_argument, arguments_by_key(entry.args, entry.kwargs).items())
            )
            self._memory.runs_alone[key] = not has_cache or self._is_faithful()
        return self._memory.runs_alone[key]

    def run(self) -> list[Finding]:
        """The faults that show, the likeliest first."""
        first = next(filter(None, map(self._look, self._due_probes())), None)
        if first is None:
            return _best_first(self._wrong_gains()) or self._faults_of_one_step()
        findings = self._of_its_kind(first)
        return [*findings, *self._with_a_second(findings[0])]

    def _of_its_kind(self, found: Finding) -> list[Finding]:
        """One other activation lies partly along the next."""
        rivals = [probe for probe in self._probes() if probe.variants[0].name == found.hypothesis.name]
        findings = [self._test(probe, Share()) for probe in rivals if probe.can_show and len(rivals) > 1]
        return _best_first([found, *filter(None, findings)])

    def _with_a_second(self, first: Finding) -> list[Finding]:
        self._error = self._error - self._direction(first.hypothesis.change)
        others = [probe for probe in self._probes() if probe.variants[0].name != first.hypothesis.name]
        second = next(filter(None, (self._test(probe, Share()) for probe in others if probe.can_show)), None)
        return [Finding(both(first.hypothesis, second.hypothesis), first.share, faults=2)] if second else []

    # Faults that need a run of their own.

    def _probes(self) -> list[Probe]:
        path = self._entry.path if self._context.step == 0 else f"{self._entry.path} later"
        if path not in self._memory.probes:
            self._memory.probes[path] = probes_for(self._context, self._entry)
        return self._memory.probes[path]

    def _due_probes(self) -> Iterator[Probe]:
        """Early layers come first, since small activations make most of these faults largest there."""
        probes, memory, stage = self._probes(), self._memory, self._context.stage
        schedule = self._limits.schedule
        has_spare_runs = stage.holds == Holds.NAMED and self._truth.numel() < schedule.small_stage
        # A list may have layers of several kinds, such as dense ones and then mixtures.
        kind = " ".join(type(self._context.modules[path]).__name__ for path in self._context.span)
        for at, probe in enumerate(probes):
            seen = memory.seen[self._key(f"{probe.label} in {kind}")]
            memory.seen[self._key(f"{probe.label} in {kind}")] += 1
            if not probe.can_show:
                self.result.tested.note(probe.variants[0].name, probe.label, is_ruled_out=False)
            elif seen == 0 or seen % (schedule.stages_per_run * len(probes)) == schedule.stages_per_run * (at + 1) - 1:
                yield probe
            elif has_spare_runs and memory.spare_runs_used < schedule.spare_runs:
                memory.spare_runs_used += 1
                yield probe

    def _first_share(self, change: Change) -> Share:
        session, metric, direction = self._context.session, self._metric, self._direction(change)
        if not session.is_fast_path or direction.norm() >= self._limits.clear_of_rounding * self._error.norm():
            return metric.share(self._error, direction)
        # In f32 so faint a direction is mostly rounding, so this one module runs in f64 after all.
        changed, truth = (
            replay(session, one, is_truth=True, dtype=torch.float32, entry=self._entry) for one in (change, Change())
        )
        direction = metric.between(changed, truth)
        share = metric.share(metric.between(metric.port, truth), direction)
        # The f32 run is honest, so what it shares with the port is no fault.
        return replace(share, along=min(share.along, metric.share(self._error, direction).along, key=abs))

    def _look(self, probe: Probe) -> Finding | None:
        key, limits = self._key(probe.label), self._limits
        # A module that runs otherwise alone would seem to rule out everything.
        if not self._runs_alone():
            return None
        share = self._first_share(probe.variants[0].change)
        self._memory.looks[key] += share
        finding = None
        if any(limits.suspects(one, limits.misfit) for one in (share, self._memory.looks[key])) and self._can_test():
            finding = self._test(probe, self._memory.exact[key])
        is_ruled_out = limits.rules_out(share) and limits.rules_out(share.beyond_the_baseline)
        self.result.tested.note(probe.variants[0].name, probe.label, is_ruled_out)
        return finding

    def _test(self, probe: Probe, earlier: Share) -> Finding | None:
        size = self._least_gain / self._limits.standard_errors / NUDGE
        habits = [self._direction(one.change) * (size if one.is_gain else 1) for one in probe.habits(self._dtype)]
        shares = [self._metric.share(self._error, self._direction(one.change), habits) for one in probe.variants]
        pooled = self._memory.exact[self._key(probe.label)] = earlier + shares[0]
        findings = [
            finding
            for variant, share in zip(probe.variants, shares, strict=True)
            if (finding := self._finding(probe, variant, share))
        ]
        if not findings:
            return self._finding(probe, probe.variants[0], pooled)
        # The fewest modules that explain nearly as much as any. The variants go from most to fewest.
        most = max(finding.share.explained for finding in findings)
        return [finding for finding in findings if finding.share.explained >= 0.9 * most][-1]

    def _finding(self, probe: Probe, variant: Hypothesis, share: Share) -> Finding | None:
        fit = variant.fit
        if fit is None or probe.value is None:
            shown = filter(self._limits.shows, map(share.stretched, probe.sizes))
            return next((Finding(variant, one) for one in shown), None)
        tried = probe.value - fit.reference
        stretched = {value: share.stretched((value - fit.reference) / tried) for value in fit.likely}
        fitting = {value: one for value, one in stretched.items() if self._limits.shows(one)}
        if not fitting:
            return None
        value = min(fitting, key=lambda value: abs(fitting[value].value - 1))
        scatter = self._limits.causes.standard_errors * fitting[value].standard_error
        reach = max(LEAST_RANGE, scatter + abs(fitting[value].value - 1)) * abs(value - fit.reference)
        return Finding(fit.within(value, value - reach, value + reach), fitting[value])

    def _stands_out(self) -> bool:
        """One row's floor is itself a matter of luck, so a decode step is held beside the steps before it."""
        error = float((self._context.port.reshape(self._truth.shape).float() - self._truth).norm() / self._truth.norm())
        earlier, step = self._memory.errors[self._entry.path], self._context.step
        usual = statistics.median(earlier[-NEIGHBOURS:]) if earlier else math.inf
        earlier.append(error)
        if step and error >= self._limits.schedule.stands_out * usual and step != self._memory.odd_step:
            self._memory.odd_step, self._memory.in_odd_step = step, defaultdict(Share)
        return step == self._memory.odd_step

    def _faults_of_one_step(self) -> list[Finding]:
        """A fault of the cache is in every layer of its step, so their evidence adds up."""
        if self._metric.is_f32 or not self._stands_out() or not self._can_test():
            return []
        self._context.watch()
        limits, findings = self._limits, []
        for label, hypothesis in faults_of_one_step(self._context):
            direction = self._direction(hypothesis.change)
            share = self._metric.share(self._error, direction)
            self._memory.in_odd_step[label] += share
            rest = float((self._error - direction).norm())
            if limits.fits(share) and direction.norm() >= limits.lone_row * rest:
                findings.append(
                    Finding(hypothesis, replace(share, variance=rest**2 * share.energy / direction.numel()))
                )
            elif share.explained > 0 and limits.shows(self._memory.in_odd_step[label]):
                findings.append(Finding(hypothesis, self._memory.in_odd_step[label]))
        return _best_first(findings)[:1]

    # Wrong gains. The truth has already computed each branch, so a first look needs no run.

    def _branches(self) -> dict[str, Tensor]:
        entry, tap = self._entry, self._context.tap
        outputs = {
            path: reference for path, reference in entry.outputs.items() if reference.numel() == self._truth.numel()
        }
        if entry.path not in self._memory.branches:
            self._memory.branches[entry.path] = _factors(self._truth, entry, outputs, self._context)
        factors = self._memory.branches[entry.path]
        like = entry.first_tensor
        found = {path: outputs[path] * factor for path, factor in factors.items() if path in outputs}
        branches = {
            path: shown(tap, reference.reshape(like.shape)) for path, reference in found.items() if like is not None
        }
        return branches or {entry.path: self._truth}

    def _gain(self, direction: Tensor) -> Share:
        return self._metric.share(self._error, direction, row_scatter=self._limits.row_scatter * self._least_gain)

    def _wrong_gains(self) -> list[Finding]:
        limits, is_suspected, branches = self._limits, False, self._branches()
        for path, output in branches.items():
            share, key = self._gain(self._metric.weighed(output)), self._key(path)
            self._memory.looks[key] += share
            is_suspected |= any(limits.suspects(one, self._least_gain) for one in (share, self._memory.looks[key]))
            label = f"the output of `{path.rpartition('.')[2]}` {limits.stated_gain:.0%} too large or too small"
            if path != self._entry.path:
                self.result.tested.note("module-gain", label, limits.rules_out_gain(share, limits.stated_gain))
        if not is_suspected or not self._can_test():
            return []
        return list(filter(None, map(self._test_gain, dict.fromkeys([*branches, self._entry.path]))))

    def _test_gain(self, path: str) -> Finding | None:
        limits, direction = self._limits, self._direction(edits.gain([path], 1 + NUDGE)) / NUDGE
        share = self._gain(direction)
        self._memory.exact[self._key(path)] += share
        for evidence in (share, self._memory.exact[self._key(path)]):
            gain = evidence.value
            is_large = abs(gain) >= self._least_gain and self._metric.floors(gain * direction) >= limits.least_floors
            if is_large and limits.shows(evidence.stretched(gain)):
                reach = limits.causes.standard_errors * evidence.standard_error
                hypothesis = measured_gain(self._context, path, gain, max(reach, self._least_gain / 3))
                return Finding(hypothesis, evidence.stretched(gain))
        return None


def _best_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding.share.explained)


def _factors(truth: Tensor, entry: Entry, outputs: dict[str, Tensor], context: StageContext) -> dict[str, float]:
    """Finds a block's residual branches by what they do: its output is their sum with its input."""
    if not outputs or entry.first_tensor is None or entry.first_tensor.numel() != truth.numel():
        return {}
    terms = [
        shown(context.tap, reference.reshape(entry.first_tensor.shape))
        for reference in (entry.first_tensor, *outputs.values())
    ]
    sample = slice(None, None, max(1, truth.numel() >> 12) | 1)
    basis = torch.stack([term.flatten()[sample] for term in terms], dim=1).double().nan_to_num(0, 0, 0)
    wanted = truth.flatten()[sample].double()
    factors = torch.linalg.lstsq(basis, wanted[:, None], driver="gelsd").solution[:, 0]
    rest = wanted - basis @ factors
    if not dot(rest, rest) <= 1e-8 * dot(wanted, wanted):
        return {}
    return {path: factor for path, factor in zip(outputs, factors[1:].tolist(), strict=True) if abs(factor) > 0.01}
