"""Writes a model that is in memory as what `parity run` takes for its reference."""

import copy
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from ._arguments import path_of

_LOADS_A_MODULE = """\
import sys

import torch


def load():
    sys.path[:0] = {paths!a}
    return torch.load(__file__.removesuffix(".py") + ".pt", map_location="cpu", weights_only=False)
"""


def _is_from(library: str, model: Any) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in type(model).__mro__)


def model_flag(model: Any, processor: Any, scratch: Path) -> str:
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise TypeError(f"`processor` must be a transformers processor or tokenizer, not {type(processor).__name__}.")
    model = getattr(model, "_orig_mod", model)
    if _is_from("peft", model) and _is_from("transformers", model.get_base_model()):
        return f"--model={_adapter_folder(model, processor, scratch)}"
    if _is_from("transformers", model) or _is_from("sentence_transformers", model):
        return f"--model={_checkpoint_folder(model, processor, scratch)}"
    if processor is not None:
        raise TypeError("`processor` goes with a transformers model in memory. Leave it out.")
    if _is_from("torch", model):
        return f"--reference={_module_function(model, scratch)}"
    return f"--model={path_of('model', model, 'a torch module, a hub id or ')}"


def _module_function(module: Any, scratch: Path) -> str:
    import cloudpickle
    import torch

    file = scratch / "module_in_memory.py"
    try:
        torch.save(module, file.with_suffix(".pt"), pickle_module=cloudpickle)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(f"`model` cannot be copied ({error}). Make it in a function, and use --reference.") from None
    paths = [os.path.abspath(path) for path in sys.path]
    file.write_text(_LOADS_A_MODULE.format(paths=paths), encoding="utf-8")
    return f"{file}:load"


def _adapter_folder(model: Any, processor: Any, scratch: Path) -> Path:
    if len(model.active_adapters) != 1:
        raise TypeError("`model` has several active adapters. Join them with `add_weighted_adapter`.")
    (name,), own = model.active_adapters, copy.deepcopy(model)
    if any(getattr(module, "merged", False) for module in own.modules()):
        own.unmerge_adapter()
    own.peft_config[name].base_model_name_or_path, own.peft_config[name].revision = str(scratch / "model"), None
    own.save_pretrained(str(scratch / "adapter"), selected_adapters=[name], save_embedding_layers=False)
    _checkpoint_folder(own.unload(), processor, scratch)
    return scratch / "adapter" / ("" if name == "default" else name)


def _checkpoint_folder(model: Any, processor: Any, scratch: Path) -> str:
    folder = scratch / "model"
    model.save_pretrained(str(folder))
    if processor is not None:
        processor.save_pretrained(folder)
    # A subclass saves its own name, which the oracle cannot load. Its reference is the class that it extends.
    stock = [base.__name__ for base in type(model).__mro__ if base.__module__.startswith("transformers.models.")]
    if stock:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        (folder / "config.json").write_text(json.dumps(config | {"architectures": stock[:1]}), encoding="utf-8")
    return str(folder)
