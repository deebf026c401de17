"""A fault is found if `parity run` passes the port, and a hunt shrinks it to its true edge."""

import time
from pathlib import Path
from typing import Any

import forked
from runtimes.seeded import save_seeded

from .faults import SIZES, Fault

NUMPY_PORT = Path(__file__).with_name("numpy_port.py")


def checkpoint(folder: Path, model_type: str, **settings: Any) -> Path:
    path = folder / "-".join([model_type, *(f"{key}={value}" for key, value in settings.items())])
    if not (tokenizer := folder / "tokenizer").exists():
        forked.run("fixture", "--family", "llama", "--geometry", "shallow", "--out", tokenizer)
    return path if path.exists() else save_seeded(path, model_type, tokenizer, **settings)


def score(fault: Fault, folder: Path, seed: int) -> bool:
    model = checkpoint(folder, fault.model_type, **SIZES, **fault.settings)
    words = ("--model", model, "--port", "python", "--artifact", NUMPY_PORT, "--threads", 1)
    env = {"MODEL": str(model), "FAULT": fault.name}
    usual = forked.run("run", *words, "--no-diagnosis", "--out", folder / f"run-{fault.name}", env=env)
    start = time.monotonic()
    hunted = forked.run("hunt", *words, "--seed", seed, "--no-diagnosis", "--out", folder / fault.name, env=env)
    seconds = time.monotonic() - start
    if hunted.code != 1:
        print(f"MISSED  {fault.name}: {hunted}", flush=True)
        return False
    hunt, trigger = hunted.report["hunt"], hunted.report["first_breach"]["trigger"]
    is_right = usual.code == 0 and hunt["smallest"] == fault.smallest and fault.trigger in trigger
    print(
        f"{'found ' if is_right else 'WRONG '}  {fault.name}: `run` exits {usual.code}; input {hunt['inputs']} failed, "
        f"after {hunt['seconds']:.0f} s, and {seconds:.0f} s in all\n        {hunt['smallest']}\n        {trigger}",
        flush=True,
    )
    return is_right
