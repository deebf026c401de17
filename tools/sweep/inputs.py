"""The arguments of a first forward call, drawn from torch's generator."""

import torch
from torch import Tensor

VOCABULARY = 160
# Ordinary tokens lie below the placeholders.
PLACEHOLDER, OPENING, CLOSING, UNUSED = 150, 151, 152, 153
PROMPT_TOKENS = 36

Inputs = dict[str, Tensor]


def tokens(count: int, batch: int = 1) -> Tensor:
    return torch.randint(4, PLACEHOLDER - 10, (batch, count))


def text() -> Inputs:
    return {"input_ids": tokens(PROMPT_TOKENS)}


def padded_text() -> Inputs:
    mask = (torch.arange(PROMPT_TOKENS) < torch.tensor([[PROMPT_TOKENS], [PROMPT_TOKENS - 9]])).long()
    return {"input_ids": tokens(PROMPT_TOKENS, batch=2) * mask, "attention_mask": mask}


def decoder_start() -> Inputs:
    return {"decoder_input_ids": tokens(5)}


def translation() -> Inputs:
    return text() | decoder_start()


def around(placeholders: int) -> Inputs:
    """A prompt with room for a picture's or a sound's features."""
    middle = torch.tensor([[OPENING, *[PLACEHOLDER] * placeholders, CLOSING]])
    return {"input_ids": torch.cat([tokens(4), middle, tokens(14)], dim=1)}


def marked(prompt: Inputs, argument: str) -> Inputs:
    return prompt | {argument: (prompt["input_ids"] == PLACEHOLDER).long()}


def picture(*leading: int, side: int = 24) -> Inputs:
    return {"pixel_values": torch.randn(*leading, 3, side, side)}


def packed_patches() -> Inputs:
    """A grid of 4 by 10 patches, each of two frames of 6 by 6 pixels, merged two by two."""
    patches = {"pixel_values": torch.randn(40, 3 * 2 * 6 * 6), "image_grid_thw": torch.tensor([[1, 4, 10]])}
    return marked(around(10), "mm_token_type_ids") | patches


def waveform(samples: int = 800) -> Inputs:
    return {"input_values": torch.randn(1, samples)}


def spectrogram(bins: int = 20, frames: int = 48) -> Inputs:
    return {"input_features": torch.randn(1, bins, frames)}
