"""Runs one operation at a time on the device. Each distinct one is a function of its own, so nothing is fused."""

import itertools
from concurrent.futures import Executor, Future

from ..errors import CannotRunError
from ..link import Array
from ..program import printing
from ..program.ir import Block, Operation, alone
from .compiler import CompileError, Compiler
from .runtime import Compiled, Runtime

_FUNCTIONS_IN_A_PROGRAM = 128

# By a function's text: its program and its name there, or why it has none.
Functions = dict[str, tuple[Compiled, str] | CannotRunError]


def _keeps_constants(operation: Operation) -> bool:
    """A compiler needs to see a reduction's first value and a padding's, and has no use for most others."""
    return bool(operation.regions) or operation.short_name == "pad" or operation.short_name.startswith("dynamic_")


def function_of(operation: Operation, inputs: list[Array]) -> tuple[Block, list[Array]]:
    """The operation as the device runs it, and the arguments of that."""
    keeps = _keeps_constants(operation)
    pairs = zip(operation.inputs, inputs, strict=True)
    return alone(operation, keeps), [array for value, array in pairs if not keeps or value.constant is None]


def _compile(compiler: Compiler, texts: list[str]) -> Functions:
    """Where some do not compile, the rest are compiled without them."""
    if not texts:
        return {}
    try:
        source = "".join(text.replace("@main", f"@f{at}", 1) for at, text in enumerate(texts))
        program = Compiled(compiler.compile(source))
    except CompileError as error:
        if len(texts) == 1:
            return {texts[0]: error}
        ends = list(itertools.accumulate(text.count("\n") for text in texts))
        blamed = {
            next((text for text, end in zip(texts, ends, strict=True) if line <= end), "") for line in error.lines
        }
        parts = [[text] for text in texts if text in blamed] or [texts[: len(texts) // 2]]
        parts.append([text for text in texts if not any(text in part for part in parts)])
        return {text: found for part in parts for text, found in _compile(compiler, part).items()}
    return {text: (program, f"f{at}") for at, text in enumerate(texts)}


class Operations:
    def __init__(self, operations: list[Operation], compiler: Compiler, runtime: Runtime, pool: Executor) -> None:
        self._runtime = runtime
        runnable = (each for each in operations if all(value.type.is_array for value in each.inputs + each.results))
        self._texts = {each: printing.function(alone(each, _keeps_constants(each))) for each in runnable}
        distinct = list(dict.fromkeys(self._texts.values()))
        self.distinct = len(distinct)
        self._batches: dict[str, Future[Functions]] = {}
        for start in range(0, len(distinct), _FUNCTIONS_IN_A_PROGRAM):
            batch = distinct[start : start + _FUNCTIONS_IN_A_PROGRAM]
            self._batches |= dict.fromkeys(batch, pool.submit(_compile, compiler, batch))

    def run(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        if operation not in self._texts:
            raise CannotRunError("its types cannot be passed to the device")
        text = self._texts[operation]
        found = self._batches[text].result()[text]
        if isinstance(found, CannotRunError):
            raise CannotRunError(str(found))
        return self._runtime.call(*found, function_of(operation, inputs)[1], operation.results)
