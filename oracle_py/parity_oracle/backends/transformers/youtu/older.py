"""What Youtu-VL's own code needs round it. That code is written for transformers 4.56 and 4.57."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor


def window_plan(tower: Any, grid: Tensor) -> tuple[Tensor, Tensor]:
    """By the method of Qwen2.5-VL's tower, which later versions have as a function."""
    qwen = importlib.import_module("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
    geometry = SimpleNamespace(**vars(tower), spatial_merge_unit=tower.spatial_merge_size**2)
    index, bounds = qwen.Qwen2_5_VisionTransformerPretrainedModel.get_window_index(geometry, grid)
    return index, torch.tensor(bounds).unique_consecutive()


def frame_bounds(grid: Tensor) -> Tensor:
    """Each of Youtu-VL's pictures is one frame."""
    return torch.nn.functional.pad(grid.prod(1).cumsum(0), (1, 0))


@dataclass
class LatentCache:
    """Stands between an attention that caches every head's key and value, and a cache of what the stages hold.

    Those are the latent and the rotated key, which the heads' keys and values are made from.
    """

    attention: Any
    cache: Any
    latent: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        plain_width, rows = self.attention.qk_nope_head_dim, key.shape[2]
        if self.latent is None or key.shape[-1] != plain_width + self.attention.qk_rope_head_dim or key.shape[1] == 1:
            # This code caches the latent itself.
            return self.cache.update(key, value, *args, **kwargs)
        latents, rotated = self.cache.update(self.latent[:, None], key[:, :1, :, plain_width:], *args, **kwargs)
        if latents.shape[2] == rows:
            return key, value
        earlier = self.attention.kv_b_proj(latents[:, 0, :-rows]).unflatten(-1, (key.shape[1], -1)).transpose(1, 2)
        shared = rotated[:, :, :-rows].expand(-1, key.shape[1], -1, -1)
        earlier_keys = torch.cat([earlier[..., :plain_width], shared], -1)
        return torch.cat([earlier_keys, key], 2), torch.cat([earlier[..., plain_width:], value], 2)


def _caching_latents(attention: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        name = next((name for name, value in kwargs.items() if isinstance(value, transformers.Cache)), None)
        if name is None:
            return forward(*args, **kwargs)
        cache = LatentCache(attention, kwargs[name])
        with attention.kv_a_layernorm.register_forward_hook(lambda *call: setattr(cache, "latent", call[-1])):
            return forward(*args, **kwargs | {name: cache})

    return call


def cache_latents(model: Any) -> Any:
    for module in model.modules():
        if hasattr(module, "kv_a_layernorm") and hasattr(module, "kv_b_proj"):
            module.forward = _caching_latents(module, module.forward)
    return model
