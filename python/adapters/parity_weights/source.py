"""The checkpoint that a file was converted from."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .stored import Stored, read_stored

# These keep a layer's matrix as [inputs, outputs].
_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer"}
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")
# Older checkpoints store these, and transformers computes them.
_COMPUTED = re.compile(r".*(inv_freq|\.masked_bias|position_ids|token_type_ids)")
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOWER = re.compile(r".*?(vision|visual|audio|projector|connector)\w*")
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


def _parts(name: str) -> list[str]:
    *module, leaf = name.split(".")
    return [*module, _OLD_NORM_NAMES.get(leaf, leaf)]


def is_computed(name: str, tensor: Stored) -> bool:
    is_causal_mask = name.endswith(".bias") and tensor.raw.ndim == 4
    return is_causal_mask or bool(_COMPUTED.fullmatch(name))


def is_weight(name: str, tensor: Stored) -> bool:
    return tensor.is_float and not is_computed(name, tensor)


class Source:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        self.stored = read_stored(sorted(folder.glob("*.safetensors")))
        self.tensors = {name: tensor for name, tensor in self.stored.items() if is_weight(name, tensor)}
        self._by_ending: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            parts = _parts(name)
            for start in range(len(parts)):
                self._by_ending[tuple(parts[start:])].append(name)

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    def original(self, name: str) -> Stored:
        """The head of a checkpoint that stores none is its embedding."""
        return self.tensors[name if name in self.tensors else self.tied_to() or name]

    def experts(self) -> int:
        return next((self.text_config[key] for key in EXPERT_COUNTS if self.text_config.get(key)), 0)

    def tokens(self) -> float:
        """How many the tokenizer learned. A checkpoint's embedding may have more rows."""
        path = self._folder / "tokenizer.json"
        return len(json.loads(path.read_text(encoding="utf-8"))["model"]["vocab"]) if path.exists() else math.inf

    def picture_settings(self) -> dict[str, Any]:
        path = self._folder / "preprocessor_config.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    def is_draft(self, name: str) -> bool:
        """Whether it belongs to the layers that guess further tokens, which transformers does not load."""
        layer, depth = re.search(r"(?:^|model\.)layers\.([0-9]+)\.", name), self.text_config.get("num_hidden_layers")
        is_extra = bool(layer and depth and self.text_config.get("num_nextn_predict_layers") and int(layer[1]) >= depth)
        return is_extra or "mtp" in name.split(".")

    def is_past_the_features(self, name: str) -> bool:
        """Whether it is in a tower's layer after the one whose output the model takes, as LLaVA's last is."""
        layer, taken = re.search(r"vision.*\.layers\.([0-9]+)\.", name), self.config.get("vision_feature_layer")
        depth = (self.config.get("vision_config") or {}).get("num_hidden_layers")
        return bool(layer and depth and isinstance(taken, int) and int(layer[1]) >= taken % (depth + 1))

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
