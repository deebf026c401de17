"""Writes a checkpoint as llama.cpp's converter would. It shares no table with parity's reader."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

Tensors = dict[str, NDArray[Any]]

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
OUTSIDE_LAYERS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}
IN_A_GEMMA_LAYER = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
IN_THE_TOWER = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
}


def _read(folder: Path, file: str) -> Any:
    return json.loads((folder / file).read_text())


def _weights(folder: Path) -> Tensors:
    return {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}


def _with_experts_stacked(weights: Tensors) -> Tensors:
    stacked: dict[str, dict[int, NDArray[Any]]] = {}
    for name in list(weights):
        if found := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            stacked.setdefault(found[1] + found[3], {})[int(found[2])] = weights.pop(name)
    return weights | {name: np.stack([parts[at] for at in sorted(parts)]) for name, parts in stacked.items()}


def _decoder_tensors(folder: Path, config: dict[str, Any], architecture: str) -> Tensors:
    tensors, names = {}, IN_A_LAYER | (IN_A_GEMMA_LAYER if architecture == "gemma3" else {})
    for name, values in _with_experts_stacked(_weights(folder)).items():
        if "vision_model" in name or "connector" in name:
            continue
        module, leaf = name.rsplit(".", 1)
        layer = re.search(r"layers\.(\d+)\.(.*)", module)
        if architecture == "llama" and module.endswith(("q_proj", "k_proj")):
            heads = config["num_attention_heads" if module.endswith("q_proj") else "num_key_value_heads"]
            values = np.stack(np.split(values.reshape(heads, len(values) // heads, -1), 2, 1), 2).reshape(values.shape)
        if architecture == "gemma3" and module.endswith("norm"):
            values = values + 1
        own = f"blk.{layer[1]}.{names[layer[2]]}" if layer else OUTSIDE_LAYERS[module.rsplit(".", 1)[-1]]
        tensors[f"{own}.{leaf}"] = values
    return tensors


def _add_vocabulary(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read(folder, "tokenizer.json")
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    spelled = {at: token for token, at in tokenizer["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in json.dumps(tokenizer["pre_tokenizer"]) else "qwen2")
    writer.add_token_list([spelled.get(at, f"[PAD{at}]") for at in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if at in added else gguf.TokenType.NORMAL for at in ids])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    end = _read(folder, "tokenizer_config.json")["eos_token"]
    writer.add_eos_token_id(next(at for at, token in added.items() if token == end))
    writer.add_add_bos_token(False)
    if (folder / "chat_template.jinja").exists():
        writer.add_chat_template((folder / "chat_template.jinja").read_text())
    elif template := _read(folder, "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def _finish(writer: Any, settings: dict[str, Any], tensors: Tensors, kind: str) -> None:
    for key, value in settings.items():
        if value is not None:
            (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(key, value)
    for name, values in tensors.items():
        is_matrix = values.ndim in (2, 3) and not any(part in name for part in ("position_embd", "gate_inp"))
        own = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(
    folder: Path,
    out: Path,
    kind: str = "F32",
    edit: Callable[[Tensors], object] | None = None,
    settings: dict[str, Any] | None = None,
) -> Path:
    """`edit` changes the tensors before they are quantised, and `settings` replace the converter's own."""
    config = _read(folder, "config.json")
    config = config.get("text_config", config)
    architecture = ARCHITECTURES[config["model_type"]]
    rope = config.get("rope_parameters") or config
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config["sliding_window"] if architecture == "gemma3" else None,
        "rope.freq_base": float(rope.get("full_attention", rope)["rope_theta"]),
        "expert_count": config.get("num_experts", config.get("num_local_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        **(settings or {}),
    }
    writer, tensors = gguf.GGUFWriter(out, architecture), _decoder_tensors(folder, config, architecture)
    _add_vocabulary(writer, folder, config)
    if edit:
        edit(tensors)
    _finish(writer, {f"{architecture}.{key}": value for key, value in own.items()}, tensors, kind)
    return out


def write_projector(
    folder: Path, out: Path, kind: str = "F32", edit: Callable[[Tensors], object] | None = None
) -> Path:
    """SmolVLM's tower and connector."""
    config, pictures = _read(folder, "config.json"), _read(folder, "preprocessor_config.json")
    vision, tensors = config["vision_config"], {}
    for name, values in _weights(folder).items():
        if found := re.fullmatch(r"model\.(?:vision_model|connector)\.(?:encoder\.layers\.(\d+)\.)?(.*)\.(\w+)", name):
            layer = f"v.blk.{found[1]}." if found[1] else ""
            tensors[f"{layer}{IN_THE_TOWER[found[2]]}.{found[3]}"] = values
    own = {
        "block_count": sum(name.endswith("ln1.weight") for name in tensors),
        "image_size": vision["image_size"],
        "preproc_image_size": pictures["size"]["longest_edge"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": len(tensors["v.blk.0.ffn_up.weight"]),
        "projection_dim": config["text_config"]["hidden_size"],
        "attention.head_count": vision["num_attention_heads"],
        "attention.layer_norm_epsilon": vision.get("layer_norm_eps", 1e-6),
        "projector.scale_factor": config["scale_factor"],
    }
    writer = gguf.GGUFWriter(out, "clip")
    writer.add_clip_projector_type("idefics3")
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(pictures["image_mean"])
    writer.add_vision_image_std(pictures["image_std"])
    if edit:
        edit(tensors)
    _finish(writer, {f"clip.vision.{key}": value for key, value in own.items()}, tensors, kind)
    return out
