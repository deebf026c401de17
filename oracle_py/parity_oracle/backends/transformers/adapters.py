"""A PEFT adapter over its base model, loaded by PEFT itself."""

import json
import warnings
from pathlib import Path
from typing import Any

from ...protocol.errors import InputError
from ..refusals import missing_package, some_of

# Where Rust puts an adapter's files, within its copy of the base's.
FOLDER = "adapter"
# What a `PeftModel` puts before the base model's paths.
PATH_PREFIX = "base_model.model."


def has_adapter(folder: str) -> bool:
    return Path(folder, FOLDER).is_dir()


def with_adapter(model: Any, folder: str) -> Any:
    """The base model itself, with the adapter's layers in place of those that it adapts."""
    try:
        import peft
        from safetensors import safe_open
    except ImportError as error:
        raise missing_package(error, "a PEFT adapter") from error
    path = Path(folder, FOLDER)
    try:
        if peft.PeftConfig.from_pretrained(str(path)).is_prompt_learning:
            kind = json.loads((path / "adapter_config.json").read_text(encoding="utf-8"))["peft_type"]
            raise InputError(
                f"a {kind} adapter adds tokens and changes no layer. Return it from a --reference instead."
            )
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            adapted = peft.PeftModel.from_pretrained(model, str(path), torch_device="cpu")
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        said = " ".join(str(error).split())[:400]
        raise InputError(f"the adapter does not fit its base model ({said}). Check adapter_config.json.") from error
    # PEFT only warns, and leaves such a layer as it was made.
    if lacking := next((str(one.message) for one in warned if "missing adapter keys" in str(one.message)), None):
        raise InputError(f"the adapter lacks weights that its config asks for. PEFT says: {lacking[:400]}")
    with safe_open(path / "adapter_model.safetensors", "pt") as stored:
        unused = set(stored.keys()) - peft.get_peft_model_state_dict(adapted, save_embedding_layers=True).keys()
    if unused:
        raise InputError(
            f"the adapter has {some_of(list(unused))}, for which its config has no layer. Mend `target_modules`."
        )
    return adapted.get_base_model().eval()
