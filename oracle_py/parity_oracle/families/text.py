from typing import Any

import transformers

from .base import Family


class TextOnly(Family):
    model_class = "AutoModelForCausalLM"
    text_layers = "model.layers"

    def load_processor(self, folder: str) -> Any:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
