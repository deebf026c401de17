"""What a server's pass costs, in forward passes over as many tokens."""

import re
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

from .measure import PARITY, ROUNDS, Row, at_most, command, judged, picture

TOKENS = 512
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "vocab_size": 4096}


def _row(folder: Path, layers: int, dtype: str) -> Row:
    """The stand-in runs in this process, so its own time does not count."""
    import torch

    from runtimes.seeded import save_seeded
    from servers.stand_in import Engine, serving

    torch.set_num_threads(1)
    model = save_seeded(folder / f"{layers}-{dtype}", "llama", folder / "fixture", num_hidden_layers=layers, **SIZES)
    eager, ids = Engine(model, "vllm", attn_implementation="eager").model, torch.arange(TOKENS)[None]
    one_pass = min(timeit.repeat(lambda: eager(ids), timer=time.process_time, repeat=ROUNDS, number=1))
    with serving(Engine(model, "vllm", dtype)) as url:
        words = ["run", "--model", model, "--port", "openai", "--url", url, "--threads", 1]
        # A picture is refused once the model has loaded, which leaves only the start-up.
        start_up = command(PARITY, *words, "--image", picture(folder, 32, 32), "--out", folder / "refused", code=2)
        whole = judged(*words)
    tokens = int(re.findall(r"(\d+) tokens were judged", " ".join(whole.report["notes"]))[0])
    seconds = (whole.cpu_seconds - start_up.cpu_seconds) * TOKENS / tokens
    what = f"{TOKENS} tokens of a {dtype} server, {layers} layers, processor time"
    return at_most(what, f"{seconds:.1f} s", f"one eager pass {one_pass:.2f} s", seconds / one_pass, 25)


def rows(folder: Path) -> Iterator[Row]:
    command(PARITY, "fixture", "--family", "llama", "--geometry", "shallow", "--out", folder / "fixture")
    for layers, dtype in ((4, "bf16"), (16, "bf16"), (4, "f32")):
        yield _row(folder, layers, dtype)
