"""Writes a JAX function as a user would: a module, and a file of its arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from parity_recorder import Recorder


def save_inputs(path: Path, tensors: dict[str, Any]) -> Path:
    recorder = Recorder(path)
    for name, array in tensors.items():
        recorder.record(name, np.asarray(array))
    recorder.save()
    return path


def export(folder: Path, function: Callable[..., Any], *arguments: Any) -> list[object]:
    """Gives the words of the `parity` command that judges it."""
    folder.mkdir(parents=True, exist_ok=True)
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    (folder / "module.mlir").write_text(lowered.as_text(debug_info=True))
    save_inputs(folder / "inputs.safetensors", {f"arg{at}": leaf for at, leaf in enumerate(jax.tree.leaves(arguments))})
    return command(folder / "module.mlir", folder / "inputs.safetensors")


def command(module: Path, inputs: Path) -> list[object]:
    return ["run", "--port", "stablehlo", "--artifact", module, "--inputs", inputs]
