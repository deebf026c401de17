"""A module's stages: each operation from the device's own operands, and then the untouched module's results."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from ..device.compiler import CompileError
from ..device.operations import Operations, function_of
from ..errors import BrokenError, CannotRunError, InputError
from ..link import Array
from ..program import kinds, printing
from ..program.ir import Block, Operation, Type, Value
from ..program.reading import Program
from ..program.walk import Known, Walk
from ..reference import chains
from . import comparison
from .bench import Bench
from .comparison import Comparison, assess
from .results import Case, Expectation

# Types that some targets lack, and the one that every target has in their place.
_STAND_INS = {"bf16": "f32", "f16": "f32", "f64": "f32", "i64": "i32", "ui64": "ui32"}


@dataclass(frozen=True)
class Subject:
    """The module as the user gave it."""

    case: Case
    path: str
    entry: str
    source: bytes
    # Where it has dynamic shapes: its `main` with those of the inputs.
    static_source: str | None
    # The path and the contents of the `.vmfb` beside it.
    compiled: tuple[str, bytes] | None


@dataclass(frozen=True)
class Suspect:
    """What a stage that has just been handed over would have to answer for."""

    case: Case
    # Of a result: the program that gave it.
    is_result: bool = False
    is_shipped: bool = False


# Is given a stage's name, place and tensors, and says whether it failed.
HandOver = Callable[[dict[str, str | None], Comparison, Suspect], bool]
Skip = Callable[[str, str], None]


class Stages:
    def __init__(self, bench: Bench, subject: Subject) -> None:
        self._bench, self._subject, case = bench, subject, subject.case
        blocks = [*case.program.initializers, case.program.body]
        everything = [operation for block in blocks for operation in kinds.computing(block)]
        everything = [operation for operation in everything if not kinds.declares_layout(operation)]
        pool = ThreadPoolExecutor(bench.compiler.threads)
        self._untouched: Future[bytes] = pool.submit(bench.compiler.compile, subject.source)
        self._device = Operations(everything, bench.compiler, bench.runtime, pool)
        bench.runtime.check_device()

        bench.say("running the module on XLA")
        # How often each operation is still to run, and the way that the loops and branches went.
        self._remaining: Counter[Operation] = Counter()
        self._decisions: list[Known] = []
        self._expectation = Expectation(bench.xla, bench.limits, case, self._find_the_way())
        self._names = {
            each: f"op.{at}.{each.short_name}" for at, each in enumerate(everything) if each in self._remaining
        }
        self.unreached = [each for each in everything if each not in self._remaining]
        self._open = {name for operation in self._names for name in self._names_of(operation)}
        # The first operation that could not be run.
        self._blocker = ""
        self._has_failed = False
        self._tied: set[Operation] = set()

        bench.say(f"compiling the module, and its {self._device.distinct} distinct operations")
        self._results = {"result": self._run_untouched()}
        if subject.compiled:
            self._results["vmfb"] = self._run_compiled(subject.compiled[1], subject.entry, subject.compiled[0])

    def _find_the_way(self) -> list[Known]:
        as_written, case = chains.where_possible(self._bench.xla.as_written), self._subject.case

        def evaluate(operation: Operation, inputs: list[Known]) -> Sequence[Known]:
            self._remaining[operation] += 1
            return as_written(operation, inputs)

        def decide(predicate: Known) -> Known:
            self._decisions.append(predicate)
            return predicate

        return Walk(evaluate, decide=decide).calls(case.program, case.inputs, case.calls)

    def _run_compiled(self, data: bytes, entry: str, what: str) -> list[Array] | str:
        """Gives the reason in place of results that there are none of."""
        case = self._subject.case
        try:
            return self._bench.runtime.calls(data, entry, case.inputs, case.program.body.results, case.calls)
        except CannotRunError as error:
            return f"{what} does not run on {self._bench.runtime.device}. {error}"

    def _run_untouched(self) -> list[Array] | str:
        try:
            return self._run_compiled(self._untouched.result(), self._subject.entry, "the module")
        except CompileError as error:
            with suppress(CompileError):
                if static := self._subject.static_source:
                    program = self._bench.compiler.compile(static)
                    self._bench.link.send("note", f"the module ran with static shapes. With its dynamic ones, {error}")
                    return self._run_compiled(program, "main", "the module")
            self._refuse_flags_and_types()
            return f"the module does not compile. {error}"

    def _compiles(self, block: Block) -> bool:
        try:
            return bool(self._bench.compiler.compile(printing.function(block)))
        except CompileError:
            return False

    def _refuse_flags_and_types(self) -> None:
        """The two reasons for a failed compile that are no operation's fault."""
        value, body = Value(Type((1,), "f32")), self._subject.case.program.body
        negation = Operation("stablehlo.negate", [value], [Value(value.type)])
        try:
            self._bench.compiler.compile(printing.function(Block([value], [negation], negation.results)))
        except CompileError as error:
            raise BrokenError(f"{error}. Check any --iree-flag.") from None
        present = {value.type.element for each in body.everything() for value in each.operands + each.results}
        for element in sorted(present & _STAND_INS.keys()):

            def replaced(value: Value, element: str = element) -> Value:
                type = Type(value.type.shape, _STAND_INS[element]) if value.type.element == element else value.type
                return Value(type, None if value.constant is None else value.constant.astype(type.dtype))

            if self._compiles(body.mapped(replaced)) and not self._compiles(body):
                raise InputError(
                    f"IREE cannot compile this module's {element} for {self._bench.runtime.device}, and can with "
                    f"{_STAND_INS[element]} in its place. Export it in that, or choose another --device."
                )

    def _names_of(self, operation: Operation) -> list[str]:
        name = self._names[operation]
        return [name, *(f"{name}:{at}" for at in range(1, len(operation.results)))]

    def _result_names(self, kind: str) -> list[str]:
        case = self._subject.case
        steps = ["", *(f"step.{call}." for call in range(1, case.calls))]
        return [f"{step}{kind}.{at}" for step in steps for at in range(len(case.program.body.results))]

    def names(self) -> list[str]:
        of_operations = [name for operation in self._names for name in self._names_of(operation)]
        return of_operations + [name for kind in self._results for name in self._result_names(kind)]

    def run(self, hand_over: HandOver, skip: Skip) -> None:
        # The device follows XLA's way through loops and branches, which is the way that was planned.
        # Its own predicates are stages like any other.
        decisions, case = iter(self._decisions), self._subject.case
        walk: Walk = Walk(
            lambda each, given: self._step(each, given, walk.rounds, hand_over, skip), decide=lambda _: next(decisions)
        )
        stepwise = walk.calls(case.program, case.inputs, case.calls)
        if not self._has_failed:
            self._expectation.add_honest(stepwise)
        for kind, results in self._results.items():
            for at, name in enumerate(self._result_names(kind)):
                self._hand_over_result(kind, at, name, results, hand_over, skip)

    def _hand_over_result(
        self, kind: str, at: int, name: str, results: list[Array] | str, hand_over: HandOver, skip: Skip
    ) -> None:
        subject, is_shipped = self._subject, kind == "vmfb"
        if isinstance(results, str):
            return skip(name, results)
        if self._expectation.truths[at] is None:
            return skip(name, self._why_unknown())
        compared = self._expectation.judge(self._bench.link, at, results[at]).comparison
        if compared.void:
            return skip(name, compared.void)
        title = (
            f"a result of {subject.compiled[0]}" if is_shipped and subject.compiled else "a result of the whole module"
        )
        hand_over({"name": name, "title": title}, compared, Suspect(subject.case, True, is_shipped))
        return None

    def _why_unknown(self) -> str:
        return f"it depends on {self._blocker or 'a global whose value is not in the module'}"

    def reaches_the_results(self) -> bool | None:
        """Whether the untouched module's results are wrong. None where they cannot be judged."""
        results = self._results["result"]
        if isinstance(results, str) or any(truth is None for truth in self._expectation.truths):
            return None
        return any(self._expectation.judge(self._bench.link, at, actual).fails for at, actual in enumerate(results))

    def _step(
        self, operation: Operation, given: list[Known], rounds: list[int], hand_over: HandOver, skip: Skip
    ) -> Sequence[Known]:
        if kinds.declares_layout(operation):
            return chains.where_possible(self._bench.xla.as_written)(operation, given)
        bench, inputs, names = self._bench, chains.all_known(given), self._names_of(operation)
        place = f"{operation.title} at {operation.source}"
        self._remaining[operation] -= 1

        def leave(reason: str) -> None:
            for name in (name for name in names if name in self._open):
                self._open.remove(name)
                skip(name, reason)

        if inputs is None:
            leave(self._why_unknown())
            return [None] * len(operation.results)
        actuals = None
        try:
            actuals = self._device.run(operation, inputs)
            compared = comparison.of_operation(bench.xla, bench.limits, operation, inputs, actuals)
        except CannotRunError as error:
            # What follows can still be judged, from the results of whichever side has some.
            try:
                stand_ins: Sequence[Known] = bench.xla.as_written(operation, inputs)
                leave(f"{place} cannot be run alone: {error}")
            except CannotRunError as unknown:
                stand_ins = [None] * len(operation.results)
                leave(f"{place} cannot be evaluated: {unknown}")
                self._blocker = self._blocker or f"{names[0]}, which cannot be evaluated"
            return actuals or stand_ins

        if not compared:
            leave(f"{place} has no result to compare")
        if any(each.is_tied for each in compared) and operation not in self._tied:
            self._tied.add(operation)
            bench.link.send("note", f"{place} puts equal keys in another order than XLA, which counts as a near-tie")
        title = place + (f", in round {'.'.join(map(str, rounds))} of its loop" if rounds else "")
        for name, each in zip(names, compared, strict=False):
            # In a loop every round is judged, and the stage is the first that does not pass, or else the last.
            if name in self._open and not (self._remaining[operation] and assess(bench.link, each).passes):
                self._open.remove(name)
                block, arguments = function_of(operation, inputs)
                stage: dict[str, str | None] = {
                    "name": name,
                    "operation": operation.name,
                    "source": operation.source,
                    "title": title,
                }
                self._has_failed |= hand_over(stage, each, Suspect(Case(Program(block), arguments)))
        return actuals
