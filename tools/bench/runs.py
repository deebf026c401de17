"""Whole runs of parity: on a fixture, and at full size."""

import os
from collections.abc import Iterator
from pathlib import Path

from .engine import timed
from .measure import GIB, PARITY, PROMPT, Measured, Row, at_least, at_most, command, judged, picture

NEW_TOKENS = 6


def on_a_fixture(folder: Path) -> Iterator[Row]:
    env = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache")}
    main = ["run", "--family", "qwen2_5_vl"]
    cold, warm = (judged(*main, env=env) for _ in range(2))
    yield Row("`run --family qwen2_5_vl`", f"{warm.seconds:.1f} s", f"with an empty cache {cold.seconds:.1f} s")
    yield below_floor_row("`run --family qwen2_5_vl`", warm)
    golden, live = (
        min(judged(*main, *flags, env=env).seconds for _ in range(3))
        for flags in (["--golden"], ["--geometry", "shallow"])
    )
    yield at_least("`run --golden`", f"{golden:.2f} s", f"the live run {live:.1f} s", live / golden, 5)


def memory_row(what: str, run: Measured, model: Path) -> Row:
    stages = sum(len(case["stages"]) for case in run.report["cases"])
    size, private = sum(file.stat().st_size for file in model.iterdir()) / GIB, run.private_bytes / GIB
    passed = f"{stages} stages pass in {run.seconds:.0f} s"
    return Row(
        what,
        passed,
        f"checkpoint {size:.1f} GiB",
        f"{private:.1f} GiB private",
        f"≤ {size + 4:.1f}",
        private <= size + 4,
    )


def whole_run(model: Path, dtype: str, photo: Path) -> list[object]:
    """The command, with its programs compiled and the checkpoint's hashes known."""
    flags = ["--image", photo, "--max-new-tokens", NEW_TOKENS, "--dtype", dtype]
    timed(model, *flags, "--rounds", 0)
    command(PARITY, "pin", "--model", model, "--lock", photo.with_name(f"{photo.stem}-{dtype}.lock"))
    return ["run", "--model", model, "--prompt", PROMPT, *flags]


def overhead_row(what: str, run: Measured) -> Row:
    spent = run.report["provenance"]["seconds"]
    rest = run.seconds - spent["port"] - spent["oracle"] - spent["below_floor"] - spent["python_start"]
    against = f"port {spent['port']:.0f} s, oracle {spent['oracle']:.0f} s"
    return at_most(f"{what}, time in neither", f"{rest:.1f} s", against, rest / run.seconds, 0.1)


def below_floor_row(what: str, run: Measured) -> Row:
    spent = run.report["provenance"]["seconds"]["below_floor"]
    rest = run.seconds - spent
    return at_most(f"{what}, tests below the floor", f"{spent:.1f} s", f"the rest {rest:.0f} s", spent / rest, 0.25)


def at_full_size(title: str, model: Path, folder: Path, has_large_picture: bool) -> Iterator[Row]:
    # The small picture has several windows in each tower that has them.
    small = [(dtype, picture(folder, 336, 336)) for dtype in ("f32", "bf16")]
    large = [("bf16", picture(folder, 768, 1024))] if has_large_picture else []
    for dtype, photo in small + large:
        words = whole_run(model, dtype, photo)
        run, what = judged(*words), f"{title} {dtype}, {photo.stem}"
        yield memory_row(what, run, model)
        yield overhead_row(what, run)
        yield below_floor_row(what, run)

    if run.report["family"] == "youtu_vl":
        # The fault changes no graph, so its programs are compiled already.
        breach = judged(*words, "--fault", "window-attention-everywhere", code=1)
        assert breach.report["first_breach"]["stage"] == "vision.layer.7"
        what = f"{title} bf16, breach at `vision.layer.7`"
        yield at_most(what, f"{breach.seconds:.1f} s", "the passing run", breach.seconds / run.seconds, 0.25)
        lifecycle = judged("run", "--model", model, "--dtype", "bf16", "--case", "lifecycle")
        yield memory_row(f"{title} bf16, lifecycle", lifecycle, model)
