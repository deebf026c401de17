"""A safetensors file's weights: plain, dequantised, or packed as MLX, GPTQ, AWQ and FP8 exports pack them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from parity_child import InputError
from parity_child.job import HEAD

from .formats import Array, Fp8, Grid, Rounding
from .grids import rounding_of
from .listing import Listing, Weight
from .source import Source
from .stored import FP8_MANTISSA_BITS, Stored, read_stored

_COMPANIONS = ("scales", "biases", "qzeros", "g_idx", "weight_scale", "weight_scale_inv", "input_scale")
# AWQ packs each eight columns in this order.
_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


@dataclass
class Decoded:
    values: Array
    format: str
    rounding: Rounding


def unpack(words: Array, bits: int) -> Array:
    """The codes along the last axis, lowest bits first."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little")
    codes = np.packbits(stream.reshape(*words.shape[:-1], -1, bits), axis=-1, bitorder="little")
    return codes[..., 0].astype(np.float32)


def _mlx(parts: dict[str, Stored], width: int) -> Decoded:
    bits, scales = parts["weight"].shape[-1] * 32 // width, parts["scales"].values()
    codes = unpack(parts["weight"].raw, bits).reshape(*scales.shape, -1)
    values = codes * scales[..., None] + parts["biases"].values()[..., None]
    grid = Grid(2**bits - 1, False, codes.shape[-1])
    return Decoded(values.reshape(*scales.shape[:-1], width), f"MLX {bits}-bit", grid)


def _gptq_or_awq(parts: dict[str, Stored], zero_offset: int) -> Decoded:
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
    grid = Grid(2**bits - 1, bool((zeros == zeros.flat[0]).all()), block)
    return Decoded(((codes - zeros[groups]) * scales[groups]).T, f"{'AWQ' if is_awq else 'GPTQ'} {bits}-bit", grid)


def _scaled(weight: Stored, scale: Array) -> Decoded:
    """One scale for the tensor, for each row, or for each block."""
    values, scale = weight.values().astype(np.float32), scale.reshape(len(np.atleast_1d(scale)), -1)
    # A block's side is a power of two, and the last block may be cut short.
    sides = [1 << (-(-size // count) - 1).bit_length() for size, count in zip(values.shape, scale.shape, strict=True)]
    values = values * scale[np.arange(len(values)) // sides[0]][:, np.arange(values.shape[1]) // sides[1]]
    if weight.dtype in FP8_MANTISSA_BITS:
        return Decoded(values, weight.dtype, Fp8(FP8_MANTISSA_BITS[weight.dtype]))
    return Decoded(values, weight.dtype, Grid(254, True, values.size if scale.size == 1 else sides[1]))


def _decode(stored: Stored, parts: dict[str, Stored], width: int, zero_offset: int) -> Decoded | None:
    scale = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if stored is parts.get("qweight"):
        return _gptq_or_awq(parts, zero_offset)
    if stored is parts.get("weight") and "biases" in parts:
        return _mlx(parts, width)
    if stored is parts.get("weight") and scale:
        return _scaled(stored, scale.values())
    if stored.dtype in FP8_MANTISSA_BITS:
        return Decoded(stored.values(), stored.dtype, Fp8(FP8_MANTISSA_BITS[stored.dtype]))
    return Decoded(stored.values(), *rounding_of(stored.values())) if stored.is_float else None


def _gptq_zero_offset(folder: Path) -> int:
    """GPTQ's first format stores each zero point less one."""
    config = folder / "config.json"
    settings = json.loads(config.read_bytes()).get("quantization_config", {}) if config.is_file() else {}
    return 0 if settings.get("checkpoint_format") == "gptq_v2" else 1


def _with_companions(tensors: dict[str, Stored]) -> Iterator[tuple[str, dict[str, Stored]]]:
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        siblings = {part: tensors.get(f"{module}.{part}") for part in ("weight", "qweight", *_COMPANIONS)}
        parts = {part: stored for part, stored in siblings.items() if stored}
        if leaf not in _COMPANIONS or not parts.keys() & {"weight", "qweight"}:
            yield name, parts


def read_safetensors(paths: list[Path], source: Source, listing: Listing, *, is_partial: bool) -> None:
    """With `is_partial`, the port is taken to use the checkpoint's own tensor wherever the file has none."""
    tensors = read_stored(paths)
    for stored_as, parts in _with_companions(tensors):
        stored = tensors[stored_as]
        name = source.find(stored_as.replace(".qweight", ".weight"), stored.raw.size)
        tied_to = source.tied_to() if name is None and stored_as.endswith(HEAD) else None
        own = name or tied_to
        if own is None:
            if is_partial:
                listing.add_unmatched(stored_as, stored.values())
            elif stored.is_float:
                listing.extra.append(stored_as)
            continue
        try:
            offset = _gptq_zero_offset(paths[0].parent) if "qweight" in parts else 0
            decoded = _decode(stored, parts, (source.tensors[own].shape or (1,))[-1], offset)
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            raise InputError(f"`{stored_as}` cannot be unpacked ({error!r}). Give dequantised weights.") from error
        if decoded is None:
            raise InputError(f"`{stored_as}` is {stored.dtype}, with no scales. Give dequantised float weights.")
        listing.add(Weight(name or HEAD, stored_as, decoded.format, decoded.rounding, None, tied_to), decoded.values)
    if not is_partial:
        is_tied = source.config.get("tie_word_embeddings", True)
        listing.missing = [name for name in source.tensors if name not in listing and not (is_tied and name == HEAD)]
