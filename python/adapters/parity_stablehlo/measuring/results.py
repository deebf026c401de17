"""The results of many operations that the device ran together, against XLA's run of the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..link import Array, Link
from ..program import kinds
from ..program.ir import Operation, Type, Value, widened
from ..program.reading import Program
from ..program.walk import Evaluate, Known, Walk
from ..reference import chains
from ..reference.allowance import Allowances
from ..reference.xla import Xla
from .comparison import Assessed, Comparison, assess, coarsest

# Where nothing is near a tie, one pair of disturbed runs is much like another.
_RUNS_WITHOUT_TIES = 4


@dataclass(frozen=True)
class Case:
    program: Program
    inputs: list[Array]
    calls: int = 1

    @property
    def results(self) -> list[Value]:
        return self.program.body.results * self.calls

    def run(self, evaluate: Evaluate) -> list[Known]:
        return Walk(evaluate).calls(self.program, self.inputs, self.calls)


class Expectation:
    """The truth of a case's results, and how far honest runs are from it."""

    def __init__(self, xla: Xla, limits: Allowances, case: Case, baselines: Sequence[Known] | None = None) -> None:
        self._xla, self._limits, self._case = xla, limits, case
        self._honest = [list(baselines or case.run(chains.where_possible(xla.as_written)))]
        self._disturbed: list[list[Known]] = []

    @cached_property
    def truths(self) -> list[Known]:
        return self._case.run(chains.where_possible(self._xla.in_f64))

    def add_honest(self, results: Sequence[Known]) -> None:
        """Those of a run whose every operation has passed."""
        self._honest.append(list(results))

    def _leading_to(self, result: Value) -> list[Operation]:
        blocks = [*self._case.program.initializers, self._case.program.body.needed_for([result])]
        return [operation for block in blocks for operation in kinds.computing(block)]

    def _limits_type(self, result: Value) -> Type:
        """The coarsest type that anything on the way to a result is rounded to."""
        rounding = (each for each in self._leading_to(result) if not kinds.is_exact(each) and not each.keeps_rounding)
        return coarsest([value.type for each in rounding for value in each.results] or [result.type])

    def _is_exact(self, result: Value) -> bool:
        return all(map(kinds.is_exact, self._leading_to(result)))

    def _compare(self, at: int, actual: Array) -> Comparison:
        result, truth = self._case.results[at], self.truths[at]
        assert truth is not None
        honest = [each for run in self._honest if (each := run[at]) is not None]
        others = [each for run in self._disturbed if (each := run[at]) is not None]
        if actual.shape != truth.shape:
            return Comparison.exact(actual, truth, result.type)
        if not result.type.is_float or self._is_exact(result):
            return self._discrete(actual, truth.astype(actual.dtype), honest, others, result.type)
        errors = [np.abs(widened(each) - truth) for each in honest]
        errors += [np.abs(each - truth) / self._limits.disturbance for each in others]
        noise = np.max([np.where(np.isfinite(error), error, 0) for error in errors], axis=0)
        comparison = Comparison.within(actual, truth, honest, noise, self._limits_type(result))
        is_void = actual.size and np.isnan(actual).all() and not comparison.actual.any()
        return replace(comparison, void="it is NaN on both sides, which proves nothing") if is_void else comparison

    def _discrete(
        self, actual: Array, truth: Array, honest: list[Array], disturbed: list[Array], type: Type
    ) -> Comparison:
        """An element may differ where an honest run, or a disturbed one, shows it to rest on a near-tie."""
        shown = np.any([each == actual for each in honest], axis=0)
        is_near_tie = np.any([each != truth for each in honest + disturbed], axis=0) & (not type.is_float)
        comparison = Comparison.exact(actual, np.where(shown | is_near_tie, actual, truth), type)
        excused = np.count_nonzero(is_near_tie & ~shown & (actual != truth))
        if excused > max(1, self._limits.most_near_ties * actual.size) and not comparison.errors().any():
            return replace(comparison, void=f"{excused} of its {actual.size} elements differ at near-ties")
        return comparison

    def judge(self, link: Link, at: int, actual: Array) -> Assessed:
        """A result that fails is tried again with more evidence of how far an honest run can be off."""
        operations = kinds.computing(self._case.program.body)
        runs = self._limits.disturbed_runs if any(map(kinds.decides, operations)) else _RUNS_WITHOUT_TIES
        while (assessed := assess(link, self._compare(at, actual))).fails:
            if len(self._disturbed) >= runs or self._is_exact(self._case.results[at]):
                break
            for _ in range(2):
                self._disturbed.append(self._case.run(chains.disturbed(self._xla, self._limits, len(self._disturbed))))
        return assessed
