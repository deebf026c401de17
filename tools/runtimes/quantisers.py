"""Quantises checkpoints with the tools that people use. It runs in the environment that has them.

python quantisers.py FORMAT CHECKPOINT OUT [FORMAT CHECKPOINT OUT]...
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def _mlx(folder: str, out: str, **options: Any) -> None:
    import mlx_lm

    mlx_lm.convert(folder, out, **options)


def _bitsandbytes(folder: str, out: str, **options: Any) -> None:
    import transformers

    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    model.save_pretrained(out)


def _compressed_tensors(folder: str, out: str, scheme: str) -> None:
    """Each scale comes from the range of its weights, as llm-compressor's default observer has it."""
    import torch
    import transformers
    from compressed_tensors import ModelCompressor, quantization  # type: ignore[import-not-found]
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # type: ignore[import-not-found]

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        weight, arguments = module.weight.data, module.quantization_scheme.weights
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        whole = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale=whole)
        found = {
            "weight_scale": scale,
            "weight_zero_point": zero,
            "weight_global_scale": whole,
            "input_global_scale": torch.ones(1),
        }
        for name, values in found.items():
            if hasattr(module, name):
                getattr(module, name).data.copy_(values.reshape(getattr(module, name).shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)


def _genai(folder: str, out: str, precision: str) -> None:
    words = [
        "-i",
        folder,
        "-o",
        out,
        "-p",
        precision,
        "-e",
        "cpu",
        "-c",
        f"{out}.cache",
        "--extra_options",
        "hf_token=false",
    ]
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *words], check=True)


_SCHEMES = ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16")
FORMATS: dict[str, Callable[[str, str], None]] = {
    "mlx": _mlx,
    **{f"mlx-{bits}": partial(_mlx, quantize=True, q_bits=bits) for bits in (2, 3, 4, 6, 8)},
    **{f"mlx-{mode}": partial(_mlx, quantize=True, q_mode=mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
    "bitsandbytes-int8": partial(_bitsandbytes, load_in_8bit=True),
    "bitsandbytes-fp4": partial(_bitsandbytes, load_in_4bit=True),
    "bitsandbytes-nf4": partial(
        _bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    **{f"compressed-{scheme}": partial(_compressed_tensors, scheme=scheme) for scheme in _SCHEMES},
    **{f"genai-{precision}": partial(_genai, precision=precision) for precision in ("fp32", "int4")},
}


def quantise(python: Path, jobs: list[tuple[str, Path, Path]]) -> None:
    """All in one process, since the imports take longer than the work."""
    done = subprocess.run(
        [python, __file__, *(word for job in jobs for word in job)],
        capture_output=True,
        text=True,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


if __name__ == "__main__":
    for at in range(1, len(sys.argv), 3):
        FORMATS[sys.argv[at]](*sys.argv[at + 1 : at + 3])
