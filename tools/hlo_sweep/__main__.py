"""Judges StableHLO operation by operation: honest JAX functions, each family's graphs, and a port of distilgpt2."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from . import honest
from .exporting import command, export, save_inputs
from .gpt2 import Gpt2
from .reported import REPORTED

PARITY = Path(__file__).parents[2] / "target/release/parity"
DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16}
FIXTURES = Path(__file__).parents[2] / "fixtures"
FAMILIES = sorted(path.stem for path in FIXTURES.glob("*.json"))
DISTILGPT2 = "distilbert/distilgpt2"

# A name, the words of a command, and the verdict that it should give, if that is known.
Run = tuple[str, list[object], str | None]


def functions(folder: Path, options: argparse.Namespace) -> Iterator[Run]:
    for name, (function, drawn) in honest.FUNCTIONS.items():
        for dtype in options.dtype if not options.names or name in options.names else ():
            arguments = honest.arguments(drawn, DTYPES[dtype], options.seed)
            yield f"{name} {dtype}", export(folder / f"{name}-{dtype}", function, *arguments), "pass"


def reported(folder: Path, _: argparse.Namespace) -> Iterator[Run]:
    for name, (function, argument) in REPORTED.items():
        yield name, export(folder / name, function, argument), None


def families(folder: Path, options: argparse.Namespace) -> Iterator[Run]:
    for family in (family for family in FAMILIES if not options.names or family in options.names):
        for dtype in options.dtype:
            out = folder / f"{family}-{dtype}"
            case = "two_images" if "vision_config" in (FIXTURES / f"{family}.json").read_text() else "text_only"
            words = ["--family", family, "--geometry", "shallow", "--dtype", dtype, "--device", options.device]
            subprocess.run(
                [PARITY, "run", *words, "--case", case, "--keep-graphs", "--out", out], capture_output=True, check=False
            )
            for graph in sorted((out / "graphs").iterdir()):
                flags = [f"--iree-flag={flag}" for flag in (graph / "flags.txt").read_text().splitlines()]
                yield (
                    f"{family} {dtype} {graph.name}",
                    [*command(graph / "stage.mlir", graph / "inputs.safetensors"), *flags],
                    "pass",
                )


def distilgpt2(folder: Path, _: argparse.Namespace) -> Iterator[Run]:
    weights = load_file(hf_hub_download(DISTILGPT2, "model.safetensors"))
    ids = np.random.default_rng(0).integers(0, 20_000, (1, 32), np.int32)
    inputs, port = save_inputs(folder / "ids.safetensors", {"input_ids": ids}), partial(Gpt2, layers=6, heads=12)
    for name, model, dtype, verdict in [
        ("honest", port(), "f32", "pass"),
        ("layer 3 unscaled", port(unscaled_layer=3), "f32", "fail"),
        ("products with bf16 results", port(asks_for_f32=False), "bf16", "fail"),
    ]:
        params = {key: jax.ShapeDtypeStruct(weight.shape, DTYPES[dtype]) for key, weight in weights.items()}
        (folder / "gpt2.mlir").write_text(jax.jit(model.__call__).lower(params, ids).as_text(debug_info=True))
        yield f"distilgpt2 {dtype}, {name}", [*command(folder / "gpt2.mlir", inputs), "--model", DISTILGPT2], verdict


PARTS = {"functions": functions, "reported": reported, "families": families, "distilgpt2": distilgpt2}


def nearest_to_a_limit(report: Any) -> str:
    shares = [
        (float(statistic["ratio"]) / statistic["limit"], stage["name"])
        for case in report["cases"]
        for stage in case["stages"]
        for statistic in stage.get("statistics", [])
    ]
    return "{:.2f} at {}".format(*max(shares)) if shares else "all exact"


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev sweep-operations", description=__doc__)
    parser.add_argument("names", nargs="*", help="functions or families [default: all]")
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="[default: f32 and bf16]")
    parser.add_argument("--device", default="local-task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--keep", type=Path, help="a new folder for the modules and their reports")
    options = parser.parse_args()
    options.dtype, unexpected = options.dtype or ["f32", "bf16"], 0
    print("| module | stages | verdict | largest share of a limit |\n|---|--:|---|---|")
    with tempfile.TemporaryDirectory(dir=PARITY.parents[1]) as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name, words, verdict in (run for part in options.only or PARTS for run in PARTS[part](folder, options)):
            out = folder / "reports" / name.replace(" ", "-")
            words += ["--device", options.device, "--threads", options.threads, "--out", out]
            done = subprocess.run([PARITY, *map(str, words)], capture_output=True, text=True, check=False)
            report: Any = (
                json.loads((out / "report.json").read_text()) if out.exists() else {"verdict": "refused", "cases": []}
            )
            stages = sum(len(case["stages"]) for case in report["cases"])
            print(f"| {name} | {stages} | {report['verdict']} | {nearest_to_a_limit(report)} |", flush=True)
            if done.returncode:
                print((out / "summary.md").read_text() if out.exists() else done.stderr, file=sys.stderr, flush=True)
            unexpected += verdict not in (None, report["verdict"])
    sys.exit(bool(unexpected))


if __name__ == "__main__":
    main()
