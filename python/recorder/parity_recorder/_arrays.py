"""numpy, torch, MLX and JAX arrays as safetensors stores them. Only numpy is imported here."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_DTYPES = {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)} | {
    "bool": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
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
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: Any) -> bool:
    classes = [("numpy", "ndarray"), ("torch", "Tensor"), ("mlx.core", "array"), ("jax", "Array")]
    return any(_is_from(module, name, value) for module, name in classes)


def is_traced(value: Any) -> bool:
    """Under `jax.jit` or `lax.scan`, an array has no values yet."""
    return _is_from("jax.core", "Tracer", value)


def dtype_name(dtype: Any) -> str:
    """numpy's name for any of the four libraries' dtypes."""
    return str(getattr(dtype, "name", None) or getattr(dtype, "__name__", dtype)).rpartition(".")[2]


def _to_numpy(array: Any, dtype: str) -> Any:
    # numpy has neither bf16 nor FP8, so their bits travel as integers.
    carrier = "int16" if dtype == "bfloat16" else "uint8" if dtype.startswith("float8") else None
    if _is_from("torch", "Tensor", array):
        array = array.detach().cpu().resolve_conj().resolve_neg()
        return (array.view(getattr(sys.modules["torch"], carrier)) if carrier else array).numpy()
    if _is_from("mlx.core", "array", array):
        return np.array(array.view(getattr(sys.modules["mlx.core"], carrier)) if carrier else array)
    return np.asarray(array)


def store(value: Any) -> Stored:
    """A copy, so that a later write into the array does not change the trace."""
    array: Any = value if is_array(value) else np.asarray(value)
    dtype = dtype_name(array.dtype)
    if dtype not in _DTYPES:
        raise TypeError(f"an array of {dtype} cannot be recorded. Convert it to an integer, float or complex dtype.")
    array = _to_numpy(array, dtype)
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
