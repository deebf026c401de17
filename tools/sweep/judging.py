"""Records and judges one architecture, each step in a fork of its own."""

import random
import re
import traceback
import warnings
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import forked

from . import ARCHITECTURES, load_port, record, record_generation, save_checkpoint

# By the exit code, and whether the named trace fails.
WRONG = {(0, True): "MISSED", (0, False): "MISSED", (1, True): "MISPLACED", (1, False): "FALSE ALARM"}


@dataclass
class Outcome:
    word: str
    # What went wrong, unless it is a pass.
    said: str


def _with_a_fault(port: Any, seed: int) -> Any:
    """A matrix of one of the traced blocks, slightly or grossly wrong."""
    chance = random.Random(f"{seed} {type(port).__name__}")
    matrices = [
        module for path, module in port.named_modules() if re.search(r"\.\d+\.", path) and type(module) is nn.Linear
    ]
    gain = chance.choice([1.3, -2.0])
    return (
        chance.choice(matrices).register_forward_hook(lambda _, args, output: gain * output)
        if matrices
        else nullcontext()
    )


def _record_all(name: str, folder: Path, seed: int, dtypes: list[str], is_unnamed: bool) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[name]
    try:
        save_checkpoint(architecture, folder / "model", seed)
        for dtype in dtypes:
            port = load_port(architecture, folder / "model", dtype)
            record(port, architecture.inputs(seed), folder / f"{dtype}.safetensors")
            if is_unnamed:
                with _with_a_fault(port, seed):
                    record(port, architecture.inputs(seed), folder / f"faulty-{dtype}.safetensors")
            elif dtype == dtypes[0] and port.can_generate():
                record_generation(port, architecture.inputs(seed), folder / f"generate-{dtype}.safetensors")
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())


def _hide_names(trace: Path) -> None:
    """The steps stay marked."""

    def hidden(name: str) -> str:
        step, bare = re.findall(r"(step\.\d+\.)?(.+)", name)[0]
        return f"{step}t{zlib.crc32(bare.encode())}"

    save_file({hidden(name): tensor.clone() for name, tensor in load_file(trace).items()}, trace)


def judge(name: str, folder: Path, seed: int, dtypes: list[str], is_unnamed: bool = False) -> dict[str, Outcome]:
    """By the name of each trace."""
    folder.mkdir(parents=True)
    forked.call(_record_all, name, folder, seed, dtypes, is_unnamed)
    outcomes = {}
    if (folder / "error.txt").exists():
        outcomes["port"] = Outcome("NOT RECORDED", (folder / "error.txt").read_text().splitlines()[-1])
    for trace in sorted(folder.glob("*.safetensors")):
        wanted = _verdict(trace, "named") if trace.stem.startswith("faulty") else (0, "", "")
        if is_unnamed:
            _hide_names(trace)
        code, stage, said = _verdict(trace, "report")
        word = "pass" if (code, stage) == wanted[:2] else "NO VERDICT" if code > 1 else WRONG[code, wanted[0] == 1]
        outcomes[trace.stem] = Outcome(
            word, "" if word == "pass" else f"{stage} {said} {wanted[1] and f'(named: {wanted[1]})'}"
        )
    return outcomes


def _verdict(trace: Path, out: str) -> tuple[int, str, str]:
    """The exit code, the first breach's stage, and what was said."""
    flags = ["--no-diagnosis", "--threads", 1, "--out", trace.parent / f"{out}-{trace.stem}"]
    result = forked.run("run", "--model", trace.parent / "model", "--trace", trace, *flags)
    if result.code == 1:
        return 1, result.report["first_breach"]["stage"], result.report["first_breach"]["message"]
    return result.code, "", " ".join((result.stderr or result.stdout).split())[-400:] * bool(result.code)
