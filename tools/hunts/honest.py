"""Ports with no fault, which no number of inputs may fail."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import forked

from .faults import SIZES
from .planted import NUMPY_PORT, checkpoint

Words = tuple[object, ...]
TORCH_PORT = """\
import torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.{dtype}, attn_implementation="sdpa")
"""


def numpy(folder: Path) -> Words:
    model = checkpoint(folder, "mistral", **SIZES, sliding_window=20)
    os.environ["MODEL"] = str(model)
    return "--model", model, "--port", "python", "--artifact", NUMPY_PORT


def torch_sdpa(dtype: str, folder: Path) -> Words:
    model, file = checkpoint(folder, "qwen3", **SIZES), folder / "torch_port.py"
    file.write_text(TORCH_PORT.format(model=str(model), dtype=dtype), encoding="utf-8")
    return "--model", model, "--port", "python", "--artifact", file


def mlx_lm(dtype: str, folder: Path) -> Words:
    return "--model", checkpoint(folder, "llama", **SIZES), "--port", "mlx-lm", "--dtype", dtype


def iree(dtype: str, _: Path) -> Words:
    return "--family", "llama", "--geometry", "shallow", "--dtype", dtype


def llama_cpp(kind: str, folder: Path) -> Words:
    from runtimes.to_gguf import write_gguf

    os.environ.setdefault("LLAMA_CPP", str(Path(__file__).parents[2] / "target/llama.cpp"))
    model = checkpoint(folder, "llama", **SIZES)
    return "--model", model, "--port", "llama.cpp", "--artifact", write_gguf(model, folder / f"{kind}.gguf", kind)


def onnx(folder: Path) -> Words:
    from runtimes.to_onnx import export, load

    model = checkpoint(folder, "llama", **SIZES)
    return "--model", model, "--port", "onnx", "--artifact", export(load(model), folder / "model.onnx")


PORTS: dict[str, Callable[[Path], Words]] = {
    "numpy-f32": numpy,
    "torch-f32": partial(torch_sdpa, "float32"),
    "torch-bf16": partial(torch_sdpa, "bfloat16"),
    "mlx-lm-f32": partial(mlx_lm, "f32"),
    "mlx-lm-bf16": partial(mlx_lm, "bf16"),
    "iree-f32": partial(iree, "f32"),
    "iree-bf16": partial(iree, "bf16"),
    "llama.cpp-f32": partial(llama_cpp, "F32"),
    "llama.cpp-bf16": partial(llama_cpp, "BF16"),
    "onnx-f32": onnx,
}


def score(port: str, folder: Path, seed: int, inputs: int, most_tokens: int) -> bool:
    limits = ("--max-inputs", inputs, "--max-tokens", most_tokens, "--seed", seed, "--threads", 1)
    result = forked.run("hunt", *PORTS[port](folder), *limits, "--no-diagnosis", "--out", folder / port)
    if result.code != 0:
        print(f"ALARM   {port}: {result}", flush=True)
        return False
    hunt = result.report["hunt"]
    counts = ", ".join(f"{hunt[key]} {key}" for key in ("inputs", "calls", "tokens", "dismissed", "skipped"))
    print(f"passed  {port}: {counts}, in {hunt['seconds']:.0f} s", flush=True)
    return True
