"""numpy, torch and MLX arrays as safetensors stores them. Neither torch nor MLX is imported here."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)
}


@dataclass
class Stored:
    dtype: str
    shape: tuple[int, ...]
    data: bytes


def _is_from(module: str, name: str, value: Any) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_from("torch", "Tensor", value) or _is_from("mlx.core", "array", value)


def store(value: Any) -> Stored:
    """A copy, so that a later write into the array does not change the trace."""
    array: Any = value if is_array(value) else np.asarray(value)
    dtype = array.dtype.name if isinstance(array, np.ndarray) else str(array.dtype).rpartition(".")[2]
    if dtype not in _DTYPES or dtype == "float8":
        raise TypeError(f"an array of {dtype} cannot be recorded. Convert it to an integer or float dtype.")
    if _is_from("torch", "Tensor", array):
        array = array.detach().cpu()
        # numpy has no bf16, so its bits travel as integers.
        array = (array.view(sys.modules["torch"].int16) if dtype == "bfloat16" else array).numpy()
    elif _is_from("mlx.core", "array", array):
        array = np.array(array.view(sys.modules["mlx.core"].uint16) if dtype == "bfloat16" else array)
    if array.dtype.byteorder == ">":
        array = array.byteswap()
    return Stored(_DTYPES[dtype], tuple(array.shape), array.tobytes())


def first_array(value: Any) -> Any:
    """A module's first output."""
    if is_array(value):
        return value
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return next((array for array in map(first_array, members) if array is not None), None)
