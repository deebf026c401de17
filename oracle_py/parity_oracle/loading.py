"""Loads a checkpoint with eager attention, and never lets transformers fill in a weight at random."""

import json
import re
import shlex
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from . import streaming
from .errors import InputError, MissingError


@dataclass
class Source:
    folder: str
    # What the weights are stored in.
    dtype: torch.dtype
    trust_remote_code: bool


def read_config(folder: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    return config


def own_model_class(folder: str, trust_remote_code: bool) -> Any:
    """The class that the checkpoint names: its own code, if trusted, or transformers'."""
    config = read_config(folder)
    remote = [name for name in config.get("auto_map") or () if name.startswith("AutoModel")]
    if remote and trust_remote_code:
        return getattr(transformers, max(remote, key=len))
    for name in config.get("architectures") or ():
        try:
            if hasattr(transformers, name):
                return getattr(transformers, name)
        except ImportError as error:
            raise missing_package(error, "this model") from error
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoModel
    if remote:
        raise InputError("the checkpoint has modelling code of its own. Read it, then pass --trust-remote-code.")
    raise InputError(
        f"transformers {transformers.__version__} has no model of type `{config.get('model_type')}`. "
        "Pick an environment that has it with --python."
    )


def some_of(names: list[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def refuse_missing(names: list[str], otherwise: str = "") -> None:
    if names:
        raise InputError(
            f"the checkpoint lacks {some_of(names)}, which transformers would fill at random. "
            f"Download it again, or mend its config.{otherwise}"
        )


def missing_package(error: ImportError, wanted_by: str) -> MissingError:
    """transformers names what it lacks in a paragraph of its own."""
    while isinstance(error.__cause__, ImportError):
        error = error.__cause__
    named = re.search(r"pip install (?:-U |--upgrade )?([A-Za-z0-9][\w.-]*\w)", str(error))
    package = named[1] if named else (error.name or "").partition(".")[0]
    if not package:
        return MissingError(f"{wanted_by} needs code that does not import: {' '.join(str(error).split())}")
    return MissingError(
        f"{wanted_by} needs the Python package `{package}`. "
        f"Install it with `{shlex.quote(sys.executable)} -m pip install {package}`, and run again."
    )


def load(model_class: Any, folder: str, dtype: torch.dtype, **options: Any) -> Any:
    model, absent = load_with_gaps(model_class, folder, dtype, **options)
    refuse_missing(absent)
    return model


def load_with_gaps(model_class: Any, folder: str, dtype: torch.dtype, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the weights that its checkpoint lacks. Those are NaN, so that any use of one shows."""
    options.setdefault("attn_implementation", "eager")
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "local_files_only": True}
    config = read_config(folder)
    if config.get("experts_implementation") not in (None, "eager"):
        # The others need a GPU, or a copy of an expert for each token.
        options["experts_implementation"] = "auto"
    is_streamed = streaming.is_supported() and not config.get("quantization_config")
    try:
        with streaming.leaving_weights_in_files() if is_streamed else nullcontext():
            # Streamed weights keep their stored dtype, so this one is only that of what the model computes itself.
            model, info = model_class.from_pretrained(folder, dtype=torch.float32 if is_streamed else dtype, **options)
    except ImportError as error:
        raise missing_package(error, "this model") from error
    mismatched = [f"{entry[0]} in the shape that its config gives" for entry in info["mismatched_keys"]]
    absent, held = list(info["missing_keys"]), model.state_dict(keep_vars=True)
    if mismatched or not all(held[name].is_floating_point() for name in absent):
        refuse_missing([*absent, *mismatched])
    for name in absent:
        held[name].data = torch.full_like(held[name], torch.nan)
    return model.eval(), absent
