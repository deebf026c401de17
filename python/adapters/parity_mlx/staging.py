"""A copy of the checkpoint in the layout that mlx-vlm reads: the published one, not transformers 5's.

Only names and nesting change. No value is filled in, so a default that mlx-vlm gets wrong stays visible.
"""

import json
import re
from pathlib import Path
from typing import Any

import mlx.core as mx

INDEX = "model.safetensors.index.json"

# A pattern for the start of a weight's name, and what takes its place. The first match wins.
_QWEN_NAMES = {r"model\.visual\.": "visual.", r"model\.language_model\.": "model."}
_NAMES = {
    "qwen2_5_vl": _QWEN_NAMES,
    "qwen2_vl": _QWEN_NAMES,
    "youtu_vl": {},
    "llava": {
        r"(model\.)?vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
        r"model\.multi_modal_projector\.": "multi_modal_projector.",
        r"model\.language_model\.": "language_model.model.",
        r"lm_head\.": "language_model.lm_head.",
    },
}


def _convert_config(family: str, config: dict[str, Any]) -> list[str]:
    changes = []
    if family != "llava" and "text_config" in config:
        text = config.pop("text_config")
        config.update({key: value for key, value in text.items() if key not in ("model_type", "architectures")})
        changes.append("The keys of text_config were moved to the root of config.json.")
    text = config.get("text_config", config)
    if rope := text.pop("rope_parameters", None):
        if "rope_theta" in rope:
            text["rope_theta"] = rope.pop("rope_theta")
        kind = rope.get("type", rope.get("rope_type", "default"))
        text["rope_scaling"] = {**rope, "type": kind} if kind != "default" or "mrope_section" in rope else None
        changes.append("rope_parameters was split into rope_theta and rope_scaling.")
    vision = config.get("vision_config", {})
    if vision.get("model_type") == f"{family}_vision":
        vision["model_type"] = family
        changes.append(f"vision_config.model_type was changed from {family}_vision to {family}.")
    return changes


def _published_name(family: str, name: str) -> str:
    for pattern, start in _NAMES[family].items():
        if found := re.match(pattern, name):
            return start + name[found.end() :]
    return name


def _convert_weights(family: str, folder: Path, staged: Path) -> list[str]:
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    renamed = [name for name in shards if _published_name(family, name) != name]
    if not renamed:
        return []
    for shard in set(shards.values()):
        weights: Any = mx.load(str(folder / shard))
        mx.save_safetensors(str(staged / shard), {_published_name(family, name): weights[name] for name in weights})
    index = {"weight_map": {_published_name(family, name): shard for name, shard in shards.items()}}
    (staged / INDEX).write_text(json.dumps(index))
    return [f"{len(renamed)} weights were renamed, such as {renamed[0]} to {_published_name(family, renamed[0])}."]


def stage(family: str, folder: Path, staged: Path) -> list[str]:
    """Fills the empty folder `staged`, with links where nothing changes. Returns a sentence for each change."""
    config = json.loads((folder / "config.json").read_text())
    changes = _convert_config(family, config) + _convert_weights(family, folder, staged)
    (staged / "config.json").write_text(json.dumps(config))
    for file in folder.iterdir():
        if not (staged / file.name).exists():
            (staged / file.name).symlink_to(file.resolve())
    return changes
