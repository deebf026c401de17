"""A model's module with dynamic shapes, as a port that makes one forward call at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from parity_live.frames import unpack
from parity_live.port import Facts, Port, StepFailedError

from . import checkpoint
from .device import runtime
from .device.compiler import CompileError, Compiler
from .errors import CannotRunError, InputError
from .link import Array
from .measuring.comparison import type_of
from .program import arguments, parsing
from .program.ir import DYNAMIC
from .program.reading import Module

_NARROW = ("bf16", "f16")
_SAMPLE_TOKENS = 8


class LiveModule:
    def __init__(self, job: dict[str, Any]) -> None:
        folder = Path(job["folder"])
        source = (folder / "module").read_bytes()
        module = self._module = Module(job["path"], parsing.parse(job["path"], source), job["entry"], source)
        places = checkpoint.token_arguments(module.arguments)
        self._dims = module.arguments[places["input_ids"]].type.dims if "input_ids" in places else ()
        if self._dims[-1:] != (DYNAMIC,):
            raise InputError("it takes no ids of a dynamic length. Export it with one, or use `parity run`.")
        if self._dims[:-1] not in ((), (1,), (DYNAMIC,)):
            raise InputError(
                f"it takes only batches of {self._dims[0]}. Export it with a batch of 1, or a dynamic one."
            )
        weights = checkpoint.Weights(unpack((folder / "weights").read_bytes()))
        sample = checkpoint.fed(module.arguments, {"input_ids": np.zeros((1, _SAMPLE_TOKENS), np.int64)})
        self._inputs = {
            f"arg{at}": array for at, array in enumerate(arguments.bind(module.arguments, sample, weights.for_argument))
        }
        program = module.fixed_by(list(self._inputs.values())).program()
        if program.keeps_state:
            raise InputError("it keeps state between calls, and a hunt knows no way to clear that. Use `parity run`.")
        self._results, self._widths = program.body.results, weights.widths()
        self._folder, self._compiler = folder, Compiler(job["compiler"], tuple(job["flags"]), job["threads"])
        self._programs: dict[str, runtime.Compiled] = {}
        changes = []
        try:
            self._compiled("program", lambda: module.text() if parsing.is_portable(source) else source)
        except CompileError as error:
            changes.append(f"it is compiled anew for each shape. With its dynamic ones, {error}")
        self._runtime = runtime.Runtime(job["device"], job["threads"])
        self._runtime.check_device()

        without = ["decode", "pictures", *["batches"] * (self._dims[:-1] != (DYNAMIC,))]
        without += ["padding"] * ("attention_mask" not in places)
        element = type_of(program).element
        facts = Facts({"iree": runtime.VERSION}, changes, element if element in _NARROW else "f32", without=without)
        self.port = Port(self._step, facts)

    def _compiled(self, name: str, source: Callable[[], bytes | str]) -> runtime.Compiled:
        """Its file is the user's own `.vmfb`, or else saves a restarted port from compiling again."""
        if name not in self._programs:
            if not (file := self._folder / name).exists():
                file.write_bytes(self._compiler.compile(source()))
            self._programs[name] = runtime.Compiled(file.read_bytes())
        return self._programs[name]

    def _call(self, inputs: list[Array], shape: tuple[int, ...]) -> list[Array]:
        if dynamic := self._programs.get("program"):
            return self._runtime.call(dynamic, self._module.entry, inputs, self._results)
        static = self._compiled("x".join(map(str, shape)), lambda: self._module.fixed_by(inputs).text())
        return self._runtime.call(static, "main", inputs, self._results)

    def _step(self, call: dict[str, Array], _: None) -> tuple[dict[str, Array], None]:
        inputs = self._inputs | checkpoint.fed(self._module.arguments, call)
        try:
            output = self._call(list(inputs.values()), call["input_ids"].shape)[0]
        except CannotRunError as error:
            raise StepFailedError(f"stopped: {error}") from None
        return {checkpoint.output_name(output, self._widths): output[None] if len(self._dims) == 1 else output}, None
