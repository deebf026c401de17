"""Settles by plain runs of the model what a flat trace does not state. The judge then holds the port to the answer."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...engine.instrument import Forward, InstrumentedModel, listening
from ...engine.precision import Precision, computing_in
from ...engine.taps import selected
from .steps import Segment

TOKENS_PER_RUN = 2048
COMPARED_LOGITS = 4096
# A prefix that is this many times as far as the nearest, in the first traced block, need not be run to the end.
CLEARLY_FURTHER = 4

# By module path, the port's rows: their places in the segment, and their values. The model's logits are at "".
PortRows = dict[str, Callable[[], tuple[list[int], Tensor]]]


class _SeenError(BaseException):
    pass


class _Listener:
    def __init__(self, take: Callable[[str, Tensor], None]) -> None:
        self._take = take

    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = forward(*args, **kwargs)
        if (tensor := selected(output, "output")) is not None:
            self._take(path, tensor)
        return output

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


def _run(oracle: InstrumentedModel, ids: list[list[int]], last: int, take: Callable[[str, Tensor], None]) -> None:
    """`take` gets each module's output for the `last` tokens, and may end the run."""
    given: dict[str, Any] = {"input_ids": torch.tensor(ids)}
    given |= {"logits_to_keep": last} if "logits_to_keep" in oracle.backend.arguments else {}
    oracle.states.write(None)
    listener = _Listener(lambda path, tensor: take(path, tensor[:, -last:] if tensor.ndim > 1 else tensor))
    with suppress(_SeenError), computing_in(Precision(torch.float32, fused=True)), listening(listener):
        oracle.backend.call(given)


def _errors(oracle: InstrumentedModel, ids: list[list[int]], last: int, port: PortRows, is_quick: bool) -> Tensor:
    errors = torch.zeros(len(ids))

    def take(path: str, tensor: Tensor) -> None:
        if path in port:
            places, rows = port[path]()
            own = tensor[:, places].flatten(1)
            if own.shape[1] == rows.numel():
                errors.add_(((own - rows.flatten()).norm(dim=1) / own.norm(dim=1)).nan_to_num(math.inf))
            if is_quick:
                raise _SeenError

    _run(oracle, ids, last, take)
    return errors


def nearest_prefix(oracle: InstrumentedModel, segment: Segment, prefixes: list[list[int]], port: PortRows) -> int:
    places, batch = list(range(len(prefixes))), max(1, TOKENS_PER_RUN // segment.end)
    for is_quick in (True, False):
        ids = [prefixes[at] + segment.ids for at in places]
        batches = (ids[at : at + batch] for at in range(0, len(ids), batch))
        errors = torch.cat([_errors(oracle, some, len(segment.ids), port, is_quick) for some in batches])
        places = [places[at] for at in errors.argsort().tolist() if errors[at] <= CLEARLY_FURTHER * errors.min()]
        if len(places) == 1:
            break
    return places[0]


def rows_with_logits(oracle: InstrumentedModel, segments: list[Segment], port: Tensor) -> list[int]:
    """The step's row for each row of `port`.

    They are the last of their segments, and in order. So logits that were taken from a wrong row fit no choice.
    """
    stride = max(1, port.shape[-1] // COMPARED_LOGITS)
    # By the number of the port's rows that the segments so far account for: the least distance, and the rows.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    for segment in segments:
        most, outputs = min(len(segment.rows), len(port)), dict[str, Tensor]()
        _run(oracle, [segment.ids_before(segment.end)], most, outputs.__setitem__)
        width = min(port.shape[-1], outputs[""].shape[-1])
        distances = torch.cdist(port[:, :width:stride].float(), outputs[""][0, :, :width:stride]).nan_to_num(1e30)
        for done, (distance, rows) in list(best.items()):
            for count in range(1, min(most, len(port) - done) + 1):
                total = distance + float(distances[done : done + count, most - count :].trace())
                if total < best.get(done + count, (math.inf,))[0]:
                    best[done + count] = total, (*rows, *segment.rows[-count:])
    return list(best[len(port)][1])
