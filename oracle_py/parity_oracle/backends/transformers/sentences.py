"""A sentence-transformers folder's pooling, dense and normalising modules, loaded by that library itself."""

import functools
import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...protocol.errors import InputError
from ..base import Addition
from ..refusals import missing_package

# The model's new member, and the field that it adds to the model's result.
MEMBER, FIELD = "sentence", "sentence_embedding"
LISTING = "modules.json"
KINDS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")


def listed_modules(folder: str) -> list[dict[str, Any]]:
    """Those after the transformer. Rust has checked the file's form."""
    path = Path(folder, LISTING)
    return json.loads(path.read_text(encoding="utf-8"))[1:] if path.is_file() else []


def _names(listed: list[dict[str, Any]]) -> list[str]:
    kinds = [entry["type"].rpartition(".")[2].lower() for entry in listed]
    return [f"{kind}_{at + 1}" if kind in kinds[:at] else kind for at, kind in enumerate(kinds)]


class SentenceModules(nn.ModuleDict):
    def forward(self, hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
        pooling, *others = self.values()
        embedding: Tensor = pooling(hidden, attention_mask)
        for module in others:
            embedding = module(embedding)
        return embedding


def _on_tensors(module: nn.Module, is_pooling: bool) -> nn.Module:
    """The library's modules pass one dict along and write into it, which would hide what each computes."""
    on_features = module.forward

    def pool(hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
        masks = {} if attention_mask is None else {"attention_mask": attention_mask}
        return on_features({"token_embeddings": hidden, **masks})[FIELD]

    vars(module)["forward"] = pool if is_pooling else lambda embedding: on_features({FIELD: embedding})[FIELD]
    return module


def load_modules(folder: str) -> SentenceModules:
    try:
        from sentence_transformers.util import import_from_string
    except ImportError as error:
        error.name = "sentence-transformers" if error.name == "sentence_transformers" else error.name
        raise missing_package(error, f"`output.{FIELD}`") from error
    modules, listed = SentenceModules(), listed_modules(folder)
    for at, (name, entry) in enumerate(zip(_names(listed), listed, strict=True)):
        package, kind = entry["type"].partition(".")[0], entry["type"].rpartition(".")[2]
        if package != "sentence_transformers" or kind not in KINDS or (kind == "Pooling") != (at == 0):
            raise InputError(
                f"{LISTING} has `{entry['type']}`, and parity runs a Pooling module followed by "
                f"{', '.join(KINDS[1:])}. Return the model from a --reference instead."
            )
        try:
            module_class: Any = import_from_string(entry["type"])
            module = module_class.load(folder, subfolder=entry["path"], local_files_only=True)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(f"`{entry['path']}` does not load ({error}). Download the model again.") from error
        if not getattr(module, "include_prompt", True):
            raise InputError(
                f"`{entry['path']}` leaves a prompt out of its pooling, and a trace does not say how long that is. "
                f"Leave `output.{FIELD}` out."
            )
        modules[name] = _on_tensors(module, is_pooling=at == 0)
    return modules.eval()


def as_addition(model: Any, folder: str) -> Addition | None:
    """Once the model has been given its sentence modules, its result has their embedding too."""
    if not (listed := listed_modules(folder)):
        return None
    own_forward = model.forward

    @functools.wraps(own_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        output = own_forward(*args, **kwargs)
        if hasattr(model, MEMBER) and "last_hidden_state" in output:
            output[FIELD] = getattr(model, MEMBER)(output["last_hidden_state"], kwargs.get("attention_mask"))
        return output

    vars(model)["forward"] = forward
    return Addition(
        MEMBER, FIELD, [f"{MEMBER}.{name}" for name in _names(listed)], functools.partial(load_modules, folder)
    )
