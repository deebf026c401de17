"""Small seeded checkpoints, wide enough for every block format."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def seed_weights(model: Any, seed: int = 0) -> None:
    """transformers' own start leaves attention nearly uniform, and every norm and bias alike."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.data = noise * (1.0 if "emb" in name and weight.ndim == 2 else weight[0].numel() ** -0.5)
        else:
            weight.data = weight.data + 0.2 * noise


def save_seeded(folder: Path, model_type: str, tokenizer: Path, seed: int = 0, **settings: Any) -> Path:
    """`tokenizer` is a fixture's folder."""
    is_encoder = model_type == "bert"
    own = {} if is_encoder or model_type == "gpt2" else {"num_key_value_heads": 2, "head_dim": 64}
    tokens = {"bos_token_id": 509, "eos_token_id": 511, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **own, **tokens, **settings})
    model = (transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM).from_config(config)
    seed_weights(model, seed)
    model.save_pretrained(folder)
    for file in TOKENIZER_FILES[: 2 if is_encoder else 3]:
        shutil.copy(tokenizer / file, folder)
    return folder
