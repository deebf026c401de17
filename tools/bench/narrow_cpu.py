"""The 16-bit port against the f32 one, compiled for a CPU that has AVX2 and no 16-bit instructions."""

import json
import resource
from collections.abc import Iterator
from pathlib import Path

from .measure import PARITY, PROMPT, Row, at_most, command, picture

AVX2 = "--iree-flag=--iree-llvmcpu-target-cpu=haswell"
EDGE = 128
# SmolVLM-256M's widths and its 1,024 patches, in fewer layers.
TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 2}
PATCHES = {"image_size": EDGE, "patch_size": 4}
DECODER = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
WORK: dict[str, tuple[object, ...]] = {
    "tower": ("--prompt", PROMPT, "--image", f"{EDGE}x{EDGE}.png", "--until", "vision.layer.1"),
    "prefill": ("--prompt", "1," * 240),
    "decode": ("--prompt", "Hi", "--slots", 1, "--max-new-tokens", 100),
}


def write_model(folder: Path) -> None:
    import torch
    import transformers

    command(PARITY, "fixture", "--family", "llava", "--geometry", "shallow", "--out", folder)
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= TOWER | PATCHES
    config["text_config"] |= DECODER | {"num_hidden_layers": 8}
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    model.to(torch.bfloat16).save_pretrained(folder)
    settings = folder / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"size": EDGE, "crop_size": EDGE}))


def cpu_seconds(*words: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    command(*words)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def seconds_per_round(folder: Path, dtype: str, work: str, rounds: int = 5) -> float:
    """The first run compiles. The difference of the next two leaves out start-up."""
    words = ["env", "-C", folder, PARITY, "time", "--model", "model", "--unqualified", "--dtype", dtype, AVX2]
    words += ["--device", "local-sync", "--threads", 1, *WORK[work], "--rounds"]
    _, idle, busy = (cpu_seconds(*words, count) for count in (0, 0, rounds))
    return (busy - idle) / rounds


def rows(folder: Path) -> Iterator[Row]:
    write_model(folder / "model")
    picture(folder, EDGE, EDGE)
    for work in WORK:
        wide = seconds_per_round(folder, "f32", work)
        for dtype in ("bf16", "f16"):
            narrow = seconds_per_round(folder, dtype, work)
            yield at_most(f"{dtype} port on AVX2, {work}", f"{narrow:.2f} s", f"f32 {wide:.2f} s", narrow / wide, 1.3)
