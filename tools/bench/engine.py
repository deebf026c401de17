"""The port's speed on IREE, beside Hugging Face's."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .measure import PARITY, PROMPT, Row, at_least, at_most, command, picture

THREADS = len(os.sched_getaffinity(0))


def timed(model: object, *flags: object) -> list[Any]:
    return command(PARITY, "time", "--model", model, "--unqualified", "--prompt", PROMPT, *flags).lines()


def beside_hugging_face(title: str, model: object, steps: int, folder: Path) -> Iterator[Row]:
    photo = picture(folder, 768, 1024)
    for dtype in ("f32", "bf16"):
        laps = timed(model, "--dtype", dtype, "--image", photo)[0]
        own = {"tower": laps["embeddings"] - laps["position_ids"], "prefill": laps["logits"] - laps["embeddings"]}
        decoding = ["--dtype", dtype, "--max-new-tokens", steps + 1, "--rounds", 3]
        one, four = (
            max(line["tokens_per_second"] for line in timed(model, *decoding, "--slots", slots)) for slots in (1, 4)
        )
        theirs = command(
            sys.executable, "-m", "bench.hugging_face", model, dtype, photo, PROMPT, steps, THREADS
        ).lines()[0]
        for part, seconds in own.items():
            eager, sdpa = theirs["eager"][part], theirs["sdpa"][part]
            against = f"eager {eager:.2f} s (SDPA {sdpa:.2f} s)"
            yield at_least(f"{title} {dtype}, {part}", f"{seconds:.2f} s", against, eager / seconds, 1.5)
        eager = theirs["tokens_per_second"]
        what, rate = f"{title} {dtype}, decode", f"{one:.1f} tokens/s"
        if bare := theirs.get("bare_reads_per_second"):
            yield at_least(what, rate, f"a bare read of the weights {bare:.1f} (eager {eager:.1f})", one / bare, 0.9)
        else:
            yield at_least(what, rate, f"eager {eager:.1f}", one / eager, 1.5)
        yield at_least(f"{title} {dtype}, four slots", f"{four:.1f} tokens/s", "one slot", four / one, 2.5)


def window_scaling(model: Path, folder: Path) -> Iterator[Row]:
    """Qwen2.5-VL's first seven blocks are window blocks."""

    def blocks(height: int, width: int) -> float:
        rounds = timed(model, "--image", picture(folder, height, width), "--until", "vision.layer.6", "--dtype", "bf16")
        return rounds[0]["vision.layer.6"] - rounds[0]["vision.embed"]

    small, large = blocks(448, 448), blocks(1120, 1792)
    yield at_most("window blocks, 10,240 patches", f"{large:.2f} s", f"1,024 patches {small:.2f} s", large / small, 12)
