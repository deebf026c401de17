"""Writes the checkpoints and traces that the oracle's part judges. Usage: JOB FOLDER ARGUMENT."""

import json
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers
from safetensors.torch import save_file

import sweep

from .measure import PROMPT, ROUNDS, picture

# 0.4 GiB of experts in each layer.
EXPERTS = {"hidden_size": 1024, "moe_intermediate_size": 1088, "num_experts": 64, "num_experts_per_tok": 4}


def smolvlm(folder: Path, name: str) -> dict[str, float]:
    """One picture as one tile, and a short question."""
    torch.set_num_threads(1)
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = dict(processor(text=text, images=[PIL.Image.open(picture(folder, 512, 512))], return_tensors="pt"))
    load = transformers.AutoModelForImageTextToText.from_pretrained
    sweep.record(load(name, dtype=torch.bfloat16), inputs, folder / "bf16.safetensors", steps=0)
    # With fused attention the trace would be bit for bit what `--fast` computes, and need no further test.
    model = load(name, dtype=torch.float32, attn_implementation="eager")
    sweep.record(model, inputs, folder / "f32.safetensors", steps=0)
    save_file({"input.unknown": torch.zeros(1), "lm_head": torch.rand(9)}, folder / "unfit.safetensors")
    with torch.no_grad():
        passes = timeit.repeat(lambda: model(**inputs), timer=time.process_time, repeat=ROUNDS, number=1)
    return {"eager_seconds": min(passes)}


def _as_published(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Three matrices for each expert, which transformers fuses as it loads them."""
    apart = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - apart.keys():
        prefix, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrix in enumerate(tensors[name]):
            for part, weight in zip(parts, matrix.chunk(len(parts)), strict=True):
                apart[f"{prefix}.{expert}.{part}.weight"] = weight.clone()
    return apart


def _seeded(shape: torch.Size) -> torch.Tensor:
    spread = (3 / shape[-1]) ** 0.5
    return (
        torch.ones(shape) if len(shape) == 1 else torch.empty(shape, dtype=torch.bfloat16).uniform_(-spread, spread)
    ).bfloat16()


def experts(folder: Path, layers: str) -> None:
    """Written a layer at a time, and twice: the port gets a copy that is fused already, which it need only map."""
    torch.manual_seed(0)
    architecture = sweep.ARCHITECTURES["qwen3_moe"]
    settings = architecture.settings | EXPERTS | {"num_hidden_layers": int(layers)}
    config = transformers.Qwen3MoeConfig(**settings, architectures=[architecture.model_class])
    with torch.device("meta"):
        outline = transformers.Qwen3MoeForCausalLM(config).state_dict()
    shards: dict[str, list[str]] = {}
    for name in outline:
        shards.setdefault(f"{name.split('.')[2] if '.layers.' in name else 'ends'}.safetensors", []).append(name)
    places: dict[str, dict[str, str]] = {"fused": {}, "model": {}}
    for copy in places:
        config.save_pretrained(folder / copy)
    for shard, names in shards.items():
        fused = {name: _seeded(outline[name].shape) for name in names}
        for copy, tensors in {"fused": fused, "model": _as_published(fused)}.items():
            save_file(tensors, folder / copy / shard, {"format": "pt"})
            places[copy] |= dict.fromkeys(tensors, shard)
    for copy, weight_map in places.items():
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / copy / "model.safetensors.index.json").write_text(json.dumps(index))
    port = sweep.load_port(architecture, folder / "fused", "bf16")
    sweep.record(port, architecture.inputs(0), folder / "trace.safetensors", steps=1)


def long(folder: Path, tokens: str) -> None:
    architecture = sweep.ARCHITECTURES["llama"].with_settings(max_position_embeddings=16384)
    sweep.save_checkpoint(architecture, folder / "model", seed=0)
    port = sweep.load_port(architecture, folder / "model", "f32")
    sweep.record(port, {"input_ids": sweep.inputs.tokens(int(tokens))}, folder / "trace.safetensors", steps=1)


if __name__ == "__main__":
    jobs: dict[str, Any] = {"smolvlm": smolvlm, "experts": experts, "long": long}
    print(json.dumps(jobs[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])))
