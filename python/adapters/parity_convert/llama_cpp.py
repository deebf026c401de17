"""llama.cpp's `convert_hf_to_gguf.py`."""

import functools
import importlib.util
import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from parity_child import RuntimeFailedError, needing
from parity_twin.tokenizer import is_made_up

from . import UnsupportedError

SCRIPT = "convert_hf_to_gguf.py"


def script() -> Path:
    """LLAMA_CPP_SOURCE is for an installed build, which has no converter of its own."""
    source, build = os.environ.get("LLAMA_CPP_SOURCE"), os.environ.get("LLAMA_CPP")
    folders = [source] if source else [build, f"{build}/bin"] if build else []
    found = [Path(folder, SCRIPT) for folder in folders] or [Path(shutil.which(SCRIPT) or "")]
    for path in found:
        if path.is_file():
            return path.resolve()
    raise RuntimeFailedError(
        f"{SCRIPT} is not in {folders[0] if folders else 'PATH'}. "
        "Set LLAMA_CPP_SOURCE to the source tree that your llama.cpp was built from."
    )


@functools.cache
def _loaded() -> Any:
    path = script()
    # As when it is run: it imports its neighbours, and finds its vocabularies by the first entry.
    sys.path.insert(0, str(path.parent))
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with needing(
        f"-r {path.parent}/requirements/requirements-{path.stem}.txt, or set LLAMA_CPP_SOURCE to a whole tree"
    ):
        spec.loader.exec_module(module)
    return module


def version() -> str:
    _loaded()
    return str(script())


def _model_class(name: str) -> Any:
    converter = _loaded()
    try:
        return getattr(converter, "get_model_class", converter.ModelBase.from_model_architecture)(name)
    except NotImplementedError:
        return None


def knows(model_type: str, model_class: str) -> bool:
    return _model_class(model_class) is not None


def _plain_vocabulary() -> Any:
    """The converter takes only tokenizers that it knows by their hash, so a made-up one is written as plain BPE."""
    (text_model,) = (each for each in _loaded().ModelBase.__subclasses__() if each.__name__ == "TextModel")
    prepare = text_model.prepare_metadata

    def with_plain_vocabulary(self: Any, vocab_only: bool) -> None:
        self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        self.set_vocab = self._set_vocab_gpt2
        prepare(self, vocab_only=vocab_only)

    return patch.object(text_model, "prepare_metadata", with_plain_vocabulary)


def convert(model: Path, out: Path, *flags: str, plain_vocabulary: bool = False) -> Path:
    """`flags` are the script's own, such as `--outtype=q8_0` or `--mmproj`."""
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    model_class = (config.get("architectures") or [""])[0]
    if not knows(config["model_type"], model_class):
        raise UnsupportedError(f"{SCRIPT} does not know {model_class}")
    if getattr(_model_class(model_class), "supports_mtp_export", False) and "--mmproj" not in flags:
        # transformers has no layers for drafting tokens, so a twin has none.
        flags = ("--no-nextn", *flags)
    file = out / ("mmproj.gguf" if "--mmproj" in flags else "model.gguf")
    with ExitStack() as patches:
        words = [str(script()), str(model), f"--outfile={file}", "--outtype=f32", *flags]
        patches.enter_context(patch.object(sys, "argv", words))
        if plain_vocabulary or is_made_up(model):
            patches.enter_context(_plain_vocabulary())
        _loaded().main()
    return file
