"""Which picture's features each placeholder gets, where a prompt comes in chunks or is copied for beams."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from .calls import Call

# transformers' token type for each kind of placeholder.
TOKEN_TYPES = {"image": 1, "video": 2}


def pixels_of(given: dict[str, Tensor]) -> list[Tensor]:
    return [tensor for name, tensor in given.items() if "pixel_values" in name or name == "image_patches"]


def placeholder_types(config: Any, ids: Tensor) -> Tensor:
    types = torch.zeros_like(ids)
    for modality, number in TOKEN_TYPES.items():
        if isinstance(token := getattr(config, f"{modality}_token_id", None), int):
            types[ids == token] = number
    return types


def picture_count(given: dict[str, Tensor]) -> int:
    for name in ("image_grid_thw", "image_grids", "image_sizes"):
        if name in given:
            return len(given[name])
    return sum(pixels.shape[:-3].numel() for pixels in pixels_of(given) if pixels.ndim > 3)


@dataclass
class Prompt:
    """Calls that follow one another on one cache, and share one set of pictures."""

    # The call that brought the pictures. A port with no cache uses them again in later prompts.
    pictures_from: int
    steps: list[int] = field(default_factory=list)
    # For each step, `[batch, length]`.
    types: list[Tensor] = field(default_factory=list)
    has_placeholders: bool = False

    def add(self, step: int, types: Tensor) -> None:
        self.steps.append(step)
        self.types.append(types)
        self.has_placeholders |= bool(types.any())

    def is_open(self) -> bool:
        """Whether a picture has still to begin or to end."""
        return not self.has_placeholders or bool(self.types[-1][:, -1].any())


class Media:
    def __init__(self, backend: Backend, calls: list[Call]) -> None:
        self._backend, self._calls = backend, calls
        self.prompts: dict[int, Prompt] = {}
        self._latest: Prompt | None = None
        # The calls whose features are used by a later call too.
        self._shared: set[int] = set()

    def add(self, step: int) -> None:
        """Takes the next of the calls into account."""
        call, prompt = self._calls[step], self._latest
        if call.ids is None or call.ids.ndim != 2:
            return
        types, has_pixels = placeholder_types(self._backend.config, call.ids), bool(pixels_of(call.given))
        goes_on = prompt is not None and call.past > 0 and prompt.steps[-1] == step - 1
        if has_pixels and not (prompt and goes_on and prompt.is_open() and self._repeats(prompt, call)):
            prompt = Prompt(step)
        elif prompt and not call.past and types.any():
            prompt = Prompt(prompt.pictures_from)
        # A decode step may choose a placeholder's id, which is then a token like any other.
        elif not (prompt and goes_on and len(types) == len(prompt.types[0]) and (call.length > 1 or prompt.is_open())):
            return
        prompt.add(step, types)
        self.prompts[step] = self._latest = prompt
        if step != prompt.pictures_from and types.any():
            self._shared.add(prompt.pictures_from)

    def _repeats(self, prompt: Prompt, call: Call) -> bool:
        earlier, now = pixels_of(self._calls[prompt.pictures_from].given), pixels_of(call.given)
        return len(earlier) == len(now) and all(map(torch.equal, earlier, now))

    def types(self, step: int) -> Tensor:
        """`[batch, length]`: the token type of each place that gets a picture's features, and else 0."""
        call, prompt = self._calls[step], self.prompts.get(step)
        if prompt is None:
            return torch.zeros(call.batch, call.length, dtype=torch.long)
        return prompt.types[step - prompt.steps[0]]

    def encodes_apart(self, step: int) -> bool:
        """Whether the tower must run before `forward`, as it does in `generate`."""
        prompt, call = self.prompts.get(step), self._calls[step]
        if prompt is None or not (self._backend.generation and self._backend.generation.takes_features):
            return False
        has_copies = call.batch > 1 and call.ids is not None and torch.equal(call.ids[0], call.ids[1])
        return prompt.pictures_from in self._shared or (has_copies and step == prompt.pictures_from)

    def with_features(self, step: int, inputs: dict[str, Any], features: dict[str, Any]) -> dict[str, Any]:
        """Runs the tower on any pixels in `inputs`, into `features`, and gives this call its rows of those."""
        generation = self._backend.generation
        assert generation
        if pixels_of(self._calls[step].given):
            inputs, encoded = generation.encode_pictures(inputs)
            features.clear()
            features.update(encoded)
        prompt = self.prompts[step]
        start = sum(types.shape[1] for types in prompt.types[: step - prompt.steps[0]])
        sliced = {}
        for modality, output in features.items():
            is_placeholder = torch.cat(prompt.types, dim=1) == TOKEN_TYPES[modality]
            made = sum(part.shape[:-1].numel() for part in output.pooler_output)
            wanted = int(is_placeholder.sum())
            copies = (
                wanted // made if wanted % made == 0 and wanted and len(is_placeholder) % (wanted // made) == 0 else 1
            )
            if wanted < made:
                raise ValueError(f"the tower gives {made} {modality} features for {wanted} placeholders")
            distinct = is_placeholder[::copies]
            rows = (distinct.flatten().cumsum(0).view_as(distinct) - 1).repeat_interleave(copies, dim=0)
            here = slice(start, start + self._calls[step].length)
            if is_placeholder[:, here].any():
                sliced[modality] = output, rows[:, here][is_placeholder[:, here]]
        return generation.with_features(inputs, sliced)
