"""Tries every hypothesis on a failing stage. The judge, not this, decides which ones hold."""

import torch
from torch import Tensor

from ..session import Session
from . import attention, features, layers, positions, preprocessing
from .replay import replay
from .scene import Hypothesis, Scene

# A new hypothesis is one generator in one of these modules' lists.
IN_THE_MODEL = [*layers.HYPOTHESES, *attention.HYPOTHESES, *positions.HYPOTHESES, *features.HYPOTHESES]


def _distance(port: Tensor, own: Tensor) -> float:
    if port.numel() != own.numel():
        return torch.inf
    return float((port.flatten().double() - own.flatten().double()).norm().nan_to_num(torch.inf, torch.inf))


class Inquiry:
    def __init__(self, session: Session, port: Tensor) -> None:
        self.scene = Scene(session)
        self.port = port
        self.baseline = self.scene.watch()
        offer = session.offers["baseline"]
        expected = (
            offer.tensor if offer.masked_rows is None else offer.tensor.masked_fill(offer.masked_rows[..., None], 0)
        )
        # If an unchanged replay differs, a changed one proves nothing.
        self.is_faithful = _distance(expected, self.baseline) <= 0.01 * _distance(port, expected)
        sources = IN_THE_MODEL if self.scene.step >= 0 else preprocessing.HYPOTHESES
        self.hypotheses: list[Hypothesis] = (
            [h for source in sources for h in source(self.scene)] if self.is_faithful else []
        )

    def evaluate(self, index: int) -> tuple[Tensor, Tensor] | None:
        """The truth and the baseline under one hypothesis, unless it brings the port no nearer."""
        session, change = self.scene.session, self.hypotheses[index].change
        try:
            baseline = replay(session, change, is_truth=False)
            if _distance(self.port, baseline) >= _distance(self.port, self.baseline):
                return None
            if not session.routing.open:
                return replay(session, change, is_truth=True), baseline
            settled = session.routing.settle_changed(self.port, lambda side: replay(session, change, is_truth=side))
            return settled.truth, settled.baseline
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):
            # The change does not fit this model, so it is not what the port did.
            return None
