"""Records honest traces of small seeded models in a GPU's arithmetic, to be judged on any machine.

    python gpu_traces.py OUT                      # needs torch, transformers 5.17 or later, and parity-recorder
    parity gate --config OUT/parity.toml          # every run is honest, so each FAIL is a false alarm

Parity itself need not be installed where this runs.
"""

import argparse
import functools
import json
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity_recorder import Recorder

PROMPT_TOKENS, DECODE_STEPS = 96, 3
FP8, FP8_PEAK = torch.float8_e4m3fn, 448.0
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 256, "num_key_value_heads": 2, "head_dim": 64, "bos_token_id": 1, "eos_token_id": 2}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | MIXTURE),
    "siglip": ("SiglipVisionModel", SIZES | {"image_size": 80, "patch_size": 8, "vision_use_head": False}),
}


@contextmanager
def tf32_products(is_on: bool) -> Iterator[None]:
    """torch's default is off for matrix products and on for convolutions."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32" if is_on else "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def blocks_of(model: Any) -> list[Any]:
    return [module for path, module in model.named_modules() if path.split(".")[-2:-1] == ["layers"]]


def compile_blocks(model: Any, backend: str) -> None:
    """One at a time, so that the recorder's hooks stay outside the compiled code."""
    for block in blocks_of(model):
        block.forward = torch.compile(block.forward, backend=backend)


def multiply_in_fp8(model: Any, _: str) -> None:
    def product(linear: Any, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).float()
        scale = rows.abs().amax() / FP8_PEAK
        # The seeded weights are FP8 values times a power of two, so this loses nothing.
        weight, weight_scale = (linear.weight * 256).to(FP8), torch.full_like(scale, 1 / 256)
        output = torch._scaled_mm((rows / scale).to(FP8), weight.T, scale, weight_scale, out_dtype=inputs.dtype)
        return output.unflatten(0, inputs.shape[:-1])

    for block in blocks_of(model):
        for linear in (module for module in block.modules() if isinstance(module, torch.nn.Linear)):
            linear.forward = functools.partial(product, linear)  # type: ignore[method-assign]


@dataclass(frozen=True)
class Arithmetic:
    dtype: torch.dtype
    attention: str = "eager"
    is_tf32: bool = False
    kernels: Callable[[], AbstractContextManager[Any]] = nullcontext
    edit: Callable[[Any, str], None] | None = None
    # The `[dtype]` table of its map.
    roundings: str = ""
    models: tuple[str, ...] = tuple(MODELS)


ARITHMETICS = {
    "f32": Arithmetic(torch.float32),
    "bf16": Arithmetic(torch.bfloat16),
    "f16": Arithmetic(torch.float16),
    # TF32 keeps as many digits of its operands as f16 has.
    "tf32": Arithmetic(torch.float32, is_tf32=True, roundings='"*" = "f16_inputs"\nattention = "f16"'),
    "flash": Arithmetic(torch.bfloat16, "sdpa", kernels=lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
    "compiled": Arithmetic(torch.bfloat16, "sdpa", edit=compile_blocks, models=("llama", "siglip")),
    "fp8": Arithmetic(torch.bfloat16, edit=multiply_in_fp8, roundings='"*_proj" = "fp8"', models=("llama",)),
}


def save_model(name: str, folder: Path, seed: int) -> None:
    """transformers' own start leaves attention nearly uniform, and every norm alike."""
    torch.manual_seed(seed)
    kind = getattr(transformers, MODELS[name][0])
    model = kind(kind.config_class(**MODELS[name][1]))
    for path, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        if weight.ndim == 1:
            weight.data += 0.2 * noise
        elif "embed" in path and weight.ndim == 2:
            weight.data = noise
        else:
            inputs = weight[0].numel() if weight.ndim == 4 else weight.shape[-1]
            weight.data = (noise * inputs**-0.5 * 256).to(FP8).float() / 256
    model.bfloat16().save_pretrained(folder)


@torch.no_grad()
def record(name: str, arithmetic: Arithmetic, folder: Path, args: argparse.Namespace) -> Recorder:
    options = {"dtype": arithmetic.dtype, "attn_implementation": arithmetic.attention}
    model = getattr(transformers, MODELS[name][0]).from_pretrained(folder, **options).to(args.device)
    if arithmetic.edit:
        arithmetic.edit(model, args.compiler)
    torch.manual_seed(args.seed)
    recorder = Recorder()
    with tf32_products(arithmetic.is_tf32), arithmetic.kernels(), recorder.attach(model):
        if model.main_input_name == "pixel_values":
            edge = model.config.image_size
            model(pixel_values=torch.randn(1, 3, edge, edge).to(args.device, arithmetic.dtype))
        else:
            ids = torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS)).to(args.device)
            count = {"min_new_tokens": DECODE_STEPS + 1, "max_new_tokens": DECODE_STEPS + 1}
            model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **count)
    return recorder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
    parser.add_argument(
        "--only", action="append", choices=[*ARITHMETICS], help="FP8 needs an Ada or Hopper GPU, or later"
    )
    parser.add_argument("--model", action="append", choices=[*MODELS])
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists. Name a new folder.")
    is_cuda = torch.device(args.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the recipe without one, give --device cpu.")

    transformers.logging.disable_progress_bar()
    device = torch.cuda.get_device_name(args.device) if is_cuda else f"{args.device} ({platform.machine()})"
    config = f"# Recorded on {device}, with torch {torch.__version__} and transformers {transformers.__version__}.\n"
    config += "schema = 1\n"
    for name in args.model or MODELS:
        save_model(name, args.out / name, args.seed)
        for title in args.only or ARITHMETICS:
            arithmetic, trace = ARITHMETICS[title], f"traces/{name}/{title}.safetensors"
            if name not in arithmetic.models:
                continue
            (args.out / trace).parent.mkdir(parents=True, exist_ok=True)
            record(name, arithmetic, args.out / name, args).save(args.out / trace)
            config += f"\n[[run]]\nmodels = {json.dumps([name])}\ntraces = {json.dumps([trace])}\n"
            if arithmetic.roundings:
                (args.out / f"{title}.toml").write_text(f"[dtype]\n{arithmetic.roundings}\n", encoding="utf-8")
                config += f'map = "{title}.toml"\n'
            # After each trace, so that a kernel which this GPU lacks loses none of the others.
            (args.out / "parity.toml").write_text(config, encoding="utf-8")
            print(f"recorded {trace}", flush=True)


if __name__ == "__main__":
    main()
