"""Which key of config.json each of a file's settings stands for. The parent reads the value there."""

from typing import Any

_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "num_heads"),
    "key_value_heads": ("num_key_value_heads",),
    "epsilon": ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
    "window": ("sliding_window",),
    "attention_scale": ("attention_multiplier",),
    "theta": ("rope_theta", "rotary_emb_base"),
    "rope_factor": ("factor",),
    "attention_softcap": ("attn_logit_softcapping",),
    "logit_softcap": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "experts_per_token": ("num_experts_per_tok",),
}
_ROPE_SECTIONS = (["rope_scaling"], ["rope_parameters"], ["rope_parameters", "full_attention"])
# With these keys in the config, a converter stores another number on purpose.
_REDEFINED_BY = {"key_value_heads": "kv_lora_rank", "layers": "num_nextn_predict_layers"}


def value_at(config: Any, path: list[str]) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def path_of(config: dict[str, Any], setting: str, *, is_vision: bool) -> list[str] | None:
    """`None` where config.json does not state the setting."""
    root = ["vision_config"] if is_vision else ["text_config"] if config.get("text_config") else []
    if setting in _REDEFINED_BY and value_at(config, [*root, _REDEFINED_BY[setting]]):
        return None
    sections = [*_ROPE_SECTIONS, []] if setting in ("theta", "rope_factor") else [[]]
    paths = ([*root, *section, key] for section in sections for key in _KEYS[setting])
    return next((path for path in paths if isinstance(value_at(config, path), int | float)), None)


def rope_type(config: dict[str, Any]) -> str | None:
    path = path_of(config, "rope_factor", is_vision=False)
    section = value_at(config, path[:-1]) if path else {}
    return section.get("rope_type", section.get("type"))
