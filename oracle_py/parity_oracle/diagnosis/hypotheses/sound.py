"""Hypotheses about how a port makes a speech model's features from a sound."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from ...engine.change import Change
from ..context import Source, StageContext
from ..hypothesis import Hypothesis
from .inputs import requested_argument


def _padded_frames(unpadded: Tensor, port: Tensor) -> Tensor:
    """Filled up to the port's shape with the one value that the port ends with."""
    padded = torch.full(port.reshape(-1, *port.shape[1 - unpadded.ndim :]).shape, float(port.flatten()[-1]))
    kept = tuple(slice(min(sizes)) for sizes in zip(unpadded.shape, padded.shape, strict=True))
    padded[kept] = unpadded[kept]
    return padded


def sound(context: StageContext) -> Iterator[Hypothesis]:
    argument, request = requested_argument(context), context.script.request
    if argument is None or request is None or request.audio is None or not context.port.is_floating_point():
        return
    from ...backends.transformers import sound

    extractor = context.backend.processors.feature_extractor
    channels = sound.channels(request.audio, extractor.sampling_rate)
    mono = channels.mean(1)

    def made(samples: sound.Samples, **options: object) -> Tensor:
        return sound.features(extractor, samples, **options)[argument]

    def with_setting(name: str, value: object) -> Tensor:
        with patch.object(extractor, name, value):
            return made(mono)

    exact, port = made(mono), context.port
    variants: list[tuple[str, str, Callable[[], Tensor]]] = [
        (
            "sound-padding",
            f"the features are padded with {float(port.flatten()[-1]):g}; the reference pads the sound first",
            lambda: _padded_frames(made(mono, padding="longest"), port),
        ),
        ("sound-padding", "the sound is not padded", partial(made, mono, padding="longest")),
        ("sound-padding", "the sound is padded at its start", partial(with_setting, "padding_side", "left")),
        ("sound-scale", "the samples are not divided by 32768", partial(made, mono * np.float32(32768))),
    ]
    if channels.shape[1] > 1:
        detail = "only the first channel is used; the reference takes the mean of all"
        variants.append(("sound-channels", detail, partial(made, channels[:, 0])))
    if getattr(extractor, "do_normalize", False):
        variants.append(("sound-scale", "`do_normalize` is ignored", partial(with_setting, "do_normalize", False)))

    def in_its_place(make: Callable[[], Tensor], reference: Tensor) -> Tensor:
        other = make()
        if other.numel() != exact.numel():
            return other
        # The baseline's rounding stays, where the variant leaves a value as it is.
        return torch.where(other == exact, reference.reshape(exact.shape), other).reshape(reference.shape)

    for name, detail, make in variants:
        yield Hypothesis(name, detail, Change(output=partial(in_its_place, make)))


HYPOTHESES: list[Source] = [sound]
