"""Judges servers from outside: honest stand-ins, faulty ones, and llama-server with the published SmolLM2."""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import forked
from runtimes.converters import to_gguf
from runtimes.seeded import save_seeded
from runtimes.to_gguf import Tensors, quantise, rewrite, write_gguf

from .faults import FAULTS, Fault
from .llama_server import llama_server, speak_only_text
from .stand_in import DTYPES, Engine, serving

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_CPP = Path(os.environ.get("LLAMA_CPP") or Path(__file__).parents[2] / "target/llama.cpp")
SMALL = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": SMALL,
    "qwen2": SMALL,
    "qwen3": SMALL,
    "mistral": SMALL | {"sliding_window": 24},
    "gemma2": SMALL | {"sliding_window": 24, "query_pre_attn_scalar": 16},
    "mixtral": SMALL | {"num_local_experts": 4},
    "gpt2": {"hidden_size": 64},
}
IN_LLAMA_CPP = ("llama", "qwen2", "qwen3")


@dataclass
class Trial:
    name: str
    model: Path
    server: Callable[[], AbstractContextManager[str]]
    words: tuple[object, ...] = ()
    fault: Fault | None = None


@cache
def _tokenizer(scratch: Path) -> Path:
    forked.run("fixture", "--family", "llama", "--geometry", "shallow", "--out", scratch / "fixture")
    return scratch / "fixture"


def _stand_in(model: Path, dialect: str, dtype: str, fault: Fault | None = None, **config: Any) -> Any:
    engine = Engine(model, dialect, dtype, **config, **fault.config if fault else {})
    if fault:
        fault.edit(engine)
    return serving(engine)


def honest(scratch: Path, seeds: range) -> Iterator[Trial]:
    """Each seed draws its own model and server. One in five is llama-server."""
    for seed in seeds:
        chance, is_real = random.Random(seed), seed % 5 == 0 and LLAMA_CPP.exists()
        kind = chance.choice(IN_LLAMA_CPP if is_real else list(ARCHITECTURES))
        model = save_seeded(scratch / str(seed), kind, _tokenizer(scratch), seed, **ARCHITECTURES[kind])
        if is_real:
            kind_of_file = chance.choice(["F32", "F16", "BF16", "Q8_0", "Q4_0"])
            file = write_gguf(speak_only_text(model), scratch / f"{seed}.gguf", kind_of_file)
            words = ("--artifact", file) if kind_of_file == "Q4_0" or chance.random() < 0.3 else ()
            name = f"{seed}: {kind} on llama-server in {kind_of_file}{' with --artifact' * bool(words)}"
            yield Trial(name, model, partial(llama_server, LLAMA_CPP, file), words)
        else:
            dialect, dtype = chance.choice(["llama", "vllm", "sglang", "hosted"]), chance.choice([*DTYPES, "bf16"])
            attention, is_stated = chance.choice(["eager", "sdpa"]), chance.random() < 0.5
            # transformers' fused attention leaves out Gemma's soft cap.
            attention = "eager" if kind == "gemma2" else attention
            name = f"{seed}: {kind} as {dialect} in {dtype}{' with --dtype' * is_stated}, {attention}"
            server = partial(_stand_in, model, dialect, dtype, attn_implementation=attention)
            yield Trial(name, model, server, ("--dtype", dtype) * is_stated)


def faulty(scratch: Path, _: range) -> Iterator[Trial]:
    model = save_seeded(scratch / "faulty", "llama", _tokenizer(scratch), num_hidden_layers=3, **SMALL)
    servers = itertools.cycle(itertools.product(["llama", "vllm", "sglang", "hosted"], ["bf16", "f32", "bf16"]))
    for (name, fault), (dialect, dtype) in zip(FAULTS.items(), servers, strict=False):
        yield Trial(
            f"{name}, as {dialect} in {dtype}", model, partial(_stand_in, model, dialect, dtype, fault), fault=fault
        )


def published(scratch: Path, _: range) -> Iterator[Trial]:
    model = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    half = to_gguf(model, scratch / "F16.gguf", "--outtype=f16")
    quantised = quantise(LLAMA_CPP, half, scratch / "Q8_0.gguf", "Q8_0")

    def louder(tensors: Tensors) -> None:
        tensors["blk.9.ffn_down.weight"] *= 1.05

    def with_a_gain() -> AbstractContextManager[str]:
        return llama_server(LLAMA_CPP, rewrite(half, scratch / "gain.gguf", "F16", louder))

    of = partial(partial, llama_server, LLAMA_CPP)
    yield Trial("F16", model, of(half))
    yield Trial("Q8_0 with --artifact", model, of(quantised), ("--artifact", quantised))
    yield Trial("Q8_0 alone", model, of(quantised))
    yield Trial("theta", model, of(half, "--rope-freq-base", "90000"), fault=Fault("", "rope-theta", "uses 100000"))
    yield Trial("template", model, of(half, "--chat-template", "chatml"), fault=Fault("", "chat-template", "ChatML"))
    yield Trial("gain", model, with_a_gain, fault=Fault("", "module-gain", "`model.layers.9.mlp`"))


def is_right(trial: Trial, out: Path) -> bool:
    start = time.monotonic()
    with trial.server() as url:
        words = ("--model", trial.model, "--port", "openai", "--url", url, *trial.words)
        result = forked.run("run", *words, "--threads", 1, "--request-seconds", 600, "--out", out)
    lines = [line for line in result.stdout.splitlines() if line.startswith(("PASS", "FAIL", "INCOMPLETE"))]
    print(f"{trial.name} ({time.monotonic() - start:.0f} s): {''.join(lines) or result}", flush=True)
    if not lines:
        return False
    report = result.report
    if trial.fault:
        return trial.fault.is_found_in(report)
    stages = [stage for case in report["cases"] for stage in case["stages"] if stage["name"] == "logprobs"]
    shares = [(one["ratio"] / one["limit"], one["name"]) for stage in stages for one in stage.get("statistics", ())]
    port, (share, statistic) = report["provenance"]["port"], max(shares, default=(0, ""))
    print(f"  {port['bits']} bits, {port['arithmetic']}; at most {share:.0%} of a limit ({statistic})", flush=True)
    return result.code == 0


PARTS = {"honest": honest, "faulty": faulty, "published": published}


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev qualify-servers", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--named", nargs="*", default=[""], help="run the trials whose names hold one of these")
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "COUNT"))
    parser.add_argument("--out", type=Path, help="keep the reports in this folder")
    arguments, count, wrong = parser.parse_args(), 0, []
    torch.set_num_threads(1)
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.only or PARTS:
            for trial in PARTS[part](Path(folder), range(arguments.seeds[0], sum(arguments.seeds))):
                if any(word in trial.name for word in arguments.named):
                    count += 1
                    wrong += (
                        [] if is_right(trial, (arguments.out or Path(folder, "out")) / trial.name) else [trial.name]
                    )
    print(f"{count - len(wrong)} of {count} are right")
    sys.exit(f"wrong: {'; '.join(wrong)}" if wrong else 0 if count else "--named matches no trial")


if __name__ == "__main__":
    main()
