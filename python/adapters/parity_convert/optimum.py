"""optimum's ONNX export."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

from parity_child import RuntimeFailedError

from . import UnsupportedError

try:
    # The first registers the architectures.
    import optimum.exporters.onnx.model_configs  # noqa: F401
    from optimum.exporters.onnx import main_export
    from optimum.exporters.tasks import TasksManager
except ImportError as error:
    raise RuntimeFailedError(
        f"{error}. optimum-onnx needs an older transformers than parity does, so install it with torch "
        "in an environment of its own, and give that environment's python as --converter-python."
    ) from error

# By how a class's name ends.
_TASKS = {
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "ForMaskedLM": "fill-mask",
    "Model": "feature-extraction",
}


def version() -> str:
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("optimum-onnx", "transformers"))


def _task(model_type: str, model_class: str) -> str | None:
    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(model_type, "onnx", library_name="transformers")
    except KeyError:
        return None
    task = next((task for ending, task in _TASKS.items() if model_class.endswith(ending)), "auto")
    return next((each for each in (task, task.removesuffix("-with-past")) if each in tasks), "auto")


def knows(model_type: str, model_class: str) -> bool:
    return _task(model_type, model_class) is not None


def convert(model: Path, out: Path, **options: Any) -> Path:
    """`options` are those of `main_export`, such as `task` or `optimize`."""
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    task = _task(config["model_type"], (config.get("architectures") or [""])[0])
    if task is None:
        raise UnsupportedError(f"optimum exports no model of type {config['model_type']}")
    # Its own check of the export has a fixed tolerance, and parity's is to follow.
    main_export(str(model), out / "onnx", **{"task": task, "dtype": "fp32", "do_validation": False} | options)
    whole = out / "onnx/model.onnx"
    return whole if whole.exists() else whole.parent
