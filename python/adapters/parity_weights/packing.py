"""Unpacks a quantised matrix from the tensors that a safetensors file keeps for its module."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .formats import ROUNDOFFS, Array, Decoded, Fp8, Grid, Index
from .stored import FP8_MANTISSA_BITS, Stored, fp8_table

# By what follows the module's name.
Parts = dict[str, Stored]

# AWQ packs each eight columns in this order.
_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP8_LEAST_STEPS = {3: 2.0**-9, 2: 2.0**-16}
# A codebook is held to the even grid that has about its error.
MXFP4, NVFP4 = Grid(10, True, 32, is_codebook=True), Grid(12, True, 16, is_codebook=True)
BITSANDBYTES_STEPS = {"nf4": 16, "fp4": 12}


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, ...]
    unpack: Callable[[Parts], Decoded]
    # The parts that it reads.
    parts: Parts

    def decode(self, index: Index) -> Decoded:
        return self.unpack({name: part[index] for name, part in self.parts.items()})


def unpack(words: Array, bits: int) -> Array:
    """The codes along the last axis, lowest bits first."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    stream = stream[..., : stream.shape[-1] // bits * bits]
    codes = np.packbits(stream.reshape(*words.shape[:-1], -1, bits), axis=-1, bitorder="little")
    return codes[..., 0].astype(np.float32)


def _times(values: Array, scales: Array) -> Array:
    """One scale for each block of a row."""
    return (values.reshape(*scales.shape, -1) * scales[..., None].astype(np.float32)).reshape(values.shape)


def _powers_of_two(exponents: Array) -> Array:
    return np.exp2(exponents.astype(np.float32) - 127)


def _fp4(codes: Array, scales: Array, factor: Any) -> Decoded:
    """The size of a block tells MXFP4, whose scales are powers of two, from NVFP4, whose scales are FP8."""
    values = _FP4[unpack(codes, 4).astype(np.uint8)]
    if values.shape[-1] == scales.shape[-1] * MXFP4.block:
        return Decoded(_times(values, _powers_of_two(scales)), "MXFP4", MXFP4)
    return Decoded(_times(values, fp8_table(3)[scales] * factor), "NVFP4", NVFP4)


def _mlx(width: int, parts: Parts) -> Decoded:
    words, scales = parts["weight"].raw, parts["scales"]
    bits = words.shape[-1] * 32 // width
    if "biases" in parts:
        block = width // scales.shape[-1]
        values = _times(unpack(words, bits), scales.values()) + parts["biases"].values().repeat(block, axis=-1)
        # The scale is rounded after the codes are chosen, which at 8 bits adds about as much error again.
        steps = 1 / math.hypot(1 / (2**bits - 1), ROUNDOFFS.get(scales.dtype.lower(), 0))
        return Decoded(values, f"MLX {bits}-bit", Grid(round(steps), False, block))
    if bits == 8:
        factors = _powers_of_two(scales.raw)
        values = _times(fp8_table(3)[np.ascontiguousarray(words).view(np.uint8)], factors)
        return Decoded(values, "MXFP8", Fp8(3, float(factors.max()) * _FP8_LEAST_STEPS[3]))
    # MLX keeps the tensor's largest value, which the largest scale times the largest code must reach.
    peak = parts["global_scale"].values()[..., None, None] if "global_scale" in parts else 448 * 6
    return _fp4(words, scales.raw, peak / (448 * 6))


def _gptq_or_awq(zero_offset: int, parts: Parts) -> Decoded:
    packed, scales = parts["qweight"].raw, parts["scales"].values().astype(np.float32)
    bits = parts["qzeros"].shape[1] * 32 // scales.shape[1]
    zeros = unpack(parts["qzeros"].raw, bits)
    is_awq = packed.shape[1] != scales.shape[1]
    if is_awq:
        codes, zeros = (
            part.reshape(len(part), -1, 8)[..., _AWQ_ORDER].reshape(len(part), -1)
            for part in (unpack(packed, bits), zeros)
        )
    else:
        codes, zeros = unpack(packed.T, bits).T, (zeros + zero_offset) % 2**bits
    block = -(-len(codes) // len(scales))
    groups = parts["g_idx"].raw if "g_idx" in parts else np.arange(len(codes)) // block
    # Where columns are grouped in another order, a value's neighbours say nothing of its step.
    span = len(codes) if (np.diff(groups) < 0).any() else block
    grid = Grid(2**bits - 1, bool((zeros == zeros.flat[0]).all()), span)
    return Decoded(((codes - zeros[groups]) * scales[groups]).T, f"{'AWQ' if is_awq else 'GPTQ'} {bits}-bit", grid)


def _spread(scale: Array, shape: tuple[int, ...]) -> tuple[Array, int]:
    """A scale for the tensor, for each row or for each block, given for each value. Also a block's length."""
    scale = scale.reshape(len(np.atleast_1d(scale)), -1).astype(np.float32)
    # Where blocks do not divide a side, theirs is a power of two and the last is cut short.
    sides = [
        size // count if size % count == 0 else 1 << (size // count).bit_length()
        for size, count in zip(shape, scale.shape, strict=True)
    ]
    spread = scale[np.arange(shape[0]) // sides[0]][:, np.arange(shape[1]) // sides[1]]
    return spread, math.prod(shape) if scale.size == 1 else sides[1]


def _scaled(parts: Parts) -> Decoded:
    """FP8 or int8."""
    weight, stored = parts["weight"], parts.get("weight_scale") or parts["weight_scale_inv"]
    scale, block = _spread(
        _powers_of_two(stored.raw) if stored.dtype in ("U8", "F8_E8M0") else stored.values(), weight.shape
    )
    if bits := FP8_MANTISSA_BITS.get(weight.dtype):
        return Decoded(weight.values() * scale, weight.dtype, Fp8(bits, float(scale.max()) * _FP8_LEAST_STEPS[bits]))
    zero = (
        _spread(parts["weight_zero_point"].values(), weight.shape)[0] if "weight_zero_point" in parts else np.zeros(1)
    )
    # compressed-tensors also keeps 4-bit codes in a byte each.
    steps = 15 if -8 <= weight.raw.min() <= weight.raw.max() <= 7 else 254
    return Decoded((weight.raw - zero) * scale, weight.dtype, Grid(steps, not zero.any(), block))


def _compressed_integers(parts: Parts) -> Decoded:
    rows, width = map(int, parts["weight_shape"].raw)
    bits = parts["weight_packed"].shape[1] * 32 // width
    scale, block = _spread(parts["weight_scale"].values(), (rows, width))
    zero = np.full(1, 2 ** (bits - 1))
    if stored := parts.get("weight_zero_point"):
        zeros = unpack(stored.raw.T, bits).T[:rows] if stored.dtype == "I32" else stored.raw + zero
        zero = _spread(zeros, (rows, width))[0]
    if "weight_g_idx" in parts:
        columns = parts["weight_g_idx"].raw * block
        scale, zero, block = scale[:, columns], zero[:, columns] if zero.ndim == 2 else zero, width
    values = (unpack(parts["weight_packed"].raw, bits)[:, :width] - zero) * scale
    return Decoded(values, f"compressed-tensors {bits}-bit", Grid(2**bits - 1, bool(np.ptp(zero) == 0), block))


def _fp4_in_bytes(parts: Parts) -> Decoded:
    """compressed-tensors divides by the tensor's scale, and ModelOpt multiplies."""
    factor = parts["weight_scale_2"].values() if "weight_scale_2" in parts else 1.0
    factor = 1 / parts["weight_global_scale"].values() if "weight_global_scale" in parts else factor
    return _fp4((parts.get("weight_packed") or parts["weight"]).raw, parts["weight_scale"].raw, factor)


def from_codebook(packed: Array, codebook: Array, peaks: Array, shape: tuple[int, ...], block: int) -> Array:
    """As bitsandbytes packs: the first code of a byte is its high half, and blocks run on from row to row."""
    pairs, size = np.ascontiguousarray(packed).view(np.uint8).reshape(-1, 1), math.prod(shape)
    codes = np.concatenate([pairs >> 4, pairs & 15], axis=1).reshape(-1)[:size]
    return (codebook[codes] * peaks.reshape(-1).astype(np.float32).repeat(block)[:size]).reshape(shape)


def _bitsandbytes_4bit(state: dict[str, Any], parts: Parts) -> Decoded:
    peaks, block, shared = parts["weight.absmax"].values(), state["blocksize"], state.get("nested_blocksize", 0)
    if shared:
        outer = parts["weight.nested_absmax"].values().repeat(shared)[: len(peaks)]
        peaks = parts["weight.nested_quant_map"].values()[peaks] * outer + state["nested_offset"]
    values = from_codebook(parts["weight"].raw, parts["weight.quant_map"].values(), peaks, state["shape"], block)
    grid = Grid(BITSANDBYTES_STEPS[state["quant_type"]], True, block, super_block=shared * block, is_codebook=True)
    return Decoded(values, f"bitsandbytes {state['quant_type']}", grid)


def _bitsandbytes_8bit(parts: Parts) -> Decoded:
    codes = parts["weight"].raw
    values = codes * (parts["SCB"].values()[:, None] / 127)
    return Decoded(values, "bitsandbytes int8", Grid(254, True, codes.shape[1]))


def packed(parts: Parts, width: Callable[[], int | None], gptq_zero_offset: int) -> Packed | None:
    """`None` where the module is in no format that parity knows. `width` gives the length of an MLX matrix's rows."""

    def of(shape: tuple[int, ...], read: Callable[[Parts], Decoded], *names: str) -> Packed:
        return Packed(shape, read, {name: parts[name] for name in names if name in parts})

    weight, has = parts.get("weight_packed") or parts.get("weight"), parts.keys()
    if has >= {"qweight", "scales", "qzeros"}:
        (rows, columns), outputs = parts["qweight"].shape, parts["scales"].shape[1]
        inputs = rows if columns != outputs else rows * outputs // parts["qzeros"].shape[1]
        return of((outputs, inputs), partial(_gptq_or_awq, gptq_zero_offset), "qweight", "scales", "qzeros", "g_idx")
    if weight is None:
        return None
    if states := [name for name in parts if name.startswith("weight.quant_state.bitsandbytes")]:
        state = json.loads(parts[states[0]].raw.tobytes())
        tables = (f"weight.{nested}{table}" for nested in ("", "nested_") for table in ("absmax", "quant_map"))
        return of(tuple(state["shape"]), partial(_bitsandbytes_4bit, state), "weight", states[0], *tables)
    if "SCB" in has and weight.dtype == "I8":
        return of(weight.shape, _bitsandbytes_8bit, "weight", "SCB", "weight_format")
    if "scales" in has and weight.dtype == "U32" and (columns := width() or 0):
        return of((*weight.shape[:-1], columns), partial(_mlx, columns), "weight", "scales", "biases", "global_scale")
    if has >= {"weight_packed", "weight_shape", "weight_scale"} and weight.dtype == "I32":
        names = tuple(f"weight_{name}" for name in ("packed", "shape", "scale", "zero_point", "g_idx"))
        return of(tuple(map(int, parts["weight_shape"].raw)), _compressed_integers, *names)
    if "weight_scale" in has and weight.dtype == "U8":
        names = ("weight", *(f"weight_{name}" for name in ("packed", "scale", "scale_2", "global_scale")))
        return of((*weight.shape[:-1], 2 * weight.shape[-1]), _fp4_in_bytes, *names)
    if has & {"weight_scale", "weight_scale_inv"} and "weight" in has and weight.dtype in ("I8", *FP8_MANTISSA_BITS):
        return of(weight.shape, _scaled, "weight", "weight_scale", "weight_scale_inv", "weight_zero_point")
    return None


def unscaled_fp8(stored: Stored) -> Decoded:
    bits = FP8_MANTISSA_BITS[stored.dtype]
    return Decoded(stored.values(), stored.dtype, Fp8(bits, _FP8_LEAST_STEPS[bits]))
