"""What `generate` does around a model's forward calls, through transformers' own private steps."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.generation import utils
from transformers.modeling_outputs import BaseModelOutput

from .handover import generating_member
from .hooks import IS_OLDER


@dataclass
class EncoderOutput(BaseModelOutput):
    """What an encoder gave. A model may hand on further fields of its own, such as a router's logits."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class Generation:
    def __init__(self, model: Any) -> None:
        self._model = model
        # Whether its `generate` runs the tower, and leaves the rest to a member's.
        self.hands_over = generating_member(model) is not None
        # Whether the tower can run before `forward`.
        self.takes_features = getattr(model, "_supports_mm_encoder_outputs", lambda: False)() and not self.hands_over
        self.chooses_tokens = hasattr(model, "_get_logits_processor")
        # The module that gives a picture's tokens positions in time, height and width.
        self.indexer: Any = next((module for module in model.modules() if hasattr(module, "get_rope_index")), None)
        self._with_deltas = [module for module in model.modules() if "rope_deltas" in vars(module)]

    def forget_positions(self) -> None:
        """An M-RoPE model remembers its delta from one call to the next."""
        for module in self._with_deltas:
            module.rope_deltas = None

    def first_cache(self) -> Any:
        """None, since a model makes its own. One that is configured as an encoder does not, but fills `generate`'s."""
        config = self._model.config
        is_encoder = vars(config).get("is_decoder") is False and not getattr(config, "is_encoder_decoder", False)
        return DynamicCache() if is_encoder and not IS_OLDER else None

    def encoded(self, hidden: Tensor) -> EncoderOutput:
        return EncoderOutput(last_hidden_state=hidden)

    def encode_pictures(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs without their pixels, and the tower's output for each modality."""
        inputs = self._model._prepare_multimodal_encoder_kwargs_for_generation(dict(inputs))
        return inputs, inputs.pop("mm_encoder_outputs")

    def with_features(self, inputs: dict[str, Any], rows: dict[str, tuple[Any, Tensor]]) -> dict[str, Any]:
        """`rows` has each modality's features, and which of their rows this call takes."""
        taken = {modality: utils._slice_mm_encoder_output(*part) for modality, part in rows.items()}
        return {**inputs, "mm_encoder_outputs": taken}

    def settings(self, overrides: dict[str, Any], prompt_length: int) -> Any:
        """The checkpoint's `generation_config.json`, with the defaults that `generate` fills in."""
        settings = copy.deepcopy(self._model.generation_config)
        # transformers 4 has its defaults in the config already.
        for name, default in getattr(settings, "_get_default_generation_params", dict)().items():
            if getattr(settings, name, None) is None:
                setattr(settings, name, default)
        # Those two depend on a length limit that a trace does not hold.
        for name, value in {"forced_eos_token_id": None, "num_beams": 1, **overrides}.items():
            setattr(settings, name, value)
        if settings.min_new_tokens:
            settings.min_length = prompt_length + settings.min_new_tokens
        self._model._prepare_special_tokens(settings, device="cpu")
        return settings

    def logits_processors(
        self, settings: Any, prompt_length: int, source: Tensor | None, masks: dict[str, Tensor]
    ) -> Any:
        """A list that can be called with the ids so far and the logits. `source` is the encoder's ids."""
        return self._model._get_logits_processor(settings, prompt_length, source, device="cpu", model_kwargs=masks)
