"""Records and judges one architecture, each step in a fork of its own."""

import re
import traceback
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import transformers
from safetensors.torch import load_file, save_file

import forked

from . import ARCHITECTURES, load_port, record, record_generation, save_checkpoint

OUTCOMES = {0: "pass", 1: "FALSE ALARM"}


@dataclass
class Outcome:
    word: str
    # What went wrong, unless it is a pass.
    said: str


def _record_all(name: str, folder: Path, seed: int, dtypes: list[str]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    architecture = ARCHITECTURES[name]
    try:
        save_checkpoint(architecture, folder / "model", seed)
        for dtype in dtypes:
            port = load_port(architecture, folder / "model", dtype)
            record(port, architecture.inputs(seed), folder / f"{dtype}.safetensors")
            if dtype == dtypes[0] and port.can_generate():
                record_generation(port, architecture.inputs(seed), folder / f"generate-{dtype}.safetensors")
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())


def _hide_names(trace: Path) -> None:
    """Of all but the inputs. The steps stay marked."""

    def hidden(name: str) -> str:
        step, bare = re.findall(r"(step\.\d+\.)?(.+)", name)[0]
        return name if bare.startswith("input.") else f"{step}t{zlib.crc32(bare.encode())}"

    save_file({hidden(name): tensor.clone() for name, tensor in load_file(trace).items()}, trace)


def judge(name: str, folder: Path, seed: int, dtypes: list[str], is_unnamed: bool = False) -> dict[str, Outcome]:
    """By the name of each trace."""
    folder.mkdir(parents=True)
    forked.call(_record_all, name, folder, seed, dtypes)
    outcomes = {}
    if (folder / "error.txt").exists():
        outcomes["port"] = Outcome("NOT RECORDED", (folder / "error.txt").read_text().splitlines()[-1])
    for trace in sorted(folder.glob("*.safetensors")):
        if is_unnamed:
            _hide_names(trace)
        flags = ["--no-diagnosis", "--threads", 1, "--out", folder / f"report-{trace.stem}"]
        result = forked.run("run", "--model", folder / "model", "--trace", trace, *flags)
        said = ""
        if result.code == 1:
            said = "{stage} {message}".format_map(result.report["first_breach"])
        elif result.code:
            said = " ".join((result.stderr or result.stdout).split())[-400:]
        outcomes[trace.stem] = Outcome(OUTCOMES.get(result.code, "NO VERDICT"), said)
    return outcomes
