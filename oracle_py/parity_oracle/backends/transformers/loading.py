"""Loads a checkpoint with eager attention, and never lets transformers fill in a weight at random."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from ...protocol.errors import InputError
from ..refusals import missing_package, refuse_missing
from . import hooks, streaming


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def read_config(folder: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    return config


def named_class(name: str) -> Any:
    return getattr(transformers, name)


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


def load(model_class: Any, folder: str, dtype: torch.dtype, **options: Any) -> Any:
    model, absent = load_with_gaps(model_class, folder, dtype, **options)
    refuse_missing(absent)
    return model


def load_with_gaps(model_class: Any, folder: str, dtype: torch.dtype, **options: Any) -> tuple[Any, list[str]]:
    """The model, and the weights that its checkpoint lacks. Those are NaN, so that any use of one shows."""
    hooks.check_library()
    options["attn_implementation"] = "eager"
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "local_files_only": True}
    config = read_config(folder)
    if config.get("experts_implementation") not in (None, "eager"):
        # The others need a GPU, or a copy of an expert for each token.
        options["experts_implementation"] = "auto"
    is_streamed = not hooks.IS_OLDER and not config.get("quantization_config")
    try:
        with streaming.leaving_weights_in_files() if is_streamed else nullcontext():
            # Streamed weights keep their stored dtype, so this one is only that of what the model computes itself.
            model, info = model_class.from_pretrained(folder, dtype=torch.float32 if is_streamed else dtype, **options)
    except ImportError as error:
        raise missing_package(error, "this model") from error
    except StrictDataclassError as error:
        raise InputError(f"transformers rejects config.json: {error.__cause__ or error}. Mend that key.") from error
    mismatched = [f"{entry[0]} in the shape that its config gives" for entry in info["mismatched_keys"]]
    absent, held = list(info["missing_keys"]), model.state_dict(keep_vars=True)
    if mismatched or not all(held[name].is_floating_point() for name in absent):
        refuse_missing([*absent, *mismatched])
    for name in absent:
        held[name].data = torch.full_like(held[name], torch.nan)
    return model.eval(), absent
