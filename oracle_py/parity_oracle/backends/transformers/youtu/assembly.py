"""Youtu-VL from transformers' own parts: Qwen2.5-VL's tower frame with SigLIP2's layers in it,
before `YoutuForCausalLM`. It has not been run against the published checkpoint."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from ....protocol.errors import InputError
from ...refusals import refuse_missing
from .. import loading

# From the assembled tower's names to the published ones, applied in order.
STORED_NAMES = [
    ("patch_embed.", "siglip2.vision_model.embeddings.patch_embedding."),
    ("blocks.", "siglip2.vision_model.encoder.layers."),
    (".norm", ".layer_norm"),
    ("attn.qkv.", "self_attn."),
    ("attn.proj.", "self_attn.out_proj."),
    ("merger.post_layernorm.", "siglip2.vision_model.post_layernorm."),
    ("merger.merger.", "merger."),
]


class SeparateQkv(nn.Module):
    """SigLIP2's three projections, where Qwen's attention expects one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, width) for _ in range(3))

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)], dim=-1)


class YoutuVLModel(nn.Module):
    def __init__(self, visual: nn.Module, text: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.visual = visual
        self.text = text
        self.config = text.config
        self.config.image_token_id = config.get("image_token_id", 128264)
        self.config.video_token_id = config.get("video_token_id", 128265)

    def get_input_embeddings(self) -> Any:
        return self.text.get_input_embeddings()

    def forward(
        self,
        input_ids: Tensor,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = True,
        logits_to_keep: int = 0,
    ) -> Any:
        embeddings = self.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            features = self.visual(pixel_values, grid_thw=image_grid_thw).pooler_output
            places = input_ids == self.config.image_token_id
            if not places.any():
                places = input_ids == self.config.video_token_id
            if places.sum() != len(features):
                raise InputError(f"the prompt has {int(places.sum())} placeholders for {len(features)} features.")
            embeddings = embeddings.masked_scatter(places[..., None], features)
        options = {"attention_mask": attention_mask, "use_cache": use_cache, "logits_to_keep": logits_to_keep}
        return self.text(inputs_embeds=embeddings, cache=cache, **options)


def _tower(settings: dict[str, Any]) -> Any:
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
    from transformers.models.siglip2.modeling_siglip2 import Siglip2MLP

    siglip = transformers.Siglip2VisionConfig(**settings)
    width = siglip.hidden_size
    frame = transformers.Qwen2_5_VLVisionConfig(
        depth=siglip.num_hidden_layers,
        hidden_size=width,
        num_heads=siglip.num_attention_heads,
        patch_size=siglip.patch_size,
        spatial_merge_size=settings.get("spatial_merge_size") or 2,
        **{name: settings[name] for name in ("window_size", "fullatt_block_indexes", "out_hidden_size")},
    )
    frame._attn_implementation = "eager"
    with torch.device("meta"):
        tower = Qwen2_5_VisionTransformerPretrainedModel(frame)
        tower.patch_embed = nn.Linear(3 * siglip.patch_size**2, width)
        for block in tower.blocks:
            block.norm1, block.norm2 = (nn.LayerNorm(width, eps=siglip.layer_norm_eps) for _ in range(2))
            block.attn.qkv = SeparateQkv(width)
            block.mlp = Siglip2MLP(siglip)
        norm = nn.LayerNorm(width, eps=siglip.layer_norm_eps)
        tower.merger = nn.Sequential(OrderedDict(post_layernorm=norm, merger=tower.merger))
    tower.rotary_emb = type(tower.rotary_emb)(frame)
    return tower


def _fill(module: nn.Module, folder: str, renames: list[tuple[str, str]]) -> None:
    index = json.loads(Path(folder, "model.safetensors.index.json").read_text(encoding="utf-8"))["weight_map"]
    stored = {}
    for own in module.state_dict():
        stored[own] = own
        for old, new in renames:
            stored[own] = stored[own].replace(old, new)
    refuse_missing([name for name in stored.values() if name not in index])
    files = {file: safe_open(Path(folder, file), "pt") for file in set(index.values())}
    module.load_state_dict({own: files[index[name]].get_tensor(name) for own, name in stored.items()}, assign=True)


def assemble(folder: str) -> nn.Module:
    """The weights keep their stored dtype."""
    config = loading.read_config(folder)
    visual = _tower(config["vision_config"])
    _fill(visual, folder, STORED_NAMES)

    settings = config.get("text_config") or config
    others = ("model_type", "architectures", "auto_map", "vision_config")
    text_config = transformers.YoutuConfig(**{key: value for key, value in settings.items() if key not in others})
    text_config.tie_word_embeddings = config.get("tie_word_embeddings", text_config.tie_word_embeddings)
    text_config._attn_implementation = "eager"
    with torch.device("meta"):
        text = transformers.YoutuForCausalLM(text_config)
    text.model.rotary_emb = type(text.model.rotary_emb)(text_config)
    # The published checkpoint may hold a head that it never uses.
    _fill(text, folder, [("lm_head.", "model.embed_tokens.")] if text_config.tie_word_embeddings else [])
    if text_config.tie_word_embeddings:
        text.lm_head.weight = text.model.embed_tokens.weight
    return YoutuVLModel(visual, text, config).eval()
