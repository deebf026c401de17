"""The inputs that would expose this model's faults, read from its config."""

import io
from dataclasses import dataclass

import PIL.Image
import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.transformers.config import reaches, rope_switch, text_config
from ..protocol.errors import InputError
from ..protocol.request import File, Request

SHORT_PROMPT = 24
NEW_TOKENS = 3
# Heights and widths that no usual patch size divides.
ODD_SIZES = ((157, 301), (263, 121))
# With this many picks for each expert, an even router leaves none of a thousand unused.
PICKS_FOR_EACH_EXPERT = 16
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass
class Case:
    name: str
    purpose: str
    inputs: dict[str, Tensor]
    new_tokens: int = NEW_TOKENS


def _ids(backend: Backend, batch: int, length: int) -> Tensor:
    """Seeded ids that stand for no picture and end nothing."""
    special: set[int] = set()
    for config in (backend.config, text_config(backend.config)):
        for name, value in vars(config).items():
            if name.endswith(("_id", "_token_index")) and isinstance(value, int | list):
                special.update(value if isinstance(value, list) else [value])
    size = text_config(backend.config).vocab_size
    ordinary = torch.tensor([token for token in range(size) if token not in special])
    return ordinary[torch.randint(len(ordinary), (batch, length), generator=torch.Generator().manual_seed(length))]


def _text_lengths(backend: Backend) -> dict[str, tuple[str, int]]:
    """By the case's name: its purpose, and the prompt's length."""
    config = text_config(backend.config)
    lengths = {"short": ("a short prompt and its decode steps", SHORT_PROMPT)}
    if limits := reaches(backend.config):
        title, size = max(limits.items(), key=lambda limit: limit[1])
        lengths["past_window"] = (f"a prompt longer than the {title} of {size} tokens", size + max(8, size // 8))
    if switch := rope_switch(backend.config):
        lengths["across_rope_switch"] = (f"decode steps across the RoPE switch at {switch} tokens", switch - 1)
        lengths["past_rope_switch"] = (f"a prompt past the RoPE switch at {switch} tokens", switch + 8)
    experts = next((count for name in EXPERT_COUNTS if isinstance(count := getattr(config, name, None), int)), 0)
    if experts > 1:
        each = getattr(config, "num_experts_per_tok", None) or 1
        length = max(2 * SHORT_PROMPT, experts * PICKS_FOR_EACH_EXPERT // each)
        lengths["every_expert"] = (f"enough tokens to reach each of the {experts} experts", length)
    return lengths


def _padded_batch(backend: Backend) -> Case:
    """A model that generates is padded on the left, and any other on the right."""
    mask = torch.arange(SHORT_PROMPT) < torch.tensor([[SHORT_PROMPT], [SHORT_PROMPT - 7]])
    pads_left = backend.can_generate and not backend.token_prefix
    mask = mask.flip(1) if pads_left else mask
    ids = _ids(backend, 2, SHORT_PROMPT).masked_fill(
        ~mask, getattr(text_config(backend.config), "pad_token_id", 0) or 0
    )
    return Case(
        "padded_batch", "a batch of two prompts of unequal length", {"input_ids": ids, "attention_mask": mask.long()}
    )


def _picture(height: int, width: int) -> File:
    noise = torch.randint(64, (height, width, 3), generator=torch.Generator().manual_seed(height))
    slopes = torch.arange(height)[:, None, None] * torch.tensor([1, 0, 2]) + torch.arange(width)[
        :, None
    ] * torch.tensor([0, 1, 1])
    file = io.BytesIO()
    PIL.Image.fromarray((slopes % 192 + noise).to(torch.uint8).numpy()).save(file, "PNG")
    return File(file.getvalue())


def _picture_request(count: int) -> Request:
    text = "How do these differ?" if count > 1 else "Describe this picture."
    parts = [*({"type": "image"} for _ in range(count)), {"type": "text", "text": text}]
    pictures = [_picture(*size) for size in ODD_SIZES[:count]]
    return Request([{"role": "user", "content": parts}], [{"role": "user", "content": text}], pictures, [], 0.0)


def cases(backend: Backend, most_tokens: int, request: Request | None) -> tuple[list[Case], list[str]]:
    """With `request`, the user's own input is one of them. Also gives notes on those that cannot be made."""
    processors, found, notes = backend.processors, list[Case](), list[str]()
    if request:
        found.append(Case("custom", "your own --prompt and --image", processors.run(request)))
    main_input = backend.main_input
    needs_pictures = not backend.can_generate and hasattr(backend.config, "vision_config")
    if main_input == "input_ids" and not needs_pictures:
        for name, (purpose, length) in _text_lengths(backend).items():
            if length + NEW_TOKENS <= most_tokens:
                found.append(Case(name, purpose, {"input_ids": _ids(backend, 1, length)}))
            else:
                notes.append(f"left out {purpose}: it needs {length} tokens, and the limit is {most_tokens}")
        found.append(_padded_batch(backend))
    if hasattr(backend.config, "vision_config") or main_input == "pixel_values":
        for name, count in (("one_picture", 1), ("two_pictures", 2)):
            try:
                found.append(
                    Case(name, f"{name.replace('_', ' ')} of odd size", processors.run(_picture_request(count)))
                )
            except InputError as error:
                notes.append(f"left out {name}: {error}")
    if not found:
        raise InputError(f"parity cannot make `{main_input}` for this model. Record a trace of your own input instead.")
    return found, notes
