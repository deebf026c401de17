"""Loads and calls compiled programs in the worker, and starts it again if one of them kills it."""

import importlib.metadata
import itertools
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BrokenError, CannotRunError
from ..link import Array, Link
from ..program.ir import Value

_START = "import sys; sys.path.append(sys.argv[1]); from parity_stablehlo.device.worker import main; main()"
_QUOTED_CHARACTERS = 300
_numbers = itertools.count()

VERSION = importlib.metadata.version("iree-base-runtime")


@dataclass(frozen=True)
class Compiled:
    data: bytes
    number: int = field(default_factory=lambda: next(_numbers))


class Runtime:
    def __init__(self, device: str, threads: int) -> None:
        self.device = device
        self._command = [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2]), device, str(threads)]
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin
        assert self._process.stdout
        self._link = Link(self._process.stdout, self._process.stdin)
        self._loaded: set[int] = set()

    def _ask(self, kind: str, body: Any, arrays: list[Array]) -> list[Array]:
        try:
            answer = self._link.ask(kind, body, {str(at): array for at, array in enumerate(arrays)})
        except (EOFError, BrokenPipeError):
            code = self._process.wait()
            self._start()
            raise CannotRunError(
                f"IREE's runtime crashed ({f'signal {-code}' if code < 0 else f'exit {code}'})"
            ) from None
        if answer.kind == "no device":
            raise BrokenError(
                f"the device `{self.device}` is not available ({answer.body[:_QUOTED_CHARACTERS]}). "
                "Check its driver, or choose another --device."
            )
        if answer.kind == "failed":
            raise CannotRunError(f"IREE's runtime failed: {answer.body[:_QUOTED_CHARACTERS]}")
        return list(answer.tensors.values())

    def check_device(self) -> None:
        self._ask("unload", {"program": -1}, [])

    def call(self, program: Compiled, function: str, inputs: list[Array], results: list[Value]) -> list[Array]:
        """The results have the types of `results`, whatever the compiler has made of those."""
        if program.number not in self._loaded:
            self._ask("load", {"program": program.number}, [np.frombuffer(program.data, np.uint8)])
            self._loaded.add(program.number)
        arrays = self._ask("call", {"program": program.number, "function": function}, inputs)
        if len(arrays) != len(results):
            raise CannotRunError(f"it gives {len(arrays)} results, and the module {len(results)}")
        return [
            array.astype(value.type.dtype, copy=False) if value.type.is_array else array
            for array, value in zip(arrays, results, strict=True)
        ]

    def calls(
        self, data: bytes, function: str, inputs: list[Array], results: list[Value], count: int = 1
    ) -> list[Array]:
        """Several calls in a row of a program that is loaded for them alone, so that its globals are fresh."""
        program = Compiled(data)
        try:
            return [array for _ in range(count) for array in self.call(program, function, inputs, results)]
        finally:
            self._ask("unload", {"program": program.number}, [])
