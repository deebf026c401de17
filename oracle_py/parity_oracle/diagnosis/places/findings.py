"""What is said of a breach's place. `src/plan/place.rs` has the same types."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..context import StageContext
from ..hypothesis import TILES
from .search import PlaceSearch

# The page draws at most this many bars, each the worst of its members.
MOST_BARS = 128


@dataclass
class Profile:
    unit: str
    first: int
    members_per_bar: int
    floors: list[float]


@dataclass
class Place:
    sentence: str | None = None
    parts: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    # A router that passed an earlier stage, if the fault is in what it handed on.
    router: str | None = None


def _profile(unit: str, keys: Tensor, floors: Tensor) -> Profile:
    first = int(keys.min())
    members = -(-(int(keys.max()) + 1 - first) // MOST_BARS)
    bars = (keys - first) // members
    worst = torch.zeros(int(bars.max()) + 1).scatter_reduce(0, bars, floors.float().nan_to_num(0, 1e30), "amax")
    return Profile(unit, first, members, [float(f"{bar:.3g}") for bar in worst.tolist()])


def _profiles(search: PlaceSearch) -> list[Profile]:
    labels, by_row = search.labels, search.extent.by_row[search.labels.is_real]
    profiles: list[Profile] = []
    for site, slopes in search.slopes.items():
        if site.head and site.is_attentions_result and not profiles:
            felt = slopes.whole.double().square()
            felt, reach = (one.sum(0).reshape(-1, site.head[0]).sum(1) for one in (felt, slopes.reach))
            profiles.append(_profile("head", torch.arange(len(felt)), (felt / reach.clamp(min=1e-30)).sqrt()))
    for unit, keys in (("sequence", labels.sequence), (labels.unit, labels.position)):
        profiles += [_profile(unit, keys[labels.is_real], by_row)] if len(by_row) else []
    return [profile for profile in profiles if len(profile.floors) > 1]


def _beside_its_neighbours(context: StageContext) -> str | None:
    """A decode step that fails after others have passed."""
    calls = context.script.driver.calls[: context.step + 1]
    passed = next((count for count, call in enumerate(reversed(calls[:-1])) if call.length != 1 or not call.past), 0)
    call = calls[-1]
    if call.length != 1 or not passed or call.mask is not None:
        return None
    keys = call.past + 1
    edges = [f"whose key is the last of a {size}-token page" for size in reversed(TILES) if keys % size == 0]
    edges += [f"whose key opens a new {size}-token page" for size in reversed(TILES) if call.past % size == 0]
    smaller = "" if not edges or " 8-" in edges[0] else " (or of any smaller power of two)"
    steps = "the decode step before it is" if passed == 1 else f"the {passed} decode steps before it are"
    return f"it begins at position {call.past}{f', {edges[0]}{smaller}' if edges else ''}; {steps} right"


def _sentence(search: PlaceSearch, context: StageContext) -> str | None:
    rows, channels = search.extent.rows.words, search.extent.channels.words
    fitted = search.sentence()
    is_said = fitted and rows and (rows in fitted or search.suspects() == context.routers)
    wrong = [words for words in (channels, None if is_said else rows) if words]
    only = f"the output is wrong only in {' and only in '.join(wrong)}" if wrong else None
    return "; ".join(filter(None, [fitted, only, _beside_its_neighbours(context)])) or None


def place_of(search: PlaceSearch, context: StageContext, edited: list[str] | None) -> Place:
    """`edited` are the modules of the confirmed cause, if there is one."""
    suspects = search.suspects() if edited is None else [path for path in edited if path]
    holders = {path.rpartition(".")[0] for path in context.span}
    parts = [path for path in context.span if path and (path not in holders or path in suspects)]
    earlier = set(context.routers) - set(context.session.span)
    return Place(
        _sentence(search, context) if edited is None else None,
        [context.short(path) for path in parts],
        [context.short(path) for path in suspects],
        _profiles(search),
        suspects[0] if len(suspects) == 1 and suspects[0] in earlier else None,
    )
