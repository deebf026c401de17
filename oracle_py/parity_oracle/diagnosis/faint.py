"""Tests a stage that has passed for faults below the floor. `docs/contract.md` has the method.

A first look is cheap and decides nothing against the port. Only a suspicion pays for the exact test.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap

import torch
from torch import Tensor

from ..passes import arguments_by_key
from ..session import Session
from ..stages import Holds
from ..states import is_cache_argument
from . import edits
from .conclusion import Cause, in_common
from .findings import SUSPICION, FaintFault, Limits, Shares, Tested
from .hypothesis import Change, Fit, Hypothesis
from .modules import gain_fit
from .probes import NUDGE, Probe, probes_for
from .replay import offered, replay, shown
from .scene import Scene
from .search import Clock, Search, both
from .shares import Gauge, Share, dot
from .sources import sources_for
from .watcher import Entry, Watcher

# After the first layer of its kind, one stage in this many runs again under a probe.
STAGES_PER_RUN = 4
# A trace's stages with fewer elements than this cost next to nothing, and get this many more runs.
SMALL_STAGE, SPARE_RUNS = 1 << 13, 8
# A glance takes a fault's direction from f32 if that is this many times as large as the port's error.
CLEAR_OF_ROUNDING = 5
# The wrong gain that a passing report speaks of.
STATED_GAIN = 0.01
# A wrong gain must move the stage by this many floors, and in one row it may stray by this part of the least gain.
LEAST_FLOORS, ROW_SCATTER = 0.25, 0.5
# Many faults have some of their error along a module's output, so a better cause is looked for, for so long.
SECONDS_TO_NAME = 20


@dataclass
class Finding:
    hypothesis: Hypothesis
    share: Share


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
    spare_runs: int = SPARE_RUNS
    has_failed: bool = False


class StageTests:
    def __init__(self, scene: Scene, entry: Entry, memory: Memory, limits: Limits) -> None:
        self._scene, self._entry, self._memory, self._limits = scene, entry, memory, limits
        offers = scene.session.offers
        self._truth, self._dtype = offered(offers["truth"]), offers["baseline"].dtype
        self._gauge = Gauge(scene.port, self._truth, offered(offers["baseline"]), self._dtype)
        self._error = self._gauge.between(scene.port, self._truth)
        in_roundoffs = limits.least_gain_half if self._dtype.itemsize == 2 else limits.least_gain_f32
        self._least_gain = in_roundoffs * self._gauge.roundoff
        self.result = Shares()

    def _key(self, label: str) -> tuple[str, bool, str]:
        return self._entry.path.rpartition(".")[0], self._scene.step > 0, label

    def _direction(self, change: Change) -> Tensor:
        changed = replay(self._scene.session, change, is_truth=True, entry=self._entry)
        return self._gauge.between(changed, self._truth)

    def _is_faithful(self) -> bool:
        return self._gauge.floors(self._direction(Change())) < 0.01

    def _can_test(self) -> bool:
        """A glance has no truth, so it hands a suspicion on to the full work."""
        self.result.is_in_doubt = self._scene.session.is_glance
        return not self.result.is_in_doubt and self._is_faithful()

    def _runs_alone(self) -> bool:
        """Checked once for each list of layers. Only a cache is rebuilt, so without one nothing can differ."""
        key, entry = self._key(""), self._entry
        if key not in self._memory.runs_alone:
            has_cache = any(starmap(is_cache_argument, arguments_by_key(entry.args, entry.kwargs).items()))
            self._memory.runs_alone[key] = not has_cache or self._is_faithful()
        return self._memory.runs_alone[key]

    def _note(self, name: str, label: str, is_ruled_out: bool) -> None:
        (self.result.tested.ruled_out if is_ruled_out else self.result.tested.too_small).append(Tested(name, label))

    def run(self) -> Shares:
        looked = (self._look(probe) for probe in self._due_probes())
        first = next(filter(None, looked), None)
        found = self._with_a_second(self._best_of_its_kind(first)) if first else self._wrong_gain()
        if found is None:
            return self.result
        cause = Cause(found.hypothesis.name, found.hypothesis.detail, confirmed=True)
        return Shares(FaintFault(cause, found.share.value, found.share.standard_error))

    def _best_of_its_kind(self, found: Finding) -> Finding:
        """One other activation lies partly along the next."""
        rivals = [probe for probe in self._probes() if probe.variants[0].name == found.hypothesis.name]
        findings = [self._test(probe, Share()) for probe in rivals if probe.can_show and len(rivals) > 1]
        return max(filter(None, [found, *findings]), key=lambda finding: finding.share.explained)

    def _with_a_second(self, first: Finding) -> Finding:
        self._error = self._error - self._direction(first.hypothesis.change)
        others = [probe for probe in self._probes() if probe.variants[0].name != first.hypothesis.name]
        second = next(filter(None, (self._test(probe, Share()) for probe in others if probe.can_show)), None)
        return replace(first, hypothesis=both(first.hypothesis, second.hypothesis)) if second else first

    # Faults that need a run of their own.

    def _probes(self) -> list[Probe]:
        path = self._entry.path if self._scene.step == 0 else f"{self._entry.path} later"
        if path not in self._memory.probes:
            self._memory.probes[path] = probes_for(self._scene, self._entry)
        return self._memory.probes[path]

    def _due_probes(self) -> Iterator[Probe]:
        """Early layers come first, since small activations make most of these faults largest there."""
        probes, memory, stage = self._probes(), self._memory, self._scene.stage
        has_spare_runs = stage.holds == Holds.NAMED and self._truth.numel() < SMALL_STAGE
        for at, probe in enumerate(probes):
            seen = memory.seen[self._key(probe.label)]
            memory.seen[self._key(probe.label)] += 1
            if not probe.can_show:
                self._note(probe.variants[0].name, probe.label, is_ruled_out=False)
            elif seen == 0 or seen % (STAGES_PER_RUN * len(probes)) == STAGES_PER_RUN * (at + 1) - 1:
                yield probe
            elif has_spare_runs and memory.spare_runs > 0:
                memory.spare_runs -= 1
                yield probe

    def _first_share(self, change: Change) -> Share:
        session, gauge, direction = self._scene.session, self._gauge, self._direction(change)
        if not session.is_glance or direction.norm() >= CLEAR_OF_ROUNDING * self._error.norm():
            return gauge.share(self._error, direction)
        # In f32 so faint a direction is mostly rounding, so this one module runs in f64 after all.
        changed, truth = (
            replay(session, one, is_truth=True, dtype=torch.float32, entry=self._entry) for one in (change, Change())
        )
        return gauge.share(gauge.between(gauge.port, truth), gauge.between(changed, truth))

    def _look(self, probe: Probe) -> Finding | None:
        key, limits = self._key(probe.label), self._limits
        # A module that runs otherwise alone would seem to rule out everything.
        if not self._runs_alone():
            return None
        share = self._first_share(probe.variants[0].change)
        self._memory.looks[key] += share
        is_large = [one for one in (share, self._memory.looks[key]) if abs(one.value) > SUSPICION * limits.misfit]
        finding = None
        if any(limits.suspects(one) for one in is_large) and self._can_test():
            finding = self._test(probe, self._memory.exact[key])
        self._note(probe.variants[0].name, probe.label, limits.rules_out(share))
        return finding

    def _test(self, probe: Probe, earlier: Share) -> Finding | None:
        size = self._least_gain / self._limits.standard_errors / NUDGE
        habits = [self._direction(one.change) * (size if one.is_gain else 1) for one in probe.habits(self._dtype)]
        shares = [self._gauge.share(self._error, self._direction(one.change), habits) for one in probe.variants]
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
            return Finding(variant, share) if self._limits.shows(share) else None
        tried = probe.value - fit.own
        stretched = {value: share.stretched((value - fit.own) / tried) for value in fit.likely}
        fitting = {value: one for value, one in stretched.items() if self._limits.shows(one)}
        if not fitting:
            return None
        value = min(fitting, key=lambda value: abs(fitting[value].value - 1))
        reach = max(0.05, 3 * fitting[value].standard_error + abs(fitting[value].value - 1)) * abs(value - fit.own)
        return Finding(fit.within(value, value - reach, value + reach), fitting[value])

    # Wrong gains. The truth has already computed each branch, so a first look needs no run.

    def _branches(self) -> dict[str, Tensor]:
        entry, tap = self._entry, self._scene.tap
        outputs = {path: own for path, own in entry.outputs.items() if own.numel() == self._truth.numel()}
        if entry.path not in self._memory.branches:
            self._memory.branches[entry.path] = _factors(self._truth, entry, outputs, self._scene)
        factors = self._memory.branches[entry.path]
        like = entry.first_tensor
        found = {path: outputs[path] * factor for path, factor in factors.items() if path in outputs}
        branches = {path: shown(tap, own.reshape(like.shape)) for path, own in found.items() if like is not None}
        return branches or {entry.path: self._truth}

    def _gain(self, direction: Tensor) -> Share:
        return self._gauge.share(self._error, direction, row_scatter=ROW_SCATTER * self._least_gain)

    def _wrong_gain(self) -> Finding | None:
        limits, is_suspected, branches = self._limits, False, self._branches()
        for path, output in branches.items():
            share, key = self._gain(self._gauge.weighed(output)), self._key(path)
            self._memory.looks[key] += share
            is_large = [
                one for one in (share, self._memory.looks[key]) if abs(one.value) > SUSPICION * self._least_gain
            ]
            is_suspected |= any(limits.suspects(one) for one in is_large)
            stated = [share.stretched(gain) for gain in (STATED_GAIN, -STATED_GAIN)]
            label = f"the output of `{path.rpartition('.')[2]}` {STATED_GAIN:.0%} too large or too small"
            if path != self._entry.path:
                self._note("module-gain", label, all(map(limits.rules_out, stated)))
        if not is_suspected or not self._can_test():
            return None
        paths = dict.fromkeys([*branches, self._entry.path])
        findings = [finding for path in paths if (finding := self._test_gain(path))]
        return self._best_named(findings) if findings else None

    def _test_gain(self, path: str) -> Finding | None:
        direction = self._direction(edits.gain([path], 1 + NUDGE)) / NUDGE
        share = self._gain(direction)
        self._memory.exact[self._key(path)] += share
        for evidence in (share, self._memory.exact[self._key(path)]):
            gain = evidence.value
            is_large = abs(gain) >= self._least_gain and abs(gain) * self._gauge.floors(direction) >= LEAST_FLOORS
            if is_large and self._limits.shows(evidence.stretched(gain)):
                reach = max(3 * evidence.standard_error, self._least_gain / 3)
                return Finding(_gain_within(gain_fit(self._scene, [path]), gain, reach), evidence.stretched(gain))
        return None

    def _best_named(self, findings: list[Finding]) -> Finding:
        found = max(findings, key=lambda finding: finding.share.explained)
        rivals = [one.hypothesis.detail for one in findings if one.share.explained > 0.9 * found.share.explained]
        found = replace(found, hypothesis=replace(found.hypothesis, detail=in_common(rivals)))
        own = self._direction(found.hypothesis.change)

        self._scene.watch()
        search, clock = Search(self._scene, self._gauge), Clock()
        for _ in search.steps(sources_for(self._scene), likeliest=[]):
            if clock.seconds() > SECONDS_TO_NAME:
                break
        nearest = min((trial.distance for trial in search.trials), default=0)
        for trial in (trial for trial in search.trials if trial.distance <= nearest * 1.002):
            direction = self._direction(trial.hypothesis.change)
            step = self._gauge.share(self._error - own, direction - own)
            share = self._gauge.share(self._error, direction)
            is_better = step.value - 0.5 > 3 * step.standard_error and share.explained > 1.2 * found.share.explained
            if is_better and self._limits.shows(share):
                return Finding(trial.hypothesis, share)
        return found


def _gain_within(fit: Fit, gain: float, reach: float) -> Hypothesis:
    digits = 1 - math.floor(math.log10(reach))
    words = f"{1 + gain:.{digits}f} ± {reach:.{digits}f}"
    return Hypothesis(fit.name, fit.sentence(words), fit.change(1 + gain), fit.rank, fit)


def _factors(truth: Tensor, entry: Entry, outputs: dict[str, Tensor], scene: Scene) -> dict[str, float]:
    """Finds a block's residual branches by what they do: its output is their sum with its input."""
    if not outputs or entry.first_tensor is None or entry.first_tensor.numel() != truth.numel():
        return {}
    terms = [shown(scene.tap, own.reshape(entry.first_tensor.shape)) for own in (entry.first_tensor, *outputs.values())]
    sample = slice(None, None, max(1, truth.numel() >> 12) | 1)
    basis = torch.stack([term.flatten()[sample] for term in terms], dim=1).double().nan_to_num(0, 0, 0)
    wanted = truth.flatten()[sample].double()
    factors = torch.linalg.lstsq(basis, wanted[:, None], driver="gelsd").solution[:, 0]
    rest = wanted - basis @ factors
    if not dot(rest, rest) <= 1e-8 * dot(wanted, wanted):
        return {}
    return {path: factor for path, factor in zip(outputs, factors[1:].tolist(), strict=True) if abs(factor) > 0.01}


def shares(session: Session, watcher: Watcher, memory: Memory, limits: Limits, port: Tensor, entry: Entry) -> Shares:
    try:
        return StageTests(Scene(session, watcher, port), entry, memory, limits).run()
    except Exception as error:  # The stage has met the contract, whatever becomes of a further test.
        note = f"`{entry.path}` could not be tested for faults below the floor ({type(error).__name__}: {error})"
        is_first, memory.has_failed = not memory.has_failed, True
        return Shares(notes=[note] if is_first else [], is_in_doubt=session.is_glance)
