"""Finds a tensor whose large values are cut off, as when a narrow type saturates."""

from collections.abc import Iterator

from ..hypothesis import Fit, Rank
from .objective import Slopes
from .sites import Kind, Site

# Bounds are screened at these parts of a tensor's largest value.
PARTS = (0.7, 0.5, 0.35, 0.25, 0.12, 0.06)
# The ends of int8, FP8 and f16, and numbers that models clamp at.
USUAL_BOUNDS = (1.0, 2.0, 4.0, 6.0, 7.0, 8.0, 10.0, 16.0, 127.0, 240.0, 448.0, 57344.0, 65504.0)


def _evidence(slopes: Slopes, bound: float) -> float:
    """A clamp is partly a gain, which is taken out."""
    value = slopes.value
    cut = value.clamp(-bound, bound) - value
    cut -= value * (slopes.reach * cut * value).sum() / (slopes.reach * value.square()).sum().clamp(min=1e-30)
    return slopes.along(cut)


def _clamp_at(site: Site, largest: float, start: float) -> Fit:
    return Fit(
        "part-clamped",
        largest,
        lambda bound: site.change(lambda value: value.clamp(-bound, bound)),
        lambda bound: f"the port clamps {site.title} at a size of {bound}",
        [bound for bound in USUAL_BOUNDS if bound < largest],
        [start],
        rank=Rank.WEIGHT,
        site=site.title,
    )


def clamps(slopes: dict[Site, Slopes]) -> Iterator[tuple[float, Fit]]:
    """Each with the size of the error that lies along it. It takes no run."""
    for site, own in slopes.items():
        if site.kind not in (Kind.SIGHT, Kind.TILES, Kind.ROUTING) and (largest := float(own.value.abs().max())):
            evidence, start = max((_evidence(own, part * largest), part * largest) for part in PARTS)
            yield evidence, _clamp_at(site, largest, start)
