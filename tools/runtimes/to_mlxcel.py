"""Writes the IREE port's stages in the layout of mlxcel's captures."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import load_file

import forked

Arrays = dict[str, NDArray[Any]]


def kept_stages(folder: Path) -> Arrays:
    """`folder` holds one case's tensors, from a run with --keep-tensors."""
    tensors = {file.stem: load_file(file)["actual"] for file in folder.iterdir()}
    return {name: (own.float() if own.is_floating_point() else own.int()).numpy() for name, own in tensors.items()}


def _count(stages: Arrays, prefix: str) -> int:
    return sum(name.startswith(prefix) for name in stages)


def youtu_arrays(stages: Arrays, config: dict[str, Any]) -> Arrays:
    order, patches, full = stages["window_index"], stages["patches"], config["vision_config"]["fullatt_block_indexes"]
    quarter = stages["vision.rope"].shape[1] // 4
    cosines, sines = stages["vision.rope"][:, :quarter], stages["vision.rope"][:, 2 * quarter : 3 * quarter]
    cache = []
    for layer in range(_count(stages, "text.layer.")):
        latent, key = stages[f"kv.{layer}.key"][-1], stages[f"kv.{layer}.value"][-1]
        interleaved = key.reshape(2, -1).T.flatten()
        cache.append([np.concatenate([latent, 0 * key]), np.concatenate([0 * latent, interleaved])])
    ends = {
        "prefill_logits": stages["logits"].flatten(),
        "selected_kv": np.array(cache),
        "greedy_tokens": stages["tokens"],
    }
    return {
        "flattened_patches": patches,
        "patches.window_order": patches.reshape(len(order), -1)[order].reshape(patches.shape),
        "vision_rope.freqs": np.arctan2(sines, cosines),
        "patch_projection": stages["vision.embed"],
        "layer.0.window": stages["vision.layer.0"],
        **{f"layer.{block}.full": stages[f"vision.layer.{block}"] for block in full},
        "post_layernorm": stages["vision.norm"],
        "merger.window_order": stages["vision.merger"],
        "merger.restored_order": stages["vision.features"],
        "prepared_embeddings": stages["embeddings"],
        "expanded_input_ids": stages["input_ids"],
        "placeholder_positions": np.flatnonzero(stages["input_ids"] == config["image_token_id"]),
        "spatial_shapes": stages["grid"][:, 1:],
        "window_group_index": order,
        "reverse_group_index": np.argsort(order),
        "window_cu_seqlens": stages["cu_window_seqlens"],
        "full_cu_seqlens": stages["cu_seqlens"],
        **ends,
        **{f"reuse_{name}": values.copy() for name, values in ends.items()},
    }


def llava_arrays(stages: Arrays, config: dict[str, Any]) -> Arrays:
    blocks = (stages[f"vision.layer.{block}"] for block in range(_count(stages, "vision.layer.")))
    return {
        "processor_pixel_values": stages["patches"],
        "expanded_token_ids": stages["input_ids"],
        "positions": stages["position_ids"][0],
        "attention_mask": np.ones_like(stages["input_ids"]),
        **{f"vision_hidden_state_{at:02}": state[None] for at, state in enumerate([stages["vision.embed"], *blocks])},
        "projected_image_features": stages["vision.features"][None],
        "merged_embeddings": stages["embeddings"][None],
        "first_prefill_logits": stages["logits"].flatten(),
        "greedy_tokens": stages["tokens"],
    }


def iree_arrays(model: Path, scratch: Path, *words: object) -> Arrays:
    """Runs the IREE port on one request, which `words` give."""
    flags = ("--max-new-tokens", 2, "--keep-going", "--keep-tensors", "--no-diagnosis", "--threads", 1)
    result = forked.run("run", "--model", model, *words, *flags, "--out", scratch)
    if result.code > 1:
        raise RuntimeError(result.stderr)
    config = json.loads((model / "config.json").read_text())
    lay_out = youtu_arrays if config["model_type"] == "youtu_vl" else llava_arrays
    return lay_out(kept_stages(scratch / "tensors/custom"), config)


def write_capture(arrays: Arrays, out: Path) -> Path:
    out.mkdir(exist_ok=True)
    listed = {}
    for name, values in arrays.items():
        stored = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        (out / f"{name}.bin").write_bytes(stored.tobytes())
        listed[name] = {"file": f"{name}.bin", "dtype": stored.dtype.name, "shape": stored.shape}
    (out / "manifest.json").write_text(json.dumps({"case": {"name": "captured", "arrays": listed}}))
    return out
