"""Faults that are smaller than bf16's rounding, in published models."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers

import forked
from sweep import record

SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURE = Path(__file__).parents[2] / "fixtures/pictures/large.png"
PROMPT = "The keeper counted the ships, trimmed the lamp and wrote down the wind. What did he do second, and why?"


def _honest(port: Any) -> None:
    pass


def _tower_epsilon(port: Any) -> None:
    for module in port.model.vision_model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-5


def _tower_erf(port: Any) -> None:
    for layer in port.model.vision_model.encoder.layers:
        layer.mlp.activation_fn = torch.nn.GELU()


def _scaled(output: torch.Tensor, factor: float) -> torch.Tensor:
    return (output.float() * factor).to(output.dtype)


def _mlp_gain(port: Any) -> None:
    port.model.layers[12].mlp.register_forward_hook(lambda _, args, own: _scaled(own, 1.01))


def _decode_gain(port: Any) -> None:
    port.model.layers[12].mlp.register_forward_hook(lambda _, args, own: _scaled(own, 1.05 if own.shape[1] == 1 else 1))


@dataclass
class Trial:
    title: str
    model: str
    plant: Callable[[Any], None]
    # What the stage's name, the cause's name and its detail must match together. None if the port is honest.
    expected: str | None = None


TRIALS = [
    Trial("SmolVLM, honest", SMOLVLM, _honest),
    Trial("SmolVLM's tower has epsilon 1e-5", SMOLVLM, _tower_epsilon, r"vision_model.* norm-epsilon .*1e-5"),
    Trial("SmolVLM's tower has erf GELU", SMOLVLM, _tower_erf, r"vision_model.* activation .*is erf GELU"),
    Trial("SmolLM2, honest", SMOLLM, _honest),
    Trial("one MLP of SmolLM2 is 1% too large", SMOLLM, _mlp_gain, r"^model.layers.12 module-gain .*`mlp`"),
    Trial("it is 5% too large in decode steps", SMOLLM, _decode_gain, r"^step.*layers.12 module-gain .*`mlp`"),
]


def _record(trial: Trial, picture: Path, path: Path) -> None:
    transformers.logging.disable_progress_bar()
    has_tower = trial.model == SMOLVLM
    loader = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    port = loader.from_pretrained(trial.model, dtype=torch.bfloat16)
    trial.plant(port)
    processor = transformers.AutoProcessor.from_pretrained(trial.model, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": PROMPT}] if has_tower else PROMPT
    text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    pictures = {"images": [PIL.Image.open(picture)]} if has_tower else {}
    record(port, dict(processor(text=text, **pictures, return_tensors="pt")), path, steps=0 if has_tower else 4)


def _is_right(trial: Trial, picture: Path) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.safetensors")
        forked.call(_record, trial, picture, trace)
        result = forked.run("run", "--model", trial.model, "--trace", trace, "--out", Path(scratch, "report"))
        breach = result.report["first_breach"] if result.code == 1 else None
    cause = breach and breach["cause"]
    found = f"{breach['stage']} {cause['name']} {cause['detail']}" if breach and cause and cause["confirmed"] else ""
    print(f"published, bf16, {trial.title}: {found or f'exit {result.code}'}", flush=True)
    return bool(re.search(trial.expected, found)) if trial.expected else result.code == 0


def are_right(picture: Path) -> bool:
    outcomes = [_is_right(trial, picture) for trial in TRIALS]
    return all(outcomes)
