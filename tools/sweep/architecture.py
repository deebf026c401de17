from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from . import inputs


class Kind(StrEnum):
    DENSE = "dense"
    MIXTURE = "mixture"
    RECURRENT = "recurrent"
    VISION_LANGUAGE = "vision-language"
    AUDIO = "audio"
    ENCODER_DECODER = "encoder-decoder"
    ENCODER = "encoder"


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: Kind
    # The name of the class in transformers, and the arguments of its config.
    model_class: str
    settings: dict[str, Any]
    draw_inputs: Callable[[], dict[str, Tensor]] = inputs.text
    # Set where transformers' fused attention is absent, or is another function than its eager one.
    eager_only: bool = False

    def with_settings(self, **settings: Any) -> "Architecture":
        return replace(self, settings=self.settings | settings)

    def inputs(self, seed: int) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        return self.draw_inputs()
