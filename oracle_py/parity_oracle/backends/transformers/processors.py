"""A checkpoint's own processor, with either library for its pictures."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import transformers
from torch import Tensor

from ...protocol.errors import InputError
from ...protocol.request import File, Request, Tokenisation
from .processing import run_processor


class Processors:
    def __init__(self, folder: str, trust_remote_code: bool, own: Any = None) -> None:
        """`own` stands in for the processor that transformers would load."""
        self._folder, self._trust, self._own = folder, trust_remote_code, own
        self._loaded_once = cache(self.load)

    def load(self, library: str | None = None) -> Any:
        if self._own is not None:
            return self._own
        processor = transformers.AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)
        if library is None or hasattr(processor, "encode"):
            return processor
        # Video processors have one library only, so the choice is made for pictures alone.
        images = transformers.AutoImageProcessor.from_pretrained(
            self._folder, trust_remote_code=self._trust, backend=library
        )
        if not hasattr(processor, "image_processor"):
            return images
        processor.image_processor = images
        return processor

    @cached_property
    def feature_extractor(self) -> Any:
        try:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(self._folder, trust_remote_code=self._trust)
        except (OSError, ValueError, TypeError, KeyError):
            extractor = None
        if not hasattr(extractor, "sampling_rate"):
            raise InputError("this model has no feature extractor for sound. Leave out --audio.")
        return extractor

    @cached_property
    def tokenizer(self) -> Any:
        """`None` where the checkpoint has none that loads."""
        try:
            return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=self._trust)
        except (OSError, ValueError, TypeError, KeyError, ImportError):
            return None

    def run(self, request: Request, library: str | None = None) -> dict[str, Tensor]:
        return self._run([request], library)[0]

    def run_each_tokenisation(
        self, request: Request, library: str | None = None, made: dict[str, Tensor] | None = None
    ) -> dict[Tokenisation, dict[str, Tensor]]:
        """The request's own alone, unless the two differ on it. `made` is that one, where it is known."""
        own, (other,) = request.tokenisation, set(Tokenisation) - {request.tokenisation}
        requests = [replace(request, tokenisation=kind) for kind in ([other] if made else [other, own])]
        otherwise, made = [*self._run(requests, library), made or {}][:2]
        is_same = "input_ids" not in made or made["input_ids"].equal(otherwise["input_ids"])
        return {own: made} if is_same else {own: made, other: otherwise}

    def features_of(self, file: File, is_rounded_otherwise: bool = False) -> dict[str, Tensor]:
        """The features of a sound. Two runs that round otherwise differ by what an honest port's may."""
        from . import sound

        samples = sound.channels(file, self.feature_extractor.sampling_rate).mean(1)
        return sound.features(
            self.feature_extractor, sound.rounded_otherwise(samples) if is_rounded_otherwise else samples
        )

    def _run(self, requests: list[Request], library: str | None) -> list[dict[str, Tensor]]:
        if (file := requests[0].audio) is not None:
            return [self.features_of(file)] * len(requests)
        has_pictures = bool(requests[0].pictures)
        try:
            processor = self._loaded_once(library if has_pictures else None)
            if has_pictures and hasattr(processor, "encode"):
                raise InputError("this model takes no pictures. Leave out --image.")
            return [run_processor(processor, request) for request in requests]
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"the model's processor does not take this --image and --prompt ({error}).") from error
