"""The current stage's baseline, if the port rounded in more places than it was said to."""

from typing import Any

from torch import Tensor

from ..engine.change import Change
from ..engine.passes import MixedPrecision
from ..engine.replay import replay
from ..engine.rounding import rounded
from ..engine.session import Session


def under_mixture(session: Session, mixture: MixedPrecision) -> Tensor:
    roundings, stated = mixture.roundings, session.mixed

    def as_stored(state: Tensor) -> Tensor:
        state = state.to(mixture.cache or state.dtype).to(state.dtype)
        return rounded(state, roundings.cache, roundings.cache_scale) if roundings.cache else state

    def updated(update: Any, *args: Any, **kwargs: Any) -> Any:
        """Earlier steps filled the cache without this rounding. A prompt may have passed since it does not read it."""
        return tuple(map(as_stored, update(*args, **kwargs)))

    has_past = session.passes["baseline"].run.step_index > 0
    session.mixed = MixedPrecision(mixture.modules or stated.modules, mixture.cache or stated.cache, roundings)
    try:
        return replay(session, Change(functions={"cache": updated} if has_past else {}), is_truth=False)
    finally:
        session.mixed = stated
