"""Every input of a trace is either checked or listed as taken on trust."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.transformers.processing import PICTURE_LIBRARIES
from ..backends.transformers.tokenising import note
from ..protocol.errors import InputError
from ..protocol.request import Request
from .calls import ABOUT_THE_CACHE, Call
from .media import Media, pixels_of
from .names import without_step
from .positions import Positions

# They choose what is computed, and cannot make it wrong.
SWITCHES = ("use_cache", "logits_to_keep")


@dataclass
class Check:
    """An input, and what it should have been."""

    given: Tensor
    expected: Tensor
    # What the model gets in its place, where the oracle can derive it.
    derived: Tensor | None = None
    # `expected` from arithmetic that rounds otherwise, where that matters.
    baseline: Tensor | None = None
    # Set where the input shows that the port has lost its cache: the sentence that says so.
    lost_cache: str | None = None

    def is_equal(self) -> bool:
        if self.given.numel() != self.expected.numel():
            return False
        given = self.given.reshape(self.expected.shape)
        if not (given.is_floating_point() and self.expected.is_floating_point()):
            return bool((given == self.expected).all())
        step = 4 * torch.finfo(given.dtype).eps
        return torch.allclose(given.double(), self.expected.double(), rtol=step, atol=step)

    def error(self) -> float:
        if self.given.numel() != self.expected.numel():
            return torch.inf
        return float((self.given.flatten().double() - self.expected.flatten().double()).norm())


# By step and argument.
Checks = dict[tuple[int, str], Check]


@dataclass
class Requested:
    """A trace's inputs beside what the processor makes of `--image` and `--prompt`."""

    checks: Checks
    # What the processor makes and the trace lacks.
    left_out: dict[str, Tensor]
    # What resizes the pictures.
    library: str
    # Set where the prompt has two right tokenisations.
    tokenisation_note: str | None = None

    def failures(self) -> int:
        return sum(not check.is_equal() for check in self.checks.values())

    def distance(self) -> tuple[int, float]:
        return self.failures(), sum(check.error() for check in self.checks.values())


def against_request(backend: Backend, request: Request, calls: list[Call]) -> Requested:
    """By whichever of the two tokenisations, and of the libraries for pictures, is nearer to the trace."""
    processors, (first, *others) = backend.processors, PICTURE_LIBRARIES
    made = processors.run_each_tokenisation(request, first)
    tokenised = {tokenisation: _against(inputs, calls, first) for tokenisation, inputs in made.items()}
    tokenisation = min(tokenised, key=lambda tokenisation: tokenised[tokenisation].distance())
    options = [tokenised[tokenisation]]
    for library in others if request.pictures and options[0].failures() else ():
        with suppress(InputError):
            inputs = processors.run(replace(request, tokenisation=tokenisation), library)
            options.append(_against(inputs, calls, library))
    nearest = min(options, key=Requested.distance)
    if len(made) > 1:
        matches = all(check.is_equal() for (_, name), check in nearest.checks.items() if name == "input_ids")
        nearest.tokenisation_note = note(tokenisation if matches else None)
    if request.audio is not None:
        rounded = processors.features_of(request.audio, is_rounded_otherwise=True)
        for (_, name), check in nearest.checks.items():
            check.baseline = rounded[name]
    return nearest


def _against(made: dict[str, Tensor], calls: list[Call], library: str) -> Requested:
    first, prompt = calls[0].given, made.get("input_ids")
    if not first.keys() & made.keys() or (prompt is not None and "input_ids" not in first):
        lacking = "`input.*` tensor that the processor makes" if prompt is None else "`input.input_ids`"
        raise InputError(f"the trace has no {lacking}, so --image, --audio and --prompt check nothing. Leave them out.")
    for_each_token = [name for name in made if prompt is not None and made[name].shape == prompt.shape]
    checks: Checks = {}
    for name in made.keys() & first.keys() - {*for_each_token}:
        checks[0, name] = Check(first[name], made[name])
    start = 0
    for step, call in enumerate(calls if prompt is not None else ()):
        if prompt is None or start >= prompt.shape[1] or "input_ids" not in call.given:
            break
        ids, mask = call.given["input_ids"], call.given.get("attention_mask")
        real = torch.ones_like(ids).bool() if mask is None or mask.ndim != 2 else mask[:, -ids.shape[1] :] != 0
        real = real if real.shape == ids.shape and (real == real[0]).all() else torch.ones_like(ids).bool()
        end = start + int(real[0].sum())
        is_chunk = step + 1 < len(calls) and torch.equal(ids[0, real[0]], prompt[0, start:end])
        end = end if is_chunk else prompt.shape[1]
        for name in for_each_token:
            given = call.given.get(name)
            if given is not None and given.shape == ids.shape:
                checks[step, name] = Check(given, _among_padding(made[name][:, start:end], given, real))
        start = end
    left_out = {name: made[name] for name in made if name not in first and name not in for_each_token}
    in_order = sorted(checks, key=lambda place: (place[0], list(made).index(place[1])))
    return Requested({place: checks[place] for place in in_order}, left_out, library)


def _among_padding(own: Tensor, given: Tensor, real: Tensor) -> Tensor:
    """One row of tokens, in every row of the port's batch, around whatever it pads with."""
    if own.shape[1] != real[0].sum():
        return own
    return given.masked_scatter(real, own.to(given.dtype).expand(len(given), -1))


def derived(backend: Backend, calls: list[Call], media: Media, positions: Positions, trusted: set[str]) -> Checks:
    """The inputs that follow from the others."""
    checks: Checks = {}
    position_ids = f"{backend.token_prefix}position_ids"
    for step, call in enumerate(calls):
        for name, given in call.given.items():
            check = None
            if call.texts.get(name) in trusted:
                continue
            if name == position_ids and positions.can_check(step, given):
                check = Check(given, *positions.check(step, given))
            elif name == "cache_position" and call.length:
                places = torch.arange(call.past, call.past + call.length)
                check = Check(given, places, places)
            elif name == token_types_name(backend) and call.ids is not None:
                check = _token_types(backend, given, media.types(step))
            if check:
                checks[step, name] = check
    return checks


def token_types_name(backend: Backend) -> str:
    """The argument that marks a picture's tokens. Elsewhere `token_type_ids` mark segments, which ids do not show."""
    return "token_type_ids" if hasattr(backend.config, "mm_tokens_per_image") else "mm_token_type_ids"


def _token_types(backend: Backend, given: Tensor, own: Tensor) -> Check | None:
    if given.shape != own.shape:
        # `generate` may pass the types of all tokens so far.
        return None if given.ndim == 2 and given.shape[1] > own.shape[1] else Check(given, own, own)
    marks_more = bool(((given != 0) & (own == 0)).any())
    marks_fewer = bool(((given == 0) & (own != 0)).any())
    has_spatial_positions = backend.generation is not None and backend.generation.indexer is not None
    if marks_fewer or (marks_more and has_spatial_positions):
        return Check(given, own, own)
    # Some processors also mark the separators within a picture, or sound.
    return None if marks_more else Check(given, given)


def taken_on_trust(calls: list[Call], checked: set[tuple[int, str]]) -> list[str]:
    names = []
    for step, call in enumerate(calls):
        for name, text in call.texts.items():
            hides_nothing = name.endswith("attention_mask") and call.given[name].ndim == 2 and call.given[name].all()
            is_plain = hides_nothing or name in SWITCHES or (name in ABOUT_THE_CACHE and not call.given[name].any())
            if (step, name) not in checked and not is_plain:
                names.append(f"step.*.{without_step(text)}" if without_step(text) != text else text)
    return list(dict.fromkeys(names))


def has_merged_embeddings(backend: Backend, call: Call, embeddings: Tensor) -> bool:
    """Whether the rows at a prompt's placeholders are the pictures' features, and not all one token's."""
    token = getattr(backend.config, "image_token_id", None)
    if call.ids is None or token is None or not pixels_of(call.given) or embeddings.shape[:2] != call.ids.shape:
        return False
    rows = embeddings[call.ids == token]
    return bool((rows != rows[:1]).any())
