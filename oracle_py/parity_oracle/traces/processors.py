"""A checkpoint's own processor, by either of transformers' picture backends."""

from functools import cached_property
from typing import Any

import transformers
from torch import Tensor

from ..errors import InputError
from ..processing import Request, run_processor

# transformers' name for each backend, and the library behind it.
BACKENDS = {"torchvision": "torchvision", "pil": "Pillow"}


class Processors:
    def __init__(self, folder: str, trust_remote_code: bool, assembled: Any = None) -> None:
        self._folder, self._trust, self._assembled = folder, trust_remote_code, assembled

    def load(self, backend: str | None = None) -> Any:
        if self._assembled:
            return self._assembled
        processor = transformers.AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)
        if backend is None or hasattr(processor, "encode"):
            return processor
        # Video processors have one backend only, so the choice is made for pictures alone.
        images = transformers.AutoImageProcessor.from_pretrained(
            self._folder, trust_remote_code=self._trust, backend=backend
        )
        if not hasattr(processor, "image_processor"):
            return images
        processor.image_processor = images
        return processor

    @cached_property
    def tokenizer(self) -> Any:
        """`None` where the checkpoint has none that loads."""
        try:
            return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trust)
        except (OSError, ValueError, TypeError, KeyError, ImportError):
            return None

    def run(self, request: Request, backend: str | None = None) -> dict[str, Tensor]:
        try:
            processor = self.load(backend if request.pictures else None)
            if request.pictures and hasattr(processor, "encode"):
                raise InputError("this model takes no pictures. Leave out --image.")
            return run_processor(processor, request)
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"the model's processor does not take this --image and --prompt ({error}).") from error
