"""The inputs that a model takes, and the sizes and tokens at which a port of it is likeliest to break."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.transformers.config import reaches, rope_switch, takes_pictures_in_text, text_config
from ..engine.precision import Precision, computing_in
from .alignment.planning import BAD_ARGUMENTS

# A length that equals one of these lets a transposed tensor keep its shape, or fills a kernel's block.
SIZES = {
    "head_dim": "a head's width",
    "num_attention_heads": "the number of heads",
    "hidden_size": "the hidden size",
    "chunk_size": "a scan's chunk",
    "mamba_chunk_size": "a scan's chunk",
    "conv_kernel": "a convolution's kernel",
    "linear_conv_kernel_dim": "a convolution's kernel",
    "index_topk": "the keys that sparse attention picks",
    "floor_scale": "the attention temperature's step",
    "original_max_position_embeddings": "the original context",
    "max_position_embeddings": "the context",
}
# A token with such a name stands for a picture or a sound, or frames one, and is no input by itself.
MEDIA_WORDS = ("image", "video", "vision", "audio", "boi_", "eoi_", "boa_", "eoa_")
MOST_NAMED_TOKENS = 12
# Two answers that should be the same are no further apart than this in f32. It only chooses inputs.
SAME = 1e-3


@dataclass
class ModelEdges:
    """`src/plan/hunt.rs` explains the fields."""

    takes_text: bool
    token_prefix: str
    first_decoder_token: int
    vocabulary: int
    pad_token: int
    context: int | None
    can_decode: bool
    can_chunk: bool
    can_pad: bool
    pads_left: bool
    takes_positions: bool
    has_spatial_positions: bool
    switches: list[tuple[str, int]]
    sizes: list[tuple[str, int]]
    picture_sizes: list[tuple[str, int]]
    special_tokens: list[tuple[str, int]]
    media_tokens: list[int]


def _configured_tokens(backend: Backend) -> dict[str, list[int]]:
    found = {}
    for config in (backend.config, text_config(backend.config)):
        for name, value in vars(config).items():
            if name.endswith(("token_id", "_token_index")) and isinstance(value, int | list):
                found[name] = value if isinstance(value, list) else [value]
    return found


def _special_tokens(backend: Backend, configured: dict[str, list[int]]) -> list[tuple[str, int]]:
    found = [(name.removesuffix("_id").replace("_", " "), id) for name, ids in configured.items() for id in ids]
    if tokenizer := backend.tokenizer:
        named = list(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        found += [(f"token {text}", id) for text, id in named[:MOST_NAMED_TOKENS]]
    # Tokens that training never met have the smallest embeddings.
    weight = getattr(backend.model.get_input_embeddings(), "weight", None)
    if weight is not None and weight.ndim == 2:
        norms = torch.cat([rows.float().norm(dim=1) for rows in weight.detach().split(4096)])
        found += [("smallest embedding", int(norms.argmin())), ("largest embedding", int(norms.argmax()))]
    return found


def _switches(backend: Backend) -> list[tuple[str, int]]:
    found = [(f"the {title}", size) for title, size in reaches(backend.config).items()]
    return found + ([("the RoPE switch", switch)] if (switch := rope_switch(backend.config)) else [])


def _sizes(backend: Backend) -> list[tuple[str, int]]:
    config = text_config(backend.config)
    settings = (getattr(config, "rope_parameters", None) or {}) | {key: getattr(config, key, None) for key in SIZES}
    return [(title, size) for key, title in SIZES.items() if isinstance(size := settings.get(key), int)]


def _picture_sizes(backend: Backend) -> list[tuple[str, int]]:
    """The first is the smallest part of a picture that gets a token."""
    tower = getattr(backend.config, "vision_config", None)
    if tower is None or not takes_pictures_in_text(backend.config):
        return []
    patch = patch if isinstance(patch := getattr(tower, "patch_size", None), int) else 16
    sizes = {
        "a patch": patch * getattr(tower, "spatial_merge_size", 1),
        "the tower's window": getattr(tower, "window_size", None),
        "a tile": getattr(tower, "image_size", None),
    }
    return [(title, size) for title, size in sizes.items() if isinstance(size, int) and size > 0]


def _last_logits(backend: Backend, calls: list[dict[str, Tensor]]) -> Tensor:
    assert backend.generation
    backend.generation.forget_positions()
    cache: Any = backend.generation.first_cache()
    with computing_in(Precision(torch.float32)), torch.no_grad():
        for call in calls:
            kept = {argument: cache, "use_cache": True} if (argument := backend.caches.argument) else {}
            output = backend.call(call | kept)
            cache = backend.caches.returned(output)
    return output[0][0, -1].float()


def _forms_that_hold(backend: Backend, ids: Tensor) -> tuple[bool, bool]:
    """Whether the reference gives a prompt's answer in chunks too, and after padding. Some recurrent models do not."""
    mask = torch.arange(ids.shape[1] + 3)[None] >= 3
    padded = {"input_ids": torch.cat([ids[:, -3:], ids], 1), "attention_mask": mask.long()}
    padded |= {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)} if "position_ids" in backend.arguments else {}

    def holds(calls: list[dict[str, Tensor]]) -> bool:
        try:
            return bool((_last_logits(backend, calls) - whole).norm() <= SAME * whole.norm())
        except (*BAD_ARGUMENTS, AssertionError):
            return False

    whole = _last_logits(backend, [{"input_ids": ids}])
    return holds([{"input_ids": part} for part in ids.tensor_split([3], dim=1)]), holds([padded])


def edges_of(backend: Backend) -> ModelEdges:
    config, configured = text_config(backend.config), _configured_tokens(backend)
    needs_pictures = not backend.can_generate and hasattr(backend.config, "vision_config")
    takes_text = backend.has_tokens and backend.main_input == "input_ids" and not needs_pictures
    vocabulary, pads_left = getattr(config, "vocab_size", 0), backend.can_generate and not backend.token_prefix
    media = [id for name, ids in configured.items() if any(word in name for word in MEDIA_WORDS) for id in ids]
    can_chunk, can_pad = False, True
    if takes_text and pads_left:
        plain = [id for id in range(vocabulary // 3, vocabulary)[: 8 + len(media)] if id not in media]
        can_chunk, can_pad = _forms_that_hold(backend, torch.tensor([plain[:8]]))
    return ModelEdges(
        takes_text=takes_text,
        token_prefix=backend.token_prefix,
        first_decoder_token=[*configured.get("decoder_start_token_id", ()), *configured.get("bos_token_id", ()), 0][0],
        vocabulary=vocabulary,
        pad_token=next((id for id in configured.get("pad_token_id", ()) if 0 <= id < vocabulary), 0),
        # Past a dynamic RoPE's switch lies more than the stated context.
        context=max(getattr(config, "max_position_embeddings", 0) or 0, 2 * (rope_switch(backend.config) or 0)) or None,
        can_decode=backend.can_generate and backend.caches.argument is not None,
        can_chunk=can_chunk,
        can_pad=can_pad,
        pads_left=pads_left,
        takes_positions="position_ids" in backend.arguments,
        has_spatial_positions=backend.generation is not None and backend.generation.indexer is not None,
        switches=_switches(backend),
        sizes=[(title, size) for title, size in _sizes(backend) if size > 1],
        picture_sizes=_picture_sizes(backend),
        special_tokens=[
            (name, id)
            for name, id in (_special_tokens(backend, configured) if takes_text else ())
            if 0 <= id < vocabulary and id not in media
        ],
        media_tokens=[id for id in media if id >= 0],
    )
