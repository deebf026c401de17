"""The user's own file as the system under test: `step(inputs, state) -> (tensors, state)`."""

import importlib.util
import platform
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from parity_child import InputError
from parity_live.port import Facts, Port
from parity_live.worker import described

from .steps import as_step

LIBRARIES = ("numpy", "torch", "transformers", "jax", "mlx.core", "onnxruntime", "triton")


def _imported(file: Path) -> ModuleType:
    """As `python FILE` would run it, with its folder on the path, but not as `__main__`."""
    name = "parity_port" if importlib.util.find_spec(file.stem.partition(".")[0] or "os") else file.stem
    spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(file)))
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    sys.argv, sys.dont_write_bytecode = [str(file)], True
    try:
        loader.exec_module(module)
    except BaseException as error:
        traceback.print_exc()
        remedy = "Install that, or name the port's own environment with --port-python"
        remedy = remedy if isinstance(error, ImportError) else "Mend the file"
        raise InputError(f"importing {file} raised {described(error)}. {remedy}.") from error
    return module


def open_port(job: dict[str, Any]) -> Port:
    module = _imported(Path(job["file"]).resolve())
    given = getattr(module, "step", getattr(module, "model", None))
    if not callable(given):
        raise InputError(
            f"{job['file']} has no function `step(inputs, state)`. Define one, which returns `(tensors, state)`."
        )
    try:
        step = as_step(given, is_model=not hasattr(module, "step"))
    except TypeError as error:
        raise InputError(str(error)) from error
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in LIBRARIES if name in sys.modules}
    facts = Facts({"python": platform.python_version(), **versions})
    # `parity.hunt` serves a port from the caller's own process, which outlives this one.
    facts.can_restart = not getattr(given, "is_remote", False)
    return Port(step, facts)
