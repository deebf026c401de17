"""The first tokens of a long prompt. In a causal block they show a fault as well as all do, for less work."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..engine.change import Change
from ..engine.replay import Replay, offered
from ..engine.watcher import Entry, ModuleCall, first_tensor
from ..evidence.shares import NoiseMetric
from ..protocol.limits import NoiseModel
from .context import StageContext

# It goes this far past the first wrong token, and is made only if that is at most this part of the prompt.
WRONG_TOKENS = 96
LARGEST_PART = 0.5


@dataclass
class Sample:
    entry: Entry
    metric: NoiseMetric
    tokens: int


def _cut(value: Any, length: int, kept: int) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        # The last axis of an activation holds channels, and that of a mask or of positions holds tokens.
        axes = range(tensor.ndim - (tensor.is_floating_point() and tensor.ndim == 3))
        return tensor[tuple(slice(kept if tensor.shape[axis] == length else None) for axis in axes)]

    return tree_map_only(Tensor, cut, value)


def _shortened(entry: Entry, length: int, kept: int) -> Entry:
    tables = {
        path: ModuleCall(*_cut((one.args, one.kwargs, one.output), length, kept)) for path, one in entry.tables.items()
    }
    outputs = {id(entry.tables[path].output): table.output for path, table in tables.items()}

    def argument(value: Any) -> Any:
        return outputs[id(value)] if id(value) in outputs else _cut(value, length, kept)

    args, kwargs = tuple(map(argument, entry.args)), {name: argument(value) for name, value in entry.kwargs.items()}
    return replace(entry, args=args, kwargs=kwargs, first_tensor=first_tensor(args, kwargs), tables=tables, prefix=None)


def run_on(sample: Sample, context: StageContext, change: Change, is_differentiable: bool = False) -> Tensor:
    """In f32. The change must lie within the sample's module."""
    run = Replay(context.session, change, is_truth=True, is_differentiable=is_differentiable)
    run.precision = replace(run.precision, dtype=torch.float32, throughout=False)
    stage = run.reach(sample.entry)
    if stage is None or stage.numel() != sample.metric.port.numel():
        raise RuntimeError("the sample never reached the stage")
    return stage


def sample_of(context: StageContext, entry: Entry, is_wrong: Tensor, noise: NoiseModel, honest: float) -> Sample | None:
    """`is_wrong` flags the stage's rows. None unless the first tokens alone give what they do among all."""
    call = context.script.driver.calls[context.step]
    offers = context.session.offers
    truth, baseline = offered(offers["truth"]), offered(offers["baseline"])
    is_plain = not (call.past or call.mask is not None or context.session.routing.open)
    if not is_plain or len(is_wrong) != call.batch * call.length or not is_wrong.any():
        return None
    kept = int(is_wrong.reshape(call.batch, -1).any(0).int().argmax()) + WRONG_TOKENS
    if kept > LARGEST_PART * call.length:
        return None
    port, truth, baseline = (
        one.reshape(call.batch, call.length, -1)[:, :kept] for one in (context.port, truth, baseline)
    )
    sample = Sample(
        _shortened(entry, call.length, kept), NoiseMetric(port, truth, baseline, offers["baseline"].dtype, noise), kept
    )
    try:
        drift = sample.metric.floors(sample.metric.between(run_on(sample, context, Change()), truth))
    except Exception:  # A block that is not causal, or has other arguments, may raise anything.
        return None
    return sample if drift <= (honest if sample.metric.is_f32 else 0.1) else None
