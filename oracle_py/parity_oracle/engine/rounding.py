"""Rounds activations as quantised runtimes do, so that a baseline can have their error."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..protocol.roundings import Roundings

Rounder = Callable[[Tensor], Tensor]

FP8_PEAK = 448.0
# llama.cpp's flash attention adds values up in f16 for a batch of fewer queries than this.
FLASH_TILE = 64
FLASH_BATCH = 512


def _in_blocks(values: Tensor, block: int | None, rounder: Rounder) -> Tensor:
    """`None` is a whole row. A row's last block may be short."""
    width = values.shape[-1]
    padded = functional.pad(values, (0, -width % (block or width)))
    return rounder(padded.unflatten(-1, (-1, block or width))).flatten(-2)[..., :width]


def _symmetric(values: Tensor, levels: int, step_dtype: torch.dtype = torch.float32) -> Tensor:
    step = values.abs().amax(-1, keepdim=True) / levels
    return torch.where(step > 0, (values / step).round() * step.to(step_dtype), 0)


def _uint8_by_row(values: Tensor) -> Tensor:
    low, high = values.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 255
    return torch.where(step > 0, ((values - low) / step).round() * step + low, values)


def _uint8(values: Tensor) -> Tensor:
    """ONNX's DynamicQuantizeLinear: one scale and zero point for the tensor, with 0 in range."""
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    step = (high - low) / 255
    zero = (-low / step).round()
    return torch.where(step > 0, (((values / step).round() + zero).clamp(0, 255) - zero) * step, 0)


def _fp8(values: Tensor) -> Tensor:
    step = values.abs().amax(-1, keepdim=True) / FP8_PEAK
    return torch.where(step > 0, (values / step).to(torch.float8_e4m3fn).float() * step, 0)


def _fp8_as_it_is(values: Tensor, dtype: torch.dtype) -> Tensor:
    peak = torch.finfo(dtype).max
    return values.clamp(-peak, peak).to(dtype).float()


def _blocks(block: int | None, rounder: Callable[..., Tensor], **options: Any) -> Rounder:
    return lambda values: _in_blocks(values, block, functools.partial(rounder, **options))


# `src/plan/roundings.rs` lists the same names.
QUANTISERS: dict[str, Rounder] = {
    **{
        f"q{bits}_0": _blocks(32, _symmetric, levels=2 ** (bits - 1) - 1, step_dtype=torch.float16)
        for bits in (4, 5, 8)
    },
    # Its block also stores a sum, which rounds no activation.
    "q8_1": _blocks(32, _symmetric, levels=127, step_dtype=torch.float16),
    "q8_k": _blocks(256, _symmetric, levels=127),
    **{f"int8_{block}": _blocks(block, _symmetric, levels=127) for block in (16, 32, 64, 128, 256)},
    "int8_row": _blocks(None, _symmetric, levels=127),
    "uint8": _uint8,
    "uint8_row": _uint8_by_row,
    "fp8_fixed": functools.partial(_fp8_as_it_is, dtype=torch.float8_e4m3fn),
    "fp8_e5m2": functools.partial(_fp8_as_it_is, dtype=torch.float8_e5m2),
    "fp8": lambda values: _fp8(values.flatten()).reshape(values.shape),
    "fp8_row": _blocks(None, _fp8),
    "fp8_128": _blocks(128, _fp8),
}
_FORMATS = {"f16": torch.float16, "bf16": torch.bfloat16}
# The dtype and the number of terms that are added exactly between two roundings.
SUMS = {f"{name}_sums_{terms}": (dtype, terms) for name, dtype in _FORMATS.items() for terms in (1, 8, 16, 32, 64, 128)}
# Each with the 16-bit dtype that has as many digits. `_rz` rounds toward zero.
HALVES = {name + use: dtype for name, dtype in _FORMATS.items() for use in ("", "_rz", "_inputs", "_rz_inputs")}
HALVES |= dict.fromkeys(("flash_f16", "tf32", "tf32_rz"), torch.float16) | {name: one[0] for name, one in SUMS.items()}

# Which argument of each product is the activation. The other operand follows it.
_ACTIVATION = {functional.linear: 0, torch._grouped_mm: 0, torch.addmm: 1, torch.conv1d: 0, torch.conv2d: 0}
_OF_TWO_ACTIVATIONS = {torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__}
# A product of fewer terms, as of positions and frequencies, does not run on tensor cores.
FEWEST_TF32_TERMS = 8


def _to_digits(values: Tensor, like: torch.dtype, is_toward_zero: bool) -> Tensor:
    """Keeps f32's range."""
    unit = round(torch.finfo(like).eps / torch.finfo(torch.float32).eps)
    bits = values.float().contiguous().view(torch.int32)
    return ((bits + (0 if is_toward_zero else unit // 2)) & -unit).view(torch.float32).to(values.dtype)


def rounded(values: Tensor, name: str, scale: float | None = None) -> Tensor:
    """`scale` is a fixed one, which the values are divided by first."""
    if name.startswith("tf32") or "_rz" in name:
        return _to_digits(values, HALVES[name], "_rz" in name)
    if name in HALVES:
        return values.to(HALVES[name]).to(values.dtype)
    return (
        (QUANTISERS[name](values.float() / (scale or 1)) * (scale or 1)).to(values.dtype) if values.numel() else values
    )


def with_rounded_input(function: Any, args: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    """TF32 is a mode of the hardware, and so rounds both operands of every product."""
    at, is_tf32 = _ACTIVATION.get(function), name.startswith("tf32")
    if is_tf32 and function in _OF_TWO_ACTIVATIONS and args[0].shape[-1] >= FEWEST_TF32_TERMS:
        at = 0
    places = () if at is None else range(at, at + 1 + is_tf32)
    return tuple(rounded(value, name) if place in places else value for place, value in enumerate(args))


def with_rounded_sums(function: Any, args: tuple[Any, ...], name: str) -> Tensor | None:
    """A matrix product whose running sum is rounded. None for any other call."""
    if function is functional.linear and len(args) >= 2 and args[1].ndim == 2:
        left, right, bias = args[0], args[1].float().T, args[2] if len(args) > 2 else None
    elif function is torch.addmm and len(args) == 3:
        bias, left, right = args
    else:
        return None
    (dtype, terms), total = SUMS[name], torch.zeros(())
    for inputs, weights in zip(left.float().split(terms, -1), right.float().split(terms), strict=True):
        total = (total + inputs @ weights).to(dtype).float()
    return (total if bias is None else total + bias).to(left.dtype)


def _error_of_f16_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """What an online softmax loses by keeping its running sum of values in f16."""
    key, value = (part.float().repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query.float() @ key.mT * scale
    scores = (scores if mask is None else scores + mask).clamp(min=-1e30)
    peaks = scores.cummax(-1).values
    weights = (scores - peaks).exp()
    decays = (torch.cat([peaks[..., :1], peaks[..., :-1]], -1) - peaks).exp()
    total = value.new_zeros(*query.shape[:-1], value.shape[-1])
    half = total.half()
    for decay, weight, row in zip(
        decays[..., None].unbind(3), weights[..., None].unbind(3), value.unbind(2), strict=True
    ):
        total.copy_(half.copy_(total.mul_(decay)))
        total.copy_(half.copy_(total.addcmul_(weight, row[:, :, None])))
    exact = (scores - peaks[..., -1:]).exp()
    return (total - exact @ value) / exact.sum(-1, keepdim=True)


def felt_in(roundings: Roundings, path: str, module: nn.Module) -> list[str]:
    """The roundings that a module's own arithmetic has, leaving its children aside."""
    own = [weight for weight in dict.values(module._parameters) if weight is not None]
    multiplies = any(weight.ndim > 1 for weight in own) and not isinstance(module, nn.Embedding)
    names = [roundings.weights if own else None, *((roundings.inputs_of(path), roundings.sums) if multiplies else ())]
    return [name for name in names if name]


def attend(roundings: Roundings, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An attention function takes the module, then queries, keys, values and a mask."""
    if roundings.queries and len(args) > 1:
        args = (args[0], rounded(args[1], roundings.queries), *args[2:])
    if not roundings.attention or len(args) < 4 or args[1].ndim != 4:
        return function(*args, **kwargs)
    query, key, value = (rounded(part, roundings.attention) for part in args[1:4])
    # llama.cpp multiplies a quantised cache by quantised queries.
    query = rounded(query, "q8_0") if roundings.cache and not roundings.queries else query
    output, *rest = function(args[0], query, key, value, *args[4:], **kwargs)
    # This stands for the rounding of the probabilities.
    output = rounded(output, roundings.attention)
    rows = min(roundings.decoded_rows, query.shape[2], FLASH_TILE - 1) or query.shape[2] % FLASH_BATCH
    if roundings.attention == "flash_f16" and 0 < rows < FLASH_TILE:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        mask = None if mask is None else mask[:, :, -rows:, : key.shape[2]]
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        output[:, -rows:] += _error_of_f16_sums(query[:, :, -rows:], key, value, mask, scale).transpose(1, 2)
    return output, *rest
