"""A safetensors file's weights: plain, dequantised or packed."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from parity_child import InputError
from parity_child.job import HEAD

from .formats import Decoded, FileTensor, Index
from .grids import rounding_of
from .listing import Listing
from .packing import Packed, Parts, packed, unscaled_fp8
from .source import Source, is_computed
from .stored import FP8_MANTISSA_BITS, Stored, read_header, read_stored

_IN_A_MODULE = re.compile(r"(.*?)\.(weight\..*|[^.]*)")
# Calibration gives these, so the checkpoint has nothing like them.
_ACTIVATION_SCALE = re.compile(r".*\.((input|output)_(global_scale|scale|zero_point)|[qkv]_(scale|zero_point))")
_ONE_EXPERT = re.compile(r"(.*)\.experts\.([0-9]+)\.(\w+)\.weight")
_STACK = re.compile(r"(.*)\.(?:experts|switch_mlp)\.(\w+)(?:\.weight)?")
_A_HEAD = re.compile(r"(.*\.)?(lm_head|proj_out|(lm_head|predictions)\.decoder)\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# mlx-lm changes some models' tensors as it converts them, and leaves these as they are.
_KEPT_BY_MLX = re.compile(r"(llama|mistral|mixtral|phi3|qwen[23](_moe)?|gemma[23]?(_text)?)")


@contextmanager
def _unpacking(module: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"`{module}` cannot be unpacked ({error!r}). Give dequantised weights.") from error


def _unpacked(module: str, matrix: Packed, index: Index) -> Decoded:
    with _unpacking(module):
        return matrix.decode(index)


def _plain(stored: Stored, index: Index) -> Decoded:
    if stored.dtype in FP8_MANTISSA_BITS:
        return unscaled_fp8(stored[index])
    values = stored[index].values()
    return Decoded(values, *rounding_of(values))


def _transposed(tensor: FileTensor) -> FileTensor:
    return replace(tensor, shape=tensor.shape[::-1], decode=lambda index: tensor.decode(index).transposed())


def _layer(module: str) -> tuple[str, ...]:
    return tuple(part for part in module.split(".") if part.isdigit())


class Reader:
    def __init__(self, source: Source, listing: Listing, quantisation: dict[str, Any]) -> None:
        self._source, self._listing, self._quantisation = source, listing, quantisation
        self._experts: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        found = filter(None, map(_ONE_EXPERT.fullmatch, source.tensors))
        for name in sorted(found, key=lambda name: (name[1].startswith("mtp"), int(name[2]))):
            if len(stack := self._experts[_layer(name[1]), _PROJECTIONS.get(name[3], name[3])]) == int(name[2]):
                stack.append(name[0])

    def _names(self, stored_as: str, size: int | None) -> list[str]:
        if name := self._source.find(stored_as, size):
            return [name]
        if _A_HEAD.fullmatch(stored_as) and self._source.tied_to():
            return [HEAD]
        stack = _STACK.fullmatch(stored_as)
        return self._experts[_layer(stack[1]), stack[2]] if stack else []

    def _mlx_width(self, module: str, parts: Parts) -> int | None:
        """The packed shapes alone do not tell 4 bits in groups of 64 from 8 bits in groups of 32."""
        own = self._quantisation.get(module)
        if bits := (own if isinstance(own, dict) else self._quantisation).get("bits"):
            return parts["weight"].shape[-1] * 32 // bits
        names = self._names(f"{module}.weight", None)
        return self._source.original(names[0]).shape[-1] if names else None

    def _halves(self, tensor: FileTensor) -> list[FileTensor]:
        """transformers stacks each expert's gate above its up projection."""
        names = [self._names(tensor.stored_as.replace("gate_up", half), None) for half in ("gate", "up")]
        if tensor.names or len(tensor.shape) != 3 or not all(names) or names[0] == names[1]:
            return [tensor]
        rows, width = self._source.original(names[0][0]).shape
        if tensor.shape[1:] != (2 * rows, width):
            return [tensor]

        def half(at: int, index: Index) -> Decoded:
            decoded = tensor.decode(index)
            return replace(decoded, values=decoded.values[..., at * rows : (at + 1) * rows, :])

        shape = (tensor.shape[0], rows, width)
        return [replace(tensor, shape=shape, decode=partial(half, at), names=names[at]) for at in (0, 1)]

    def _is_no_weight(self, name: str, stored: Stored) -> bool:
        own = self._source.stored.get(name)
        is_unchanged = own is not None and not own.is_float and np.array_equal(own.raw, stored.raw)
        return is_unchanged or is_computed(name, stored)

    def tensors(self, module: str, parts: dict[str, tuple[str, Stored]]) -> Iterator[FileTensor]:
        """`parts` has each tensor's whole name too."""
        stored = {leaf: tensor for leaf, (_, tensor) in parts.items()}
        # GPTQ's first format stores each zero point less one.
        offset = 0 if self._quantisation.get("checkpoint_format") == "gptq_v2" else 1
        with _unpacking(module):
            matrix = packed(stored, partial(self._mlx_width, module, stored), offset)
        if matrix:
            names = self._names(f"{module}.weight", int(np.prod(matrix.shape)))
            stored_as = parts[next(iter(matrix.parts))][0]
            yield from self._halves(FileTensor(stored_as, matrix.shape, partial(_unpacked, module, matrix), names))
        for leaf, (name, tensor) in parts.items():
            if (matrix and leaf in matrix.parts) or self._is_no_weight(name, tensor):
                continue
            names = self._names(name, tensor.raw.size)
            if not names and _ACTIVATION_SCALE.fullmatch(name):
                self._listing.leave_to_a_run("the scales of activations")
            elif tensor.is_float:
                yield from self._halves(FileTensor(name, tensor.shape, partial(_plain, tensor), names))
            else:
                reason = f"it is {tensor.dtype}, in a format that parity does not know. Give dequantised float weights"
                self._listing.add_unread(name, reason)


def _quantisation(config: str | None, beside: Path) -> dict[str, Any]:
    """What the file's own config.json says of its packing."""
    try:
        settings = json.loads(config or (beside / "config.json").read_bytes())
        return dict(settings.get("quantization") or settings.get("quantization_config") or {})
    except (OSError, ValueError, AttributeError, TypeError):
        return {}


def read_safetensors(
    paths: list[Path], config: str | None, source: Source, listing: Listing, *, is_partial: bool
) -> None:
    """With `is_partial`, the port is taken to use the checkpoint's own tensor wherever the file has none."""
    modules: dict[str, dict[str, tuple[str, Stored]]] = defaultdict(dict)
    for name, stored in read_stored(paths).items():
        split = _IN_A_MODULE.fullmatch(name)
        modules[split[1] if split else ""][split[2] if split else name] = (name, stored)
    reader = Reader(source, listing, _quantisation(config, paths[0].parent))
    tensors = [tensor for module, parts in modules.items() for tensor in reader.tensors(module, parts)]
    is_mlx = (read_header(paths[0])[0].get("__metadata__") or {}).get("format") == "mlx"
    if is_mlx:
        # MLX has no layer that keeps its matrix as [inputs, outputs].
        tensors = [
            _transposed(tensor) if any(map(source.is_input_major, tensor.names)) else tensor for tensor in tensors
        ]
    listing.add_tensors(
        tensors, is_known=not is_mlx or bool(_KEPT_BY_MLX.fullmatch(source.config.get("model_type", "")))
    )
    if is_partial:
        listing.needless.update(name for name in source.tensors if not listing.is_missing(name))
        return
    if source.config.get("tie_word_embeddings", True):
        listing.needless.add(HEAD)
    # A converter of text models leaves out a whole tower, and the layers that draft further tokens.
    listing.require(lambda name: not (is_mlx and listing.lacks_all_like(name)) and not source.is_draft(name))
