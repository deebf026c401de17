"""Goes through a block as it would run, with loops, branches and globals. Whoever calls does the arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..errors import InputError
from ..link import Array
from . import kinds
from .ir import Block, Operation, Value
from .reading import Program

MOST_STEPS = 2_000_000

# A value is None if it comes from an operation that could not be run.
Known = Array | None
Evaluate = Callable[[Operation, list[Known]], Sequence[Known]]


@dataclass
class Walk:
    """It holds only the values that are still to be read."""

    evaluate: Evaluate
    state: dict[str, Known] = field(default_factory=dict)
    # Is shown each loop's and branch's predicate, and gives the one to follow.
    decide: Callable[[Known], Known] = lambda predicate: predicate
    # Is shown every value as it is made.
    watch: Callable[[Value, Known], None] = lambda value, array: None
    # Of the loops that it is in, from the outermost.
    rounds: list[int] = field(default_factory=list)
    _values: dict[Value, Known] = field(default_factory=dict)
    _steps: int = 0

    def calls(self, program: Program, inputs: Sequence[Known], count: int) -> list[Known]:
        """The results of several calls in a row, which share the program's globals."""
        self.state = dict(program.state)
        for initializer in program.initializers:
            self.run(initializer, [])
        return [result for _ in range(count) for result in self.run(program.body, inputs)]

    def run(self, block: Block, arguments: Sequence[Known]) -> list[Known]:
        self._define(block.arguments, arguments)
        for operation in block.operations:
            self._define(operation.results, self._step(operation, self._read(operation.inputs)))
            for value in block.last_uses[operation]:
                del self._values[value]
        return self._read(block.results)

    def _define(self, values: list[Value], arrays: Sequence[Known]) -> None:
        for value, array in zip(values, arrays, strict=True):
            self._values[value] = array
            self.watch(value, array)

    def _read(self, values: list[Value]) -> list[Known]:
        return [self._values[value] if value.constant is None else value.constant for value in values]

    def _count(self, operation: Operation) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise InputError(
                f"{operation.source}: the module runs over {MOST_STEPS} operations. Give its loops fewer rounds."
            )

    def _step(self, operation: Operation, inputs: list[Known]) -> Sequence[Known]:
        self._count(operation)
        if kinds.computes(operation):
            return self.evaluate(operation, inputs)
        if operation.name == kinds.LOOP:
            return self._loop(operation, inputs[: len(operation.operands)])
        if operation.name in kinds.BRANCHES:
            return self._branch(operation, inputs[0])
        if operation.name in kinds.LOADS:
            return [self.state.get(operation.attributes["global"])]
        if operation.name in kinds.STORES:
            self.state[operation.attributes["global"]] = inputs[0]
            return []
        return inputs[: len(operation.results)]

    def _loop(self, operation: Operation, carried: list[Known]) -> list[Known]:
        condition, body = operation.regions
        self.rounds.append(0)
        while goes_on := self.decide(self.run(condition, carried)[0]):
            carried = self.run(body, carried)
            self.rounds[-1] += 1
            self._count(operation)
        if goes_on is None:
            carried = [None for _ in self.run(body, carried)]
        self.rounds.pop()
        return carried

    def _branch(self, operation: Operation, predicate: Known) -> list[Known]:
        chosen, regions = self.decide(predicate), operation.regions
        if chosen is None:
            for region in regions:
                self.run(region, [])
            return [None] * len(operation.results)
        index = int(not chosen) if operation.name == "stablehlo.if" else int(chosen)
        return self.run(regions[index if 0 <= index < len(regions) else -1], [])
