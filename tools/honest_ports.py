"""Honest ports that are not parity's: Hugging Face's own models, computed in other ways."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import safetensors.torch
import torch
import transformers

import parity

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
NORM_WIDTH = 4096


def limit_to_avx2() -> None:
    """Both libraries read these at their first use, so this must come before any arithmetic."""
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")


@torch.no_grad()
def record(model: str, dtype: str, prompt: str, picture: Path | None, out: Path, attention: str, threads: int) -> None:
    """The prompt and two decode steps, block by block, with the cache."""
    torch.set_num_threads(threads)
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    port = model_class.from_pretrained(model, dtype=DTYPES[dtype], attn_implementation=attention)
    processor = transformers.AutoProcessor.from_pretrained(model)
    content: Any = (
        [{"type": "image", "image": PIL.Image.open(picture)}, {"type": "text", "text": prompt}] if picture else prompt
    )
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template([{"role": "user", "content": content}], **options))
    recorder = parity.Recorder()
    with recorder.attach(port):
        for _ in range(3):
            output = port(**inputs, logits_to_keep=1)
            for at, layer in enumerate(output.cache.layers):
                recorder.record(f"kv.{at}.key", layer.keys)
                recorder.record(f"kv.{at}.value", layer.values)
            inputs = {"input_ids": output.logits.argmax(-1), "cache": output.cache}
    recorder.save(out)


def record_lone_norm(folder: Path, dtype: str, seed: int, out: Path) -> None:
    """A model that is one wide RMSNorm, and a port that sums its squares in a plain f32 loop."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": NORM_WIDTH, "num_hidden_layers": 0, "vocab_size": 8}
    transformers.LlamaConfig(architectures=["LlamaModel"], **sizes).save_pretrained(folder)
    weight = (1 + torch.randn(NORM_WIDTH) / 4).bfloat16()
    weights = {"norm.weight": weight, "embed_tokens.weight": torch.zeros(8, NORM_WIDTH).bfloat16()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")

    hidden = torch.randn(1, 64, NORM_WIDTH).to(DTYPES[dtype])
    squares = torch.from_numpy(np.cumsum(hidden.float().square().numpy(), axis=-1, dtype=np.float32)[..., -1:])
    recorder = parity.Recorder()
    recorder.record("input.inputs_embeds", hidden)
    recorder.record("norm", (hidden.float() / (squares / NORM_WIDTH + 1e-6).sqrt() * weight.float()).to(hidden.dtype))
    recorder.save(out)


def record_in_jax(folder: Path, kind: str, dtype: str, seeds: range, width: int = 96) -> None:
    """A seeded model and its trace in `folder/SEED`, for each seed. Sizes stay the same, so JAX compiles once."""
    # JAX starts threads, so only a fork that is about to use it may import it.
    import jax_ports

    transformers.logging.disable_progress_bar()
    for seed in seeds:
        torch.manual_seed(seed)
        sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3}
        sizes |= {"num_hidden_layers": 3, "num_attention_heads": 4}
        activation = ("gelu_pytorch_tanh", "gelu", "silu")[seed % (3 if kind == "llama" else 2)]
        model: Any
        if kind == "llama":
            config = transformers.LlamaConfig(vocab_size=256, num_key_value_heads=2, hidden_act=activation, **sizes)
            model = transformers.LlamaForCausalLM(config)
        else:
            picture = {"image_size": 128, "patch_size": 4, "vision_use_head": False}
            model = transformers.SiglipVisionModel(
                transformers.SiglipVisionConfig(hidden_act=activation, **picture, **sizes)
            )
        # Small embeddings make an epsilon count, and large weights reach an activation's tails.
        small, large = 10 ** -(2 * float(torch.rand(()))), 0.5 + float(torch.rand(()))
        for name, weight in model.named_parameters():
            size = weight[0].numel() ** -0.5 * large if weight.ndim > 1 else 0.1
            base = 1 if "norm" in name and name.endswith("weight") else 0
            weight.data = base + torch.randn(weight.shape) * size * (small if "embed" in name else 1)
        model.bfloat16().save_pretrained(folder / str(seed) / "model", save_original_format=False)
        port: Any = (jax_ports.Llama if kind == "llama" else jax_ports.Siglip)(folder / str(seed) / "model", dtype)
        ids = [torch.randint(256, (1, count)).numpy() for count in (200, 1, 1, 1)]
        port.run(ids if kind == "llama" else torch.randn(1, 3, 128, 128).numpy())
        port.recorder.save(folder / str(seed) / "trace.safetensors")
