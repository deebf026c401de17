"""The checkpoint that a file was converted from."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .stored import Stored, read_stored

# These keep a layer's matrix as [inputs, outputs].
_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
# Older checkpoints store these, and transformers computes them.
_COMPUTED = re.compile(r".*(inv_freq|\.masked_bias|position_ids)")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


def _parts(name: str) -> list[str]:
    *module, leaf = name.split(".")
    return [*module, _OLD_NORM_NAMES.get(leaf, leaf)]


def _is_weight(name: str, tensor: Stored) -> bool:
    is_causal_mask = name.endswith(".bias") and tensor.raw.ndim == 4
    return tensor.is_float and not is_causal_mask and not _COMPUTED.fullmatch(name)


class Source:
    def __init__(self, folder: Path) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        stored = read_stored(sorted(folder.glob("*.safetensors")))
        self.tensors = {name: tensor for name, tensor in stored.items() if _is_weight(name, tensor)}
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            parts = _parts(name)
            for start in range(len(parts)):
                self._by_ending[tuple(parts[start:])].append(name)

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    def is_input_major(self, name: str) -> bool:
        return self.config.get("model_type") in _CONV1D_MODELS and bool(_CONV1D.fullmatch(name))

    def find(self, name: str, size: int | None = None) -> str | None:
        """The one tensor whose name differs from `name` only in what it starts with. `size` settles a tie."""
        if name in self.tensors:
            return name
        parts = _parts(name)
        numbered = [at for at, part in enumerate(parts) if part.isdigit()]
        # The layer's number must be part of what is compared.
        last_start = numbered[0] if numbered else max(0, len(parts) - 2)
        for start in range(last_start + 1):
            found = self._by_ending.get(tuple(parts[start:]), [])
            if len(found) > 1:
                found = [other for other in found if self.tensors[other].raw.size == size]
            if len(found) == 1:
                return found[0]
        return None

    def tied_to(self) -> str | None:
        """The embedding that also serves as the head, where the checkpoint stores no head."""
        if any(name.endswith(("lm_head.weight", "embed_out.weight")) for name in self.tensors):
            return None
        endings = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")
        return next((name for name in self.tensors if name.endswith(endings)), None)
