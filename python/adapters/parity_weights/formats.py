"""How a tensor's values were rounded. `src/plan/weights.rs` reads these."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Float:
    dtype: str
    # Added before rounding, as Gemma's converter adds 1 to its norms.
    offset: float = 0.0
    kind: str = "float"


@dataclass(frozen=True)
class Fp8:
    mantissa_bits: int
    kind: str = "fp8"


@dataclass(frozen=True)
class Grid:
    # How many steps span a block's range.
    steps: int
    is_symmetric: bool
    # How many neighbouring values share a scale.
    block: int
    down_columns: bool = False
    kind: str = "grid"


Rounding = Float | Fp8 | Grid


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
