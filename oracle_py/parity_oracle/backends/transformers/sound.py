"""A sound file through a model's own feature extractor."""

import io
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.errors import InputError

# At 16 kHz this is over an hour, and a gigabyte once a feature extractor has made its copies.
MOST_SAMPLES = 1 << 26

Samples = NDArray[np.float32]


def channels(file: bytes, rate: int) -> Samples:
    """`[samples, channels]`, from -1 to 1."""
    try:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            if sound.samplerate != rate:
                raise InputError(
                    f"--audio has {sound.samplerate} samples a second, and the model takes {rate}. No two resamplers "
                    f"agree, so convert the file first, as with `ffmpeg -ar {rate}`, and give the port that file too."
                )
            if not 0 < sound.frames * sound.channels <= MOST_SAMPLES:
                raise InputError(f"--audio has {sound.frames * sound.channels} samples. Give 1 to {MOST_SAMPLES}.")
            samples: Samples = sound.read(dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        said = getattr(error, "error_string", str(error)).rstrip(".")
        raise InputError(f"--audio cannot be read ({said}). Give a whole WAV or FLAC file.") from error
    if not np.isfinite(samples).all():
        raise InputError("--audio has samples that are not finite. Record it again.")
    return samples


def rounded_otherwise(samples: Samples) -> Samples:
    """Each sample one gap of f32 up or down. That moves a spectrum as far as an f32 transform's own rounding does."""
    ways = np.random.default_rng(0).choice(np.array([-np.inf, np.inf], np.float32), samples.shape)
    return np.where(samples == 0, samples, np.nextafter(samples, ways))


def features(extractor: Any, samples: Samples, **options: Any) -> dict[str, Tensor]:
    return dict(extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", **options))
