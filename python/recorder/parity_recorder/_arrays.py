"""numpy, torch and MLX arrays as safetensors stores them. Neither torch nor MLX is imported here."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_DTYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "complex64": "C64",
    # safetensors has no wider complex type.
    "complex128": "C64",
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
    if dtype not in _DTYPES:
        raise TypeError(f"an array of {dtype} cannot be recorded. Convert it to an integer, float or complex dtype.")
    if _is_from("torch", "Tensor", array):
        array, torch = array.detach().cpu().resolve_conj().resolve_neg(), sys.modules["torch"]
        # numpy has no bf16 or FP8, so their bits travel as integers.
        if dtype.startswith(("bfloat16", "float8")):
            array = array.view(torch.int16 if dtype == "bfloat16" else torch.uint8)
        array = array.numpy()
    elif _is_from("mlx.core", "array", array):
        array = np.array(array.view(sys.modules["mlx.core"].uint16) if dtype == "bfloat16" else array)
    if dtype == "complex128":
        array = array.astype(np.complex64)
    if array.dtype.byteorder == ">":
        array = array.byteswap()
    return Stored(_DTYPES[dtype], tuple(array.shape), array.tobytes())


def first_array(value: Any) -> Any:
    """A module's first output."""
    if is_array(value):
        return value
    members = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return next((array for array in map(first_array, members) if array is not None), None)
