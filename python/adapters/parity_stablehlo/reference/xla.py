"""Evaluates one operation at a time, as written or in f64. Each distinct one is compiled once."""

import importlib.metadata
import re
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.backend import get_backend
from jaxlib import xla_client

from ..errors import CannotRunError
from ..link import Array
from ..program import kinds, printing
from ..program.ir import Operation, Value, alone, widened
from . import linalg

VERSION = importlib.metadata.version("jaxlib")
# Any other custom call runs code that the module does not hold.
_KNOWN_CALLS = re.compile(r'"mhlo\.\w+"')
_LEFT_TO_THE_COMPILER = {"rng", "rng_bit_generator"}
_QUOTED_CHARACTERS = 200
# Below this many elements, optimising takes longer than it saves.
_LARGE = 1 << 20

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)


def _wide_value(value: Value) -> Value:
    return Value(value.type.widened(), None if value.constant is None else widened(value.constant))


def _check(operation: Operation) -> None:
    if operation.name == "stablehlo.custom_call" and not _KNOWN_CALLS.fullmatch(
        operation.attributes["call_target_name"]
    ):
        raise CannotRunError("a custom call has no meaning that XLA knows")
    if operation.short_name in _LEFT_TO_THE_COMPILER:
        raise CannotRunError("StableHLO leaves its values to the compiler")
    if operation.short_name in ("constant", "unfoldable_constant"):
        raise CannotRunError("its data is not in the module, or is of a type that parity does not read")
    if not operation.name.startswith(("stablehlo.", "chlo.", "mhlo.")):
        raise CannotRunError("it is not StableHLO")
    for value in operation.inputs + operation.results:
        if not value.type.is_array:
            raise CannotRunError(f"parity holds no values of the type {value.type}")


class Xla:
    def __init__(self) -> None:
        self._backend = get_backend()
        self._devices = xla_client.DeviceList(tuple(self._backend.local_devices()[:1]))
        self._by_text: dict[str, Any] = {}
        self._by_operation: WeakKeyDictionary[Operation, dict[bool, Any]] = WeakKeyDictionary()

    def as_written(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        """Wider inputs are rounded to the operation's types first."""
        if linalg.knows(operation):
            wide = linalg.evaluate(operation, [widened(array) for array in inputs])
            return [wide.astype(operation.results[0].type.dtype)]
        executable = self._executable(operation, False)
        pairs = zip(operation.inputs, inputs, strict=True)
        return self._run(executable, [array.astype(value.type.dtype, copy=False) for value, array in pairs])

    def in_f64(self, operation: Operation, inputs: list[Array]) -> list[Array]:
        if linalg.knows(operation):
            return [linalg.evaluate(operation, [widened(array) for array in inputs])]
        if operation.keeps_rounding or kinds.reads_bits(operation):
            return [widened(array) for array in self.as_written(operation, inputs)]
        if operation.name == "stablehlo.convert" and operation.results[0].type.is_float:
            wide = operation.results[0].type.widened().dtype
            if wide.kind == "c" or inputs[0].dtype.kind != "c":
                return [inputs[0].astype(wide, copy=False)]
        return self._run(self._executable(operation, True), [widened(array) for array in inputs])

    def _run(self, executable: Any, inputs: list[Array]) -> list[Array]:
        try:
            return [np.asarray(array) for array in executable.execute(jax.device_put(inputs))]
        except jax.errors.JaxRuntimeError as error:
            raise CannotRunError(f"XLA failed: {str(error).splitlines()[0][:_QUOTED_CHARACTERS]}") from None

    def _executable(self, operation: Operation, is_wide: bool) -> Any:
        known = self._by_operation.setdefault(operation, {})
        if is_wide not in known:
            _check(operation)
            block = alone(operation)
            if is_wide:
                exact = {name: value for name, value in operation.attributes.items() if name != "algorithm"}
                block = alone(replace(operation, attributes=exact)).mapped(_wide_value)
            text = printing.function(block)
            if text not in self._by_text:
                self._by_text[text] = self._compile(
                    text, max(value.type.size for value in block.arguments + block.results)
                )
            known[is_wide] = self._by_text[text]
        if isinstance(known[is_wide], str):
            raise CannotRunError(known[is_wide])
        return known[is_wide]

    def _compile(self, text: str, size: int) -> Any:
        """Gives the reason in place of an executable that cannot be made."""
        options = xla_client.CompileOptions()
        options.env_option_overrides = [
            ("xla_allow_excess_precision", False),
            ("xla_backend_optimization_level", int(size >= _LARGE)),
            ("xla_cpu_use_fusion_emitters", False),
            ("xla_cpu_parallel_codegen_split_count", 1),
        ]
        try:
            return self._backend.compile_and_load(text, self._devices, options)
        except jax.errors.JaxRuntimeError as error:
            return f"XLA cannot compile it: {str(error).splitlines()[0][:_QUOTED_CHARACTERS]}"
