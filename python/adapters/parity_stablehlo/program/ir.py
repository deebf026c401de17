"""Types, values, operations and blocks. Calls are inlined, and a constant is a value that has its data."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from ..link import Array

_NUMPY_NAMES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"f8{name}": f"float8_{name.lower()}" for name in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")},
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
DTYPES = {element: np.dtype(name) for element, name in _NUMPY_NAMES.items()}
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}
_TENSOR = re.compile(r"tensor<((?:(?:\d+|\?)x)*)(.+)>")
DYNAMIC = -1

DType = np.dtype[Any]


def is_float(dtype: DType) -> bool:
    """Complex numbers count."""
    return dtype.kind not in "biu"


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2 if is_float(dtype) else 0.0


def wide_dtype(dtype: DType) -> DType:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64) if is_float(dtype) else dtype


def widened(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype), copy=False)


def element_of(dtype: DType) -> str:
    return _ELEMENTS.get(dtype, dtype.name)


@dataclass(frozen=True)
class Type:
    # None where it is no tensor, and then `element` is the whole type.
    shape: tuple[int, ...] | None
    element: str

    @classmethod
    def parse(cls, text: str) -> "Type":
        found = _TENSOR.fullmatch(text)
        if not found:
            return cls(None, text)
        return cls(tuple(DYNAMIC if size == "?" else int(size) for size in found[1].split("x")[:-1]), found[2])

    @classmethod
    def of(cls, array: Array) -> "Type":
        return cls(array.shape, element_of(array.dtype))

    def __str__(self) -> str:
        return self.element if self.shape is None else f"tensor<{self.bare}>"

    @property
    def bare(self) -> str:
        """As IREE's tools write it: `2x3xf32`."""
        return "".join(f"{'?' if size == DYNAMIC else size}x" for size in self.dims) + self.element

    @property
    def dims(self) -> tuple[int, ...]:
        return self.shape or ()

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def dtype(self) -> DType:
        return DTYPES[self.element]

    @property
    def is_array(self) -> bool:
        return self.shape is not None and DYNAMIC not in self.shape and self.element in DTYPES

    @property
    def is_float(self) -> bool:
        return self.element in DTYPES and is_float(self.dtype)

    @property
    def roundoff(self) -> float:
        return roundoff(self.dtype) if self.is_float else 0.0

    def widened(self) -> "Type":
        return replace(self, element=element_of(wide_dtype(self.dtype))) if self.is_float else self


@dataclass(eq=False)
class Value:
    type: Type
    constant: Array | None = None


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value]
    # As MLIR prints them.
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list["Block"] = field(default_factory=list)
    # FILE:LINE
    source: str = ""
    # A conversion that is there to round, which the truth must then do too.
    keeps_rounding: bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def title(self) -> str:
        target = self.attributes.get("call_target_name", "").strip('"')
        return f"{self.name} @{target}" if target else self.name

    @cached_property
    def inputs(self) -> list[Value]:
        """Its operands, and then what its regions read from outside."""
        return self.operands + list(dict.fromkeys(value for region in self.regions for value in region.captures))

    def integers(self, attribute: str, key: str = "") -> list[int]:
        """The numbers of an attribute, or of one list in it."""
        text = self.attributes.get(attribute, "")
        pattern = rf"\b{key} = \[(.*?)\]" if key else r"^(?:array<\w+|dense<)?(.*?)(?: : .*)?$"
        found = re.search(pattern, text)
        return [int(number) for number in re.findall(r"-?\d+", found[1])] if found else []


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    operations: list[Operation]
    results: list[Value]
    terminator: str = "func.return"

    @cached_property
    def captures(self) -> list[Value]:
        own = {*self.arguments, *(value for operation in self.operations for value in operation.results)}
        used = [*(value for operation in self.operations for value in operation.inputs), *self.results]
        return list(dict.fromkeys(value for value in used if value not in own and value.constant is None))

    @cached_property
    def last_uses(self) -> dict[Operation, list[Value]]:
        """The block's own values that nothing needs after each operation."""
        last = {value: operation for operation in self.operations for value in operation.inputs + operation.results}
        kept = {*self.results, *self.captures}
        ended: dict[Operation, list[Value]] = {operation: [] for operation in self.operations}
        for value, operation in last.items():
            if value not in kept and value.constant is None:
                ended[operation].append(value)
        return ended

    def everything(self) -> Iterator[Operation]:
        """Those in regions too."""
        for operation in self.operations:
            yield operation
            for region in operation.regions:
                yield from region.everything()

    def needed_for(self, values: list[Value]) -> "Block":
        """Without the operations that these values do not depend on. A store is always needed."""
        needed, kept = set(values), []
        for operation in reversed(self.operations):
            if not operation.results or needed.intersection(operation.results):
                kept.append(operation)
                needed.update(operation.inputs)
        return replace(self, operations=kept[::-1], results=values)

    def mapped(self, change: Callable[[Value], Value], known: dict[Value, Value] | None = None) -> "Block":
        """A copy in which each value is what `change` makes of it."""
        copies = {} if known is None else known

        def copied(values: list[Value]) -> list[Value]:
            copies.update({value: change(value) for value in values if value not in copies})
            return [copies[value] for value in values]

        def copy(operation: Operation) -> Operation:
            regions = [region.mapped(change, copies) for region in operation.regions]
            operands, results = copied(operation.operands), copied(operation.results)
            return replace(operation, operands=operands, results=results, regions=regions)

        return Block(copied(self.arguments), list(map(copy, self.operations)), copied(self.results), self.terminator)


def alone(operation: Operation, keeps_constants: bool = False) -> Block:
    """A function of one operation, with an argument for each of its inputs. Constants may stay constants."""
    operands = [
        value if keeps_constants and value.constant is not None else Value(value.type) for value in operation.operands
    ]
    captured = operation.inputs[len(operands) :]
    arguments = [value for value in operands if value.constant is None] + captured
    return Block(arguments, [replace(operation, operands=operands)], operation.results)
