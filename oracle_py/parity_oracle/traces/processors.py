"""A checkpoint's own processor, by either of transformers' picture backends."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor

from ..errors import InputError
from ..processing import Request, run_processor
from ..tokenising import Tokenisation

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
        return self._run([request], backend)[0]

    def run_each_tokenisation(self, request: Request, backend: str) -> dict[Tokenisation, dict[str, Tensor]]:
        """transformers' own alone, unless the two differ on this request."""
        rebuilt, as_filed = self._run([replace(request, tokenisation=kind) for kind in Tokenisation], backend)
        if "input_ids" not in rebuilt or rebuilt["input_ids"].equal(as_filed["input_ids"]):
            return {Tokenisation.REBUILT: rebuilt}
        return {Tokenisation.REBUILT: rebuilt, Tokenisation.AS_FILED: as_filed}

    def _run(self, requests: list[Request], backend: str | None) -> list[dict[str, Tensor]]:
        has_pictures = bool(requests[0].pictures)
        try:
            processor = self.load(backend if has_pictures else None)
            if has_pictures and hasattr(processor, "encode"):
                raise InputError("this model takes no pictures. Leave out --image.")
            return [run_processor(processor, request) for request in requests]
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"the model's processor does not take this --image and --prompt ({error}).") from error
