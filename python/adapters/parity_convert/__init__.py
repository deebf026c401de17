"""Each runtime's own converter: finds it, says which architectures it knows, and runs it in this process."""

import importlib
from pathlib import Path
from typing import Protocol

_MODULES = {"mlx-lm": "mlx_lm", "llama.cpp": "llama_cpp", "onnx": "optimum"}


class UnsupportedError(Exception):
    """The converter says that it does not know this architecture."""


class Converter(Protocol):
    def version(self) -> str: ...

    def knows(self, model_type: str, model_class: str) -> bool: ...

    def convert(self, model: Path, out: Path) -> Path:
        """Writes f32 weights into the folder `out`, and gives the path that `--artifact` takes."""


def converter_for(port: str) -> Converter:
    """Raises `RuntimeFailedError`, with the remedy, if it is not installed."""
    return importlib.import_module(f".{_MODULES[port]}", __name__)
