"""A file's tensors, and how their values were rounded. `src/plan/weights.rs` reads the roundings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ROUNDOFFS = {"bf16": 2.0**-8, "f16": 2.0**-11, "f32": 2.0**-24}
# One expert of a stack, or else the whole tensor.
Index = int | EllipsisType


@dataclass(frozen=True)
class Float:
    dtype: str
    # Added before rounding, as Gemma's converter adds 1 to its norms.
    offset: float = 0.0
    kind: str = "float"


@dataclass(frozen=True)
class Fp8:
    mantissa_bits: int
    least_step: float
    kind: str = "fp8"


@dataclass(frozen=True)
class Grid:
    # How many steps span a block's range.
    steps: int
    is_symmetric: bool
    # How many neighbouring values share a scale.
    block: int
    down_columns: bool = False
    super_block: int = 0
    is_codebook: bool = False
    is_weighted: bool = False
    kind: str = "grid"


Rounding = Float | Fp8 | Grid


@dataclass(frozen=True)
class Decoded:
    values: Array
    # As in "Q4_0".
    format: str
    rounding: Rounding
    # Where it was gathered from several tensors: the other roundings, each with a mask of its values.
    others: dict[Rounding, Array] = field(default_factory=dict)
    # For each row, what the rounding of a multiplier that was folded into it has left.
    gains: Array | None = None

    def transposed(self) -> "Decoded":
        return replace(self, values=self.values.swapaxes(-1, -2), rounding=turned(self.rounding))


@dataclass(frozen=True, eq=False)
class FileTensor:
    stored_as: str
    shape: tuple[int, ...]
    decode: Callable[[Index], Decoded]
    # The checkpoint's tensor that its name stands for, or one for each expert of a stack.
    names: list[str] = field(default_factory=list)
    # What the runtime rounds the activations to, before it multiplies them by this weight.
    inputs: str | None = None
    # Whether it may well be no weight, as a graph's masks and tables are none.
    is_optional: bool = False


def turned(rounding: Rounding) -> Rounding:
    return replace(rounding, down_columns=not rounding.down_columns) if isinstance(rounding, Grid) else rounding


def coarseness(rounding: Rounding) -> float:
    """About its relative error."""
    if isinstance(rounding, Grid):
        return 1.5 / rounding.steps
    return 2.0 ** -(rounding.mantissa_bits + 2) if isinstance(rounding, Fp8) else ROUNDOFFS[rounding.dtype]


def narrowest_float(values: Array) -> Float:
    """A wide tensor may hold narrow values, since many converters pass through 16 bits."""
    wide = np.ascontiguousarray(values, dtype=np.float32).reshape(-1)
    if not (wide.view(np.uint32) & 0xFFFF).any():
        return Float("bf16")
    if values.dtype == np.float16:
        return Float("f16")
    with np.errstate(over="ignore"):
        fits = all(np.array_equal(part.astype(np.float16), part) for part in (wide[:256], wide))
    return Float("f16" if fits else "f32")
