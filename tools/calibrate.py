"""Runs honest variants, and prints how near each came to the contract's limits."""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

import forked
import honest_ports

VISION = ["qwen2_5_vl", "qwen2_vl", "qwen3_vl", "youtu_vl", "llava", "smolvlm"]
FAMILIES = [*VISION, "qwen2", "qwen3", "llama", "youtu"]
# transformers has no Youtu-VL to trace.
TRACED = [name for name in FAMILIES if name != "youtu_vl"]
DTYPES = ["f32", "bf16", "f16"]
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
STATISTICS = ["whole tensor", "typical row", "worst row", "bias", "worst element"]
WORDS = ["what", "is", "in", "this", "picture", "count", "the", "red", "boxes", "42", "naïve", "why?", "~"]
OTHER_FLAGS = {
    "IREE, no data tiling": "--iree-global-opt-data-tiling=false",
    "IREE, AVX2 only": "--iree-llvmcpu-target-cpu=x86-64-v3",
    "IREE, no microkernels": "--iree-llvmcpu-enable-ukernels=none",
}
FAINT_FAULTS = [
    ("norm-epsilon", "f32"),
    ("activation", "f32"),
    ("bf16-accumulator", "bf16"),
    ("softmax-low-precision", "bf16"),
]


@dataclass
class Trial:
    variant: str
    dtype: str
    # Gets an empty folder, and gives the flags of `parity run`.
    set_up: Callable[[Path], list[object]]
    is_honest: bool = True


def draw(seed: int, folder: Path, family: str, size: tuple[int, int] | None = None) -> tuple[str, Path | None]:
    """A prompt and a picture of smooth colour with noise on it. Their sizes stay within a few buckets."""
    chance, numbers = random.Random(f"{seed} {family}"), np.random.default_rng(seed)
    prompt = " ".join(chance.choices(WORDS, k=chance.randint(3, 6)))
    if family not in VISION:
        return prompt, None
    height, width = size or (chance.randint(100, 130), chance.randint(300, 340))
    smooth = PIL.Image.fromarray(numbers.integers(0, 256, (4, 9, 3), dtype=np.uint8)).resize((width, height))
    pixels = np.asarray(smooth) + numbers.normal(0, chance.uniform(0, 30), (height, width, 3))
    PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "picture.png")
    return prompt, folder / "picture.png"


def on_iree(model: list[object], family: str, seed: int, flags: list[object], folder: Path) -> list[object]:
    prompt, picture = draw(seed, folder, family, (80, 330) if SMOLVLM in model else None)
    context = [] if SMOLVLM in model else ["--context", 192]
    return [*model, "--prompt", prompt, *(["--image", picture] if picture else []), *context, *flags]


def from_trace(model: str | None, family: str, seed: int, dtype: str, variant: str, folder: Path) -> list[object]:
    if model is None:
        model = str(folder / "model")
        forked.run("fixture", "--family", family, "--geometry", "shallow", "--seed", seed, "--out", model)
    attention, before = ("eager", honest_ports.limit_to_avx2) if "AVX2" in variant else ("sdpa", None)
    words = (model, dtype, *draw(seed, folder, family), folder / "trace", attention, 1 + seed % 3)
    forked.call(honest_ports.record, *words, before=before)
    return ["--model", model, "--trace", folder / "trace"]


def lone_norm(seed: int, dtype: str, folder: Path) -> list[object]:
    forked.call(honest_ports.record_lone_norm, folder / "model", dtype, seed, folder / "trace")
    return ["--model", folder / "model", "--trace", folder / "trace", "--partial"]


def in_jax(kind: str, seed: int, dtype: str, folder: Path) -> list[object]:
    forked.call(honest_ports.record_in_jax, folder, kind, dtype, range(seed, seed + 1))
    return ["--model", folder / str(seed) / "model", "--trace", folder / str(seed) / "trace.safetensors"]


def on_mlx(family: str, seed: int, folder: Path) -> list[object]:
    """Text alone, since mlx-vlm resizes pictures otherwise than the reference."""
    return [*fixture(family, seed), "--port", "mlx", "--prompt", draw(seed, folder, "llama")[0]]


def fixture(family: str, seed: int) -> list[object]:
    return ["--family", family, "--geometry", "shallow", "--seed", seed]


def trials(seeds: range, real: bool) -> Iterator[Trial]:
    for seed in seeds:
        for dtype in DTYPES:
            for family in FAMILIES:
                yield Trial("IREE", dtype, partial(on_iree, fixture(family, seed), family, seed, []))
            family = TRACED[(seed + DTYPES.index(dtype)) % len(TRACED)]
            for variant in ("HF with SDPA", "HF eager, AVX2 only"):
                yield Trial(
                    f"{variant}, 1 to 3 threads", dtype, partial(from_trace, None, family, seed, dtype, variant)
                )
            yield Trial("plain-loop norm, width 4096", dtype, partial(lone_norm, seed, dtype))
        for dtype in DTYPES[:2]:
            for kind in ("llama", "siglip"):
                yield Trial("JAX", dtype, partial(in_jax, kind, seed, dtype))
            if find_spec("mlx_vlm"):
                yield Trial("MLX", dtype, partial(on_mlx, ("qwen2_5_vl", "llava")[seed % 2], seed))
            for variant, flag in OTHER_FLAGS.items():
                yield Trial(
                    variant, dtype, partial(on_iree, fixture("youtu", seed), "youtu", seed, [f"--iree-flag={flag}"])
                )
            yield Trial(
                "IREE, 2 threads",
                dtype,
                partial(on_iree, fixture("qwen2_5_vl", seed), "qwen2_5_vl", seed, ["--threads", 2]),
            )

    seed = seeds[0]
    digits = "".join(random.Random(seed).choices("0123456789", k=4000))
    for dtype in DTYPES[:2]:
        yield Trial(
            "IREE, 4,000 tokens", dtype, lambda _: [*fixture("youtu", seed), "--prompt", digits, "--max-new-tokens", 2]
        )
        if real:
            yield Trial("SmolLM2 on IREE", dtype, partial(on_iree, ["--model", SMOLLM], "llama", seed, []))
            yield Trial("SmolLM2, HF with SDPA", dtype, partial(from_trace, SMOLLM, "llama", seed, dtype, "SDPA"))
            yield Trial("SmolVLM on IREE", dtype, partial(on_iree, ["--model", SMOLVLM], "smolvlm", seed, []))
    for fault, dtype in FAINT_FAULTS:
        flags: list[object] = ["--fault", fault, "--no-diagnosis"]
        yield Trial(
            f"fault: {fault}", dtype, partial(on_iree, fixture("youtu_vl", seed), "youtu_vl", seed, flags), False
        )


def run(trial: Trial) -> tuple[bool, list[dict[str, Any]]]:
    """Whether the verdict was the right one, and every stage's statistics."""
    with tempfile.TemporaryDirectory() as scratch:
        words = trial.set_up(Path(scratch))
        threads = [] if "--threads" in words else ["--threads", 1]
        result = forked.run("run", *words, *threads, "--dtype", trial.dtype, "--out", Path(scratch, "out"))
        if result.code != (0 if trial.is_honest else 1):
            print(f"WRONG VERDICT for {trial.variant} in {trial.dtype}: {str(words)[:300]}\n{result}", file=sys.stderr)
            return False, []
        stages = [stage for case in result.report["cases"] for stage in case["stages"]]
        # The patches and the tower's rotary table are f32 in every run.
        own = [stage for stage in stages if trial.dtype == "f32" or stage["name"] not in ("patches", "vision.rope")]
        return True, [statistic for stage in own for statistic in stage.get("statistics", ())]


def nearest(statistics: list[dict[str, Any]], name: str) -> str:
    found = [statistic for statistic in statistics if statistic["name"] == name]
    worst = max(found, key=lambda statistic: statistic["ratio"] / statistic["limit"], default=None)
    return f"{worst['ratio']:.2f} of {worst['limit']:.1f}" if worst else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[1000, 6], metavar=("FIRST", "COUNT"))
    parser.add_argument("--no-real-weights", action="store_true")
    arguments = parser.parse_args()
    planned = list(trials(range(arguments.seeds[0], sum(arguments.seeds)), not arguments.no_real_weights))
    groups: dict[tuple[bool, str, str], list[tuple[bool, list[dict[str, Any]]]]] = defaultdict(list)
    with ThreadPoolExecutor(2) as pool:
        for done, (trial, outcome) in enumerate(zip(planned, pool.map(run, planned), strict=True), 1):
            groups[not trial.is_honest, trial.dtype, trial.variant].append(outcome)
            print(f"{done} of {len(planned)}", end="\r", file=sys.stderr)

    print(f"| variant | dtype | runs | {' | '.join(STATISTICS)} |\n|---|---|--:|{'--:|' * len(STATISTICS)}")
    for (_, dtype, variant), outcomes in sorted(
        groups.items(), key=lambda group: (DTYPES.index(group[0][1]), group[0][0])
    ):
        statistics = [statistic for _, found in outcomes for statistic in found]
        cells = " | ".join(nearest(statistics, name) for name in STATISTICS)
        print(f"| {variant} | {dtype} | {len(outcomes)} | {cells} |")
    verdicts = {
        is_fault: [right for key, outcomes in groups.items() if key[0] == is_fault for right, _ in outcomes]
        for is_fault in (False, True)
    }
    print(f"\n{verdicts[False].count(False)} false alarms in {len(verdicts[False])} honest runs.")
    print(f"{verdicts[True].count(False)} of {len(verdicts[True])} faint faults were missed.")
    return 0 if all(verdicts[False] + verdicts[True]) else 1


if __name__ == "__main__":
    sys.exit(main())
