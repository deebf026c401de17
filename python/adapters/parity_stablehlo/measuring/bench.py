"""Both sides together, for any part of a module."""

from dataclasses import dataclass

from ..device.compiler import Compiler
from ..device.runtime import Runtime
from ..errors import CannotRunError
from ..link import Array, Link
from ..program import kinds, printing
from ..program.ir import Operation
from ..reference.allowance import Allowances
from ..reference.xla import Xla
from . import comparison
from .comparison import Assessed, assess
from .results import Case, Expectation


@dataclass(frozen=True)
class Trial:
    """A case, with what the device made of it."""

    case: Case
    actuals: list[Array]
    # For each result, up to the first that fails.
    results: list[Assessed]

    @property
    def fails(self) -> bool:
        return self.results[-1].fails

    @property
    def passes(self) -> bool:
        return all(result.passes for result in self.results)


def only_operation(case: Case) -> Operation | None:
    body = case.program.body
    is_alone = len(body.operations) == 1 and body.results == body.operations[0].results
    return body.operations[0] if is_alone and kinds.computes(body.operations[0]) else None


def operands_in(case: Case, operation: Operation) -> list[Array]:
    given = dict(zip(case.program.body.arguments, case.inputs, strict=True))
    return [given[value] if value.constant is None else value.constant for value in operation.inputs]


@dataclass(frozen=True)
class Bench:
    link: Link
    compiler: Compiler
    runtime: Runtime
    xla: Xla
    limits: Allowances

    def say(self, activity: str) -> None:
        self.link.send("activity", activity)

    def on_device(self, case: Case) -> list[Array]:
        body = case.program.body
        return self.runtime.calls(self.compiler.compile(printing.function(body)), "main", case.inputs, body.results)

    def judge(self, case: Case, actuals: list[Array]) -> Trial:
        """`actuals` may be of another case, of which this one is a variant."""
        if operation := only_operation(case):
            compared = comparison.of_operation(self.xla, self.limits, operation, operands_in(case, operation), actuals)
            results = (assess(self.link, each) for each in compared)
        else:
            expectation = Expectation(self.xla, self.limits, case)
            if any(truth is None for truth in expectation.truths):
                raise CannotRunError("XLA cannot evaluate it")
            results = (expectation.judge(self.link, at, actual) for at, actual in enumerate(actuals))
        assessed = []
        for result in results:
            assessed.append(result)
            if result.fails:
                break
        return Trial(case, actuals, assessed)

    def attempt(self, case: Case) -> Trial | None:
        """None where either side cannot run it."""
        try:
            return self.judge(case, self.on_device(case)) if case.results else None
        except CannotRunError:
            return None
