"""A request's forward calls, and what each finds in the cache."""

import difflib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.transformers.config import reaches
from ..protocol.errors import InputError

# They say what became of the cache, and are not passed on.
ABOUT_THE_CACHE = ("beam_idx", "cache_length", "use_cache")
# Hides a key in every dtype, and is finite in f16.
HIDDEN = torch.finfo(torch.float16).min


@dataclass
class Call:
    # By argument: the tensors, and their names in the trace.
    given: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    # The new tokens' ids, where the trace has them. For an encoder-decoder model, the decoder's.
    ids: Tensor | None = None
    batch: int = 0
    length: int = 0
    # How many tokens the cache holds as the call begins, and how many were just taken back from it.
    past: int = 0
    dropped: int = 0
    # The call whose cache it goes on from, where that need not be the last one.
    follows: int | None = None
    # `[batch, past + length]`, where there is padding.
    mask: Tensor | None = None
    # A mask that is more than padding, which the model gets as it is.
    custom_mask: Tensor | None = None

    def real_tokens(self) -> Tensor:
        """`[batch, length]`: which of the new tokens are not padding."""
        if self.mask is None:
            return torch.ones(self.batch, self.length, dtype=torch.bool)
        return self.mask[:, self.past :] != 0


def nearest(name: str, known: list[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, known, n=3, cutoff=0)) or "none"


def as_argument(backend: Backend, name: str, tensor: Tensor) -> Tensor:
    if not (backend.takes(name) or (backend.has_tokens and name in ABOUT_THE_CACHE)):
        known = nearest(name, list(backend.arguments))
        raise InputError(f"`input.{name}` is not an argument of the model's forward. Nearest: {known}.")
    is_unbatched_row = name.endswith(("ids", "attention_mask")) and tensor.ndim == 1
    if backend.has_tokens and (is_unbatched_row or (name.endswith("inputs_embeds") and tensor.ndim == 2)):
        tensor = tensor[None]
    is_index = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    return tensor.long() if is_index and (backend.has_tokens or tensor.dtype != torch.uint8) else tensor


def follow_cache(backend: Backend, before: Call, call: Call) -> None:
    """Fills in all that a call's tensors do not say by themselves."""
    if not backend.has_tokens:
        return
    prefix, keeps_cache = backend.token_prefix, backend.caches.argument is not None
    _refuse_empty(call)
    call.ids = call.given.get(f"{prefix}input_ids")
    new = call.given.get(f"{prefix}inputs_embeds") if call.ids is None else call.ids
    if new is None or new.ndim < 2:
        return
    call.batch, call.length = new.shape[:2]
    held = before.past + before.length if keeps_cache and bool(before.given.get("use_cache", True)) else 0
    call.past = _stated_past(call, held) if "cache_length" in call.given else _likely_past(before, call, held)
    call.dropped = held - call.past if call.past else 0
    _read_mask(backend, call, call.given.get(f"{prefix}attention_mask"), _earlier_mask(before, call))


def _refuse_empty(call: Call) -> None:
    for name, tensor in call.given.items():
        if name.endswith(("input_ids", "inputs_embeds")) and not tensor.numel():
            raise InputError(f"`{call.texts[name]}` is empty. Dump the tokens that the port was given.")
        is_additive = tensor.ndim == 4 and tensor.is_floating_point()
        if name in ("attention_mask", "decoder_attention_mask") and not is_additive and not tensor.any():
            raise InputError(
                f"`{call.texts[name]}` marks every token as padding, so no row would be compared. "
                "Dump a mask that has 1 for each real token, or leave it out."
            )


def _stated_past(call: Call, held: int) -> int:
    stated = call.given["cache_length"]
    if stated.numel() != 1 or not 0 <= int(stated) <= held:
        raise InputError(
            f"`{call.texts['cache_length']}` is {stated.tolist()}, and the steps before it leave {held} tokens in the "
            f"cache. Give one number from 0 to {held}."
        )
    return int(stated)


def _likely_past(before: Call, call: Call, held: int) -> int:
    """A port with no cache gives all the earlier tokens again, and then the new ones."""
    if before.past or before.ids is None or call.ids is None or call.batch != before.batch:
        return held
    repeats = 1 < before.length < call.length and torch.equal(call.ids[:, : before.length], before.ids)
    counts = (call.given[name] for name in ("position_ids", "cache_position") if name in call.given)
    goes_on = any(bool(positions.numel() and positions.min() > 0) for positions in counts)
    mask = call.given.get("attention_mask")
    goes_on |= mask is not None and mask.shape[-1] == held + call.length
    return 0 if repeats and not goes_on else held


def _earlier_mask(before: Call, call: Call) -> Tensor | None:
    order = call.given.get("beam_idx")
    if order is not None and (order.ndim != 1 or not order.numel() or order.min() < 0 or order.max() >= before.batch):
        raise InputError(f"`{call.texts['beam_idx']}` must list rows of the step before it, which has {before.batch}.")
    if before.mask is None or not call.past:
        return None
    return (before.mask if order is None else before.mask[order])[:, : call.past]


def _read_mask(backend: Backend, call: Call, given: Tensor | None, earlier: Tensor | None) -> None:
    total = call.past + call.length

    def after_earlier(new: Tensor) -> Tensor:
        old = torch.ones(len(new), call.past, dtype=torch.bool) if earlier is None else earlier
        return torch.cat([old, new], dim=1)

    if given is None:
        mask = None if earlier is None else after_earlier(call.real_tokens())
    elif given.ndim == 2 and given.shape[1] >= total and not given[:, total:].any():
        # A static cache's mask goes on to the end of its room.
        mask = given[:, :total] != 0
    elif given.ndim == 2 and given.shape[1] == call.length:
        mask = after_earlier(given != 0)
    elif given.ndim == 4 and given.shape[2] == call.length:
        sees = given == 0 if given.is_floating_point() else given != 0
        is_cut_to_fit = given.shape[3] >= total and not sees[..., total:].any()
        mask = after_earlier(sees[:, 0].diagonal(call.past, 1, 2)) if is_cut_to_fit else None
        is_rolling_window = given.shape[3] < total and call.length == 1 and bool(sees.all())
        if not (is_rolling_window or (mask is not None and _is_causal(backend, sees[..., :total], mask))):
            additive = given if given.is_floating_point() else torch.where(sees, 0.0, HIDDEN)
            call.custom_mask = additive[..., :total] if is_cut_to_fit else additive
    else:
        mask, call.custom_mask = None, None if given.ndim == 2 and given.all() else given
    call.mask = None if mask is None or mask.all() else mask.expand(call.batch, -1) if len(mask) == 1 else mask


def _is_causal(backend: Backend, sees: Tensor, padding: Tensor) -> bool:
    """Whether a decoder's `[batch, heads, queries, keys]` mask says no more than `padding` does."""
    queries, keys = sees.shape[2:]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    is_real_query = padding[:, None, -queries:, None]
    for reach in (keys, *reaches(backend.config).values()) if backend.caches.argument else ():
        causal = (behind >= 0) & (behind < reach) & padding[:, None, None]
        if not ((sees != causal) & is_real_query).any():
            return True
    return False
