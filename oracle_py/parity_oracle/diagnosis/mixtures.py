"""The current stage's baseline, if the port rounded in more places than it was said to."""

from dataclasses import replace

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.replay import replay
from ..engine.session import Session
from ..protocol.roundings import Roundings


def under_mixture(session: Session, cache_dtype: torch.dtype | None, roundings: Roundings) -> Tensor:
    stated = session.mixed
    session.mixed = replace(stated, cache=cache_dtype or stated.cache, roundings=roundings)
    try:
        return replay(session, Change(), is_truth=False)
    finally:
        session.mixed = stated
