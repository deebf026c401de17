"""The loop of editing and checking: a verdict under `--watch`, and a refusal, each against a cold run."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import sweep

from .measure import PARITY, ROUNDS, Row, at_most, command, judged

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _recorded(model: str | Path, trace: Path, tokens: int) -> Path:
    port = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    sweep.record(port, {"input_ids": sweep.inputs.tokens(tokens)}, trace, steps=0)
    return trace


def _again(model: str | Path, trace: Path, out: Path) -> float:
    """The least time from a change of the logits' last bits to its verdict."""
    tensors, times = {name: tensor.clone() for name, tensor in load_file(trace).items()}, []
    words = [PARITY, "run", "--model", model, "--trace", trace, "--watch", "--out", out]
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        verdicts = (line for line in run.stdout or () if line.startswith(("PASS", "FAIL", "INCOMPLETE")))
        next(verdicts)
        for _ in range(ROUNDS):
            time.sleep(0.5)
            tensors["output.logits"].view(torch.int32)[..., 0] ^= 1
            save_file(tensors, trace)
            start = time.perf_counter()
            next(verdicts)
            times.append(time.perf_counter() - start)
        run.terminate()
    return min(times)


def rows(folder: Path) -> Iterator[Row]:
    sweep.save_checkpoint(sweep.ARCHITECTURES["llama"], small := folder / "model", seed=0)
    trace = _recorded(small, folder / "small.safetensors", 24)
    cold, again = judged("run", "--model", small, "--trace", trace).seconds, _again(small, trace, folder / "small")
    against = f"a cold run, {cold:.1f} s"
    yield at_most("`--watch` on a tiny Llama", f"{again:.2f} s", against, again / cold, 0.1)

    save_file({"scores": torch.rand(9)}, folder / "no-inputs.safetensors")
    (folder / "trace.txt").write_text("1 2 3", encoding="utf-8")
    refusals = {
        "an unknown flag": ["--trace", trace, "--no-such-flag"],
        "an unknown file type": ["--trace", folder / "trace.txt"],
        "a trace with no inputs": ["--trace", folder / "no-inputs.safetensors"],
    }
    for at, (title, words) in enumerate(refusals.items()):
        seconds = command(PARITY, "run", "--model", small, *words, "--out", folder / str(at), code=2).seconds
        yield at_most(f"refusing {title}", f"{seconds:.2f} s", against, seconds / cold, 0.1)

    trace = _recorded(SMOLLM, folder / "large.safetensors", 64)
    cold, again = judged("run", "--model", SMOLLM, "--trace", trace).seconds, _again(SMOLLM, trace, folder / "large")
    what = "`--watch` on SmolLM2, with only its logits changed"
    yield at_most(what, f"{again:.1f} s", f"a cold run, {cold:.1f} s", again / cold, 0.2)
