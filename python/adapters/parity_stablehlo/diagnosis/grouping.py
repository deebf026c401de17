"""Finds the smallest group of operations that the device gets wrong together."""

from collections.abc import Callable
from dataclasses import replace

from ..link import Array
from ..measuring.bench import Bench, Trial
from ..measuring.results import Case
from ..program import kinds
from ..program.ir import Block, Operation, Value
from ..program.reading import Program
from ..program.walk import Known, Walk
from ..reference import chains


def _values_in(bench: Bench, case: Case, wanted: list[Value], occurrence: int) -> list[Array] | None:
    """What XLA, as written, gives each value the nth time that it is made, or else the last time."""
    seen: dict[Value, Known] = {}
    counts = dict.fromkeys(wanted, 0)

    def watch(value: Value, array: Known) -> None:
        if value in counts and counts[value] <= occurrence:
            seen[value] = array
            counts[value] += 1

    Walk(chains.where_possible(bench.xla.as_written), watch=watch).calls(case.program, case.inputs, case.calls)
    return chains.all_known([seen.get(value) for value in wanted])


def _cut(bench: Bench, case: Case, block: Block, operations: list[Operation], occurrence: int = 0) -> Case | None:
    """These operations of one of the case's blocks, as a function.

    It gives what the block gave, and what nothing in the group reads: reading any other value could undo a fusion.
    """
    group = [operation for operation in operations if operation.name not in kinds.LOADS | kinds.STORES]
    read = {value for operation in group for value in operation.inputs}
    given = set(block.results)
    results = [
        value
        for operation in group
        for value in operation.results
        if value in given or not read.intersection(operation.results)
    ]
    arguments = Block([], group, results).captures
    inputs = _values_in(bench, case, arguments, occurrence)
    return None if inputs is None else Case(Program(Block(arguments, group, results)), inputs)


class Grouping:
    def __init__(self, bench: Bench, has_time: Callable[[], bool]) -> None:
        self._bench, self._has_time = bench, has_time

    def _failing(self, case: Case | None) -> Trial | None:
        if case is None or not self._has_time():
            return None
        self._bench.say(f"trying {len(case.program.body.operations)} operations together")
        trial = self._bench.attempt(case)
        return trial if trial and trial.fails else None

    def smallest(self, case: Case) -> Trial | None:
        """None if the fault does not survive being cut out of its module."""
        body = case.program.body
        whole = (self._failing(_cut(self._bench, case, body, body.operations, call)) for call in range(case.calls))
        trial = next(filter(None, whole), None)
        while trial:
            trial = self._fewest(self._one_result(trial))
            if not (inner := self._inside(trial.case)):
                break
            trial = inner
        return trial

    def _one_result(self, trial: Trial) -> Trial:
        body = trial.case.program.body
        if len(body.results) == 1:
            return trial
        needed = body.needed_for([body.results[len(trial.results) - 1]])
        return self._failing(replace(trial.case, program=Program(needed))) or trial

    def _fewest(self, trial: Trial) -> Trial:
        """Delta debugging: leaves out a run of operations, and shorter runs once no long one can go."""
        length = len(trial.case.program.body.operations)
        while length > 1 and self._has_time():
            length = (min(length, len(trial.case.program.body.operations)) + 1) // 2
            end = len(trial.case.program.body.operations)
            while end > 0:
                body = trial.case.program.body
                rest = body.operations[: max(0, end - length)] + body.operations[end:]
                is_tried = rest and self._has_time()
                trial = (self._failing(_cut(self._bench, trial.case, body, rest)) if is_tried else None) or trial
                end -= length
        return trial

    def _inside(self, case: Case) -> Trial | None:
        """One round of a loop, or one branch, if that fails by itself."""
        controls = filter(kinds.is_control, case.program.body.operations)
        regions = [region for operation in controls for region in reversed(operation.regions) if region.operations]
        cuts = (_cut(self._bench, case, region, region.operations, at) for at in (0, 1) for region in regions)
        return next(filter(None, map(self._failing, cuts)), None)
