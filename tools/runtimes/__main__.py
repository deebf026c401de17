"""Judges published checkpoints on llama.cpp and ONNX Runtime, and every kind of converted file against its twin."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download, snapshot_download

import forked

from .converters import to_gguf, to_onnx
from .files import file_trials
from .openvino_trials import openvino_trials
from .to_gguf import Tensors, importance, quantise, rewrite

SMOLLM, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
LLAMA_CPP = Path(os.environ.setdefault("LLAMA_CPP", str(Path(__file__).parents[2] / "target/llama.cpp")))
WHISPER = "openai/whisper-tiny"
SENTENCE = "On day {}, the keeper counted the ships, trimmed the lamp and wrote down the wind. "
# The chat template adds a system prompt of its own.
PROMPTS = {"short": "What is the capital of France, and why?", "long": "".join(map(SENTENCE.format, range(28)))}


@dataclass
class Trial:
    name: str
    model: str
    port: str
    make: Callable[[], Path]
    words: tuple[str, ...] = ()
    # The stage at which it must fail, if it is faulty.
    breach: str | None = None


def snapshot(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def llama_trials(scratch: Path) -> Iterator[Trial]:
    @cache
    def plain() -> Path:
        return to_gguf(snapshot(SMOLLM), scratch / "F32.gguf")

    @cache
    def quantised(kind: str) -> Path:
        return plain() if kind == "F32" else quantise(LLAMA_CPP, plain(), scratch / f"{kind}.gguf", kind)

    def weighted() -> Path:
        matrix = importance(LLAMA_CPP, plain(), Path(__file__).parents[2] / "README.md", scratch / "importance.gguf")
        return quantise(LLAMA_CPP, plain(), scratch / "weighted.gguf", "Q4_K_M", "--imatrix", matrix)

    def faulty(**fault: Any) -> Callable[[], Path]:
        return lambda: rewrite(plain(), scratch / "faulty.gguf", "Q4_0", **fault)

    def swap(tensors: Tensors) -> None:
        gate, up = "blk.9.ffn_gate.weight", "blk.9.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    def copy(tensors: Tensors) -> None:
        tensors["blk.9.attn_v.weight"] = tensors["blk.8.attn_v.weight"]

    for kind in ("F32", "F16", "Q8_0", "Q4_0", "Q4_K_M"):
        for length, prompt in PROMPTS.items():
            yield Trial(f"{kind} {length}", SMOLLM, "llama.cpp", partial(quantised, kind), ("--prompt", prompt))
    yield Trial("Q4_K_M with an importance matrix", SMOLLM, "llama.cpp", weighted)
    faults = {
        "epsilon": (faulty(settings={"attention.layer_norm_rms_epsilon": 1e-6}), "config.rms_norm_eps"),
        "theta": (faulty(settings={"rope.freq_base": 1e4}), "config.rope_theta"),
        "scale": (faulty(settings={"attention.scale": 576**-0.5}), "config.attention_scale"),
        "swap": (faulty(edit=swap), "weights.model.layers.9.mlp.gate_proj.weight"),
        "copy": (faulty(edit=copy), "weights.model.layers.9.self_attn.v_proj.weight"),
    }
    for name, (make, stage) in faults.items():
        yield Trial(f"Q4_0 with a wrong {name}", SMOLLM, "llama.cpp", make, breach=stage)


def onnx_trials(scratch: Path) -> Iterator[Trial]:
    def published(file: str) -> Path:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))

    def with_a_wrong_scale() -> Path:
        model = onnx.load(published("model_quantized"))
        divisions = [node for node in model.graph.node if node.op_type == "Div" and "attention/self" in node.name]
        divisor = onnx.helper.make_tensor("wrong divisor", onnx.TensorProto.FLOAT, [], [384**0.5])
        model.graph.initializer.append(divisor)
        divisions[3].input[1] = divisor.name
        onnx.save(model, scratch / "faulty.onnx")
        return scratch / "faulty.onnx"

    def whisper() -> Path:
        to_onnx((snapshot(WHISPER), scratch, {"task": "automatic-speech-recognition-with-past"}))
        return scratch / "onnx"

    yield Trial("whisper-tiny from optimum", WHISPER, "onnx", whisper)
    for file in ("model", "model_quantized"):
        yield Trial(f"MiniLM {file}", MINILM, "onnx", partial(published, file))
    yield Trial("MiniLM with a wrong scale", MINILM, "onnx", with_a_wrong_scale, breach="encoder.layer.3")


def nearest_limit(stages: list[dict[str, Any]]) -> str:
    figures = [
        (own["ratio"] / own["limit"], stage["name"], own) for stage in stages for own in stage.get("statistics", ())
    ]
    share, name, own = max(figures, key=lambda figure: figure[0])
    return f"{share:.0%} of the {own['name']} limit ({own['ratio']:.2f} floors) at {name}"


def is_right(trial: Trial, out: Path) -> bool:
    words = ("--model", snapshot(trial.model), "--port", trial.port, "--artifact", trial.make(), *trial.words)
    result = forked.run("run", *words, "--out", out)
    if result.code > 1:
        print(f"{trial.name}: {result}")
        return False
    first, stages = result.report["first_breach"], result.report["cases"][0]["stages"]
    print(f"{trial.name}: {result.report['verdict']}")
    if first:
        print(f"  {first['stage']} {first['message']} {first['cause']}")
        return first["stage"] == trial.breach and bool(first["cause"] and first["cause"]["confirmed"])
    print("  weights:", nearest_limit([stage for stage in stages if stage["id"]["role"] == "weight"]))
    print("  model:  ", nearest_limit([stage for stage in stages if stage["id"]["role"] not in ("weight", "setting")]))
    print(*(f"  {line}\n" for line in result.stdout.splitlines() if "KL divergence" in line), end="", flush=True)
    return trial.breach is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="run the trials whose names hold one of these")
    parser.add_argument("--out", type=Path, help="keep the reports in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        runs: list[tuple[str, Callable[[Path], bool]]] = [
            (trial.name, partial(is_right, trial)) for trial in (*llama_trials(scratch), *onnx_trials(scratch))
        ]
        chosen = {
            name: judge
            for name, judge in (*runs, *openvino_trials(), *file_trials())
            if any(word in name for word in arguments.only)
        }
        wrong = [name for name, judge in chosen.items() if not judge((arguments.out or scratch) / name)]
    sys.exit(f"wrong: {', '.join(wrong)}" if wrong else 0 if chosen else "--only matches no trial")


if __name__ == "__main__":
    main()
