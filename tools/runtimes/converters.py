"""Runs llama.cpp's converter and optimum, as `parity survey` does, and makes the twins that they convert."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import forked

from .install import llama_cpp_source, python_of

ADAPTERS = Path(__file__).parents[2] / "python/adapters"
_EXPORT = (
    "import json, sys; from pathlib import Path; from parity_convert import optimum; "
    "[optimum.convert(Path(model), Path(out), **options) for model, out, options in json.loads(sys.argv[1])]"
)


def _twin(model_type: str, out: Path, width: int, settings: dict[str, Any]) -> None:
    sys.path.append(str(ADAPTERS))
    from parity_twin.checkpoint import twin_of_architecture

    twin_of_architecture(model_type, out, width=width, **settings)


def twin(model_type: str, out: Path, width: int = 128, **settings: Any) -> Path:
    out.mkdir(parents=True)
    forked.call(_twin, model_type, out, width, settings)
    return out


def _to_gguf(source: Path, folder: Path, out: Path, flags: tuple[str, ...], plain_vocabulary: bool) -> None:
    sys.path.append(str(ADAPTERS))
    os.environ.update(LLAMA_CPP_SOURCE=str(source), TQDM_DISABLE="1")
    logging.disable(logging.WARNING)
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    from parity_convert import llama_cpp

    # The converter also knows a model by the class in its `text_config`, and says so itself if it does not.
    with patch.object(llama_cpp, "knows", return_value=True):
        llama_cpp.convert(folder, out.parent, *flags, f"--outfile={out}", plain_vocabulary=plain_vocabulary)


def to_gguf(folder: Path, out: Path, *flags: str, plain_vocabulary: bool = False) -> Path:
    """It runs in a fork, since the converter brings a `gguf` package of its own."""
    forked.call(_to_gguf, llama_cpp_source(), folder, out, flags, plain_vocabulary)
    return out


def to_onnx(*jobs: tuple[Path, Path, dict[str, Any]]) -> None:
    """Each job is a checkpoint, a folder in which `onnx/` is written, and the options of optimum's `main_export`."""
    words = [str(python_of("optimum")), "-c", _EXPORT, json.dumps(jobs, default=str)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ADAPTERS)})
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
