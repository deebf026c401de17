"""Hypotheses about a model's inputs, where those differ from what they should have been."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.change import Change
from ...engine.replay import offered
from ...protocol.stages import Holds
from ...scripts.trace import TraceScript
from ..context import StageContext
from ..hypothesis import Hypothesis
from .differences import Difference, describe_ids, describe_positions
from .pixels import Variant, grey_level, pixel_variants

# Libraries round one filter differently, so it may match only to a grey level. It must then be this many times nearer.
NEARER = 3


def _argument(context: StageContext) -> str:
    """The argument of `forward` that the stage is."""
    if context.stage.holds in (Holds.INPUT_IDS, Holds.POSITION_IDS):
        return context.stage.holds.value
    texts = context.script.driver.calls[context.step].texts if context.step >= 0 else {}
    return next((argument for argument, text in texts.items() if text == context.stage.name), "")


def requested_argument(context: StageContext) -> str | None:
    """The same, if a processor makes it of the request."""
    script, argument = context.script, _argument(context)
    if isinstance(script, TraceScript):
        return argument if script.requested and (context.step, argument) in script.requested.checks else None
    return argument or None


def integers(context: StageContext) -> Iterator[Hypothesis]:
    """These are exact, so a description that is true of them needs no other proof."""
    script, argument = context.script, _argument(context)
    expected, difference = offered(context.session.offers["truth"]), None
    check = script.checks[context.step].get(argument) if isinstance(script, TraceScript) else None
    if check and check.lost_cache:
        difference = Difference("cache-lost", check.lost_cache)
    elif argument.endswith("position_ids"):
        difference = describe_positions(context.port, expected)
    elif argument.endswith("input_ids") and requested_argument(context):
        difference = describe_ids(context.port, expected, context.backend.tokenizer)
    if difference:
        yield Hypothesis(difference.name, difference.detail, Change(output=lambda _: context.port))


def _made(context: StageContext, processor: Any, variant: Variant, reference: Tensor) -> Tensor:
    assert context.script.request
    made = variant.process(processor, context.script.request)[_argument(context)]
    return made.reshape(context.port.shape) if made.numel() == context.port.numel() else made


def _roughly(context: StageContext, processor: Any, variant: Variant, reference: Tensor) -> Tensor:
    made, port = _made(context, processor, variant, reference), context.port.float()
    if made.shape != port.shape or reference.numel() != port.numel():
        return reference
    slack = 1.01 * grey_level(processor) + torch.finfo(context.port.dtype).eps * port.abs()
    is_near = NEARER * (port - made).norm() < (port - reference.reshape(port.shape)).norm()
    return port if is_near and ((port - made).abs() <= slack).all() else reference


def _variants(context: StageContext) -> Iterator[tuple[Any, Variant]]:
    request, argument = context.script.request, requested_argument(context)
    if request and request.pictures and argument and not argument.endswith("ids"):
        processor = context.backend.processors.load("torchvision")
        yield from ((processor, variant) for variant in pixel_variants(processor, request))


def pixels(context: StageContext) -> Iterator[Hypothesis]:
    for processor, variant in _variants(context):
        yield Hypothesis(variant.name, variant.detail, Change(output=partial(_made, context, processor, variant)))


def pixels_to_a_grey_level(context: StageContext) -> Iterator[Hypothesis]:
    for processor, variant in _variants(context) if context.port.is_floating_point() else ():
        detail = f"to within one grey level, {variant.detail}"
        yield Hypothesis(variant.name, detail, Change(output=partial(_roughly, context, processor, variant)))


HYPOTHESES = [integers, pixels, pixels_to_a_grey_level]
