"""A stated format, such as TF32, leaves open whether a port rounds to it or cuts bits off. Its values show which."""

from dataclasses import replace

import torch
from torch import Tensor

from ..engine.passes import MixedPrecision, Pass, TappedTensor
from ..engine.precision import Precision
from ..engine.replay import ReachedError, offered
from ..protocol.tensors import read
from ..scripts.trace import TraceScript


def _first_rounded_stage(
    script: TraceScript, dtype: torch.dtype, mixed: MixedPrecision
) -> tuple[Tensor, Tensor] | None:
    """The port's tensor and the baseline's."""
    found: list[TappedTensor] = []

    def answer(offer: TappedTensor) -> None:
        if offer.tap.module and offer.dtype != dtype and offer.tensor.is_floating_point():
            found.append(offer)
            raise ReachedError(None)

    run = Pass(script, Precision(dtype), answer, mixed=mixed)
    try:
        run.run_step(0, script.prepare(run))
    except ReachedError:
        port, offer = read(script.dumped.tensors[found[0].tap.stage.name]), found[0]
        if port.numel() == offer.tensor.numel():
            return offered(replace(offer, tensor=port.reshape(offer.tensor.shape))), offered(offer)
    return None


def rounds_toward_zero(script: TraceScript, dtype: torch.dtype, mixed: MixedPrecision) -> bool:
    """Whether the port is nearer to a baseline that does, than the two baselines are to each other."""
    other = replace(mixed, roundings=mixed.roundings.toward_zero())
    if dtype != torch.float32 or other.roundings == mixed.roundings:
        return False
    nearest, cut = (_first_rounded_stage(script, dtype, one) for one in (mixed, other))
    if not nearest or not cut:
        return False
    (port, to_nearest), (_, toward_zero) = nearest, cut
    return bool((port - toward_zero).norm() < min((port - to_nearest).norm(), (toward_zero - to_nearest).norm()))
