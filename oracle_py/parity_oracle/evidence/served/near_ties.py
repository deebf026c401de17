"""A server does not show which experts it took. So its floor is that of a baseline which takes every near-tie badly."""

import torch
from torch import Tensor

from ...engine.routing.chooser import Choice, Chooser


class DoubtingChooser(Chooser):
    """Follows the truth, but takes the runner-up wherever rounding could have made that win."""

    def __init__(self, truth: list[Choice], reach: float) -> None:
        super().__init__(leader=truth)
        self._reach = reach

    def pick(self, module: str, scores: Tensor, own: Tensor, orders_equals: bool) -> Tensor:
        led = self.leader[0] if self.leader else None
        taken = super().pick(module, scores, own, orders_equals)
        if led is None or taken is not led.taken or orders_equals:
            return taken
        count = taken.shape[1]
        best, places = led.scores.topk(count + 1)
        errors = (scores.gather(1, places) - best).abs().nan_to_num(0, 0, 0).amax(1)
        # A row that an earlier flip has moved has a larger error of its own.
        is_tie = best[:, count - 1] - best[:, count] < torch.maximum(self._reach * errors.median(), 2 * errors)
        return torch.where(is_tie[:, None], torch.cat([places[:, : count - 1], places[:, count:]], 1), taken)
