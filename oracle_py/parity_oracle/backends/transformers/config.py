"""What a config says of a model: its arguments, and what an input may be too small to bring out."""

from typing import Any

# A config's key for each limit on how far attention reaches, and what people call it.
REACHES = {"sliding_window": "sliding window", "attention_chunk_size": "attention chunk"}
# `forward` may take these without naming them.
OFTEN_UNNAMED = ("attention_mask", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids")


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config


def reaches(config: Any) -> dict[str, int]:
    """The limits that some layer of the decoder really has, by what they are called."""
    config = text_config(config)
    kinds = getattr(config, "layer_types", None)
    if kinds and set(kinds) <= {"full_attention", "linear_attention", "mamba", "attention", "conv"}:
        return {}
    sizes = {title: getattr(config, key, None) for key, title in REACHES.items()}
    if getattr(config, "use_sliding_window", None) is False:
        del sizes[REACHES["sliding_window"]]
    return {title: size for title, size in sizes.items() if isinstance(size, int) and size > 0}


def rope_switch(config: Any) -> int | None:
    """The length past which the rotary frequencies change, for the kinds of RoPE that have one."""
    config = text_config(config)
    parameters = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in by_layer_type or [parameters]:
        kind = rope.get("rope_type") or rope.get("type")
        if kind == "longrope":
            key = "original_max_position_embeddings"
            return int(rope.get(key) or getattr(config, key, config.max_position_embeddings))
        if kind == "dynamic":
            return int(config.max_position_embeddings)
    return None


def takes_pictures_in_text(config: Any) -> bool:
    return isinstance(getattr(config, "image_token_id", None), int)


def too_few_pictures(config: Any, pictures: int) -> list[str]:
    is_gap = takes_pictures_in_text(config) and pictures < 2
    return ["several pictures together (one picture only, or none)"] if is_gap else []


def unexercised(config: Any, tokens: int) -> list[str]:
    """`tokens` is the longest sequence. The words say nothing of it, so that they are the same for any case."""
    gaps = [f"the {title} of {size} tokens (never passed)" for title, size in reaches(config).items() if tokens <= size]
    if (switch := rope_switch(config)) and tokens <= switch:
        gaps.append(f"the RoPE switch at {switch} tokens (never passed)")
    return gaps
