"""Tells a server's format of weights from its logprobs. Each format's error is known beforehand, like a fault's."""

from dataclasses import dataclass, replace
from itertools import islice
from unittest.mock import patch

from torch import Tensor

from ...protocol.limits import Limits
from ...scripts.served.script import ServedScript
from ...scripts.served.weight_formats import FORMATS, WeightFormat
from .metric import LogprobMetric
from .reading import TRUTH

SAMPLED_MATRICES, SAMPLED_ROWS = 8, 128


@dataclass
class Recognised:
    weight_format: WeightFormat | None
    # What the size of the error would mean, if it came of quantised weights. None if the model has no such.
    bits: float | None


def _relative_error(weight_format: WeightFormat, samples: list[Tensor]) -> float:
    return sum(float((weight_format.rounder(one) - one).norm() / one.norm().clamp(min=1e-30)) for one in samples)


def recognise(script: ServedScript, metric: LogprobMetric, truth: Tensor, limits: Limits, reach: float) -> Recognised:
    def direction(weight_format: WeightFormat) -> Tensor:
        with patch.object(script, "weight_format", weight_format):
            return metric.between(script.computed(TRUTH).tensor, truth)

    first, error = FORMATS[0], metric.between(metric.port, truth)
    matrices = islice(script.matrices(first), SAMPLED_MATRICES)
    samples = [weights[0].detach().flatten(0, -2)[:SAMPLED_ROWS].float() for _, weights in matrices]
    directions = {first: direction(first)} if samples else {}
    if not (directions and (coarser := float(error.norm() / directions[first].norm())) < float("inf") and coarser):
        return Recognised(None, None)
    for other in FORMATS[1:]:
        if 1 / reach <= _relative_error(other, samples) / _relative_error(first, samples) / coarser <= reach:
            directions[other] = direction(other)
    shown = [one for one, own in directions.items() if limits.shows(metric.share(error, own))]
    bits = first.bits - float(error.new_tensor(coarser).log2())
    if not shown:
        return Recognised(None, bits)
    body = min(shown, key=lambda one: float((error - directions[one]).norm()))
    wider = [replace(body, has_head=True, has_embeddings=flag) for flag in (False, True)]
    directions |= {one: direction(one) for one in wider}
    return Recognised(min([body, *wider], key=lambda one: float((error - directions[one]).norm())), bits)
