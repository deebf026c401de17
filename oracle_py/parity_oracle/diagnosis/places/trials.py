"""Tries exact edits of a stage's sites, and hands on as hypotheses those that do well."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from ...engine.change import Change
from ..hypothesis import Fit, Hypothesis
from . import rules
from .clamps import clamps
from .extent import Extent
from .garbage import first_wrong_pages
from .labels import RowLabels
from .moves import MovedField, likeliest_moves, moves_of_a_cache, with_move
from .objective import Objective, Slopes
from .patches import Patch, patch_of
from .sites import Kind, Site

Ideas = list[Hypothesis | Fit]

# So many of the likeliest are tried, if they lie along the error by this much.
TRIED_CLAMPS, TRIED_MOVES, LEAST_COSINE = 4, 6, 0.15
# An edit is also tried at other sites if it leaves less than this part of the error. A list must do far better.
PROMISING, PROMISING_LIST = 0.95, 0.4
# Each member of a list up to this long is tried for whether it is needed.
MOST_DOUBTED = 16
RUNS_FOR_A_MOVE = 16


class PatchTrials:
    """`distance` is from the port, in floors, of the stage under a change, and `error` that of the stage itself."""

    def __init__(
        self,
        slopes: dict[Site, Slopes],
        labels: RowLabels,
        extent: Extent,
        distance: Callable[[Change], float],
        error: float,
    ) -> None:
        self._slopes, self._labels, self._extent = slopes, labels, extent
        self._distance, self._error = distance, error
        # By their words.
        self.tried: set[str] = set()

    def spread(self, patch: Patch, promising: float) -> Iterator[Ideas]:
        """The patch and those like it, if it leaves no more than `promising` of the error."""
        distance = self._distance(patch.change(patch.likeliest_gain()))
        if distance < promising * self._error:
            is_near = distance < PROMISING_LIST * self._error
            patch = self._with_doubts(patch, distance) if is_near else patch
            alike = [one for one in self._alike(patch, everywhere=is_near) if one.words not in self.tried]
            # A rule whose gain is still far off may come again.
            self.tried.update(one.words for one in alike if is_near or len(one.sites) > 1)
            yield [idea for one in alike for idea in one.ideas()]

    def _with_doubts(self, patch: Patch, distance: float) -> Patch:
        """Of two channels that multiply each other, as a query's and a key's do, either loss is the whole fault."""
        members = patch.channels.members.nonzero().flatten().tolist()
        if not patch.channels.is_a_list or patch.likeliest_gain() or not 1 < len(members) <= MOST_DOUBTED:
            return patch

        def is_spare(channel: int) -> bool:
            fewer = replace(patch.channels, members=patch.channels.members.index_fill(0, torch.tensor(channel), False))
            return self._distance(replace(patch, channels=fewer).change(0)) <= distance * (1 + 1e-3)

        if not (spare := list(filter(is_spare, members))):
            return patch
        noun, needed = patch.sites[0].noun, [channel for channel in members if channel not in spare]
        words = [*([rules.listed(noun, needed)] if needed else []), f"some of {rules.listed(noun, spare)}"]
        return replace(patch, channels=replace(patch.channels, words=", and ".join(words)))

    def _alike(self, patch: Patch, everywhere: bool) -> Iterator[Patch]:
        """The latest site first, whose words are the nearest to what the stage shows. One kernel may serve many."""
        own, sites = (
            patch.sites[0],
            [site for site in reversed(self._slopes) if site.kind not in (Kind.PRODUCT, Kind.TILES)],
        )
        sets = [[site] for site in sites] if everywhere and own in sites else [[own]]
        kin = [
            site for site in reversed(sites) if site.is_of_a_matrix and (site.kind, site.width) == (own.kind, own.width)
        ]
        parents = dict.fromkeys(site.path.rpartition(".")[0] for site in kin)
        groups = [kin, *([site for site in kin if site.path.rpartition(".")[0] == parent] for parent in parents)]
        groups += [[site for site in kin if torch.equal(self._slopes[site].value, self._slopes[own].value)]]
        sets += [list(group) for group in dict.fromkeys(map(tuple, groups)) if len(group) > 1 and own in group]
        return filter(None, map(patch.moved_to, sets))

    def other_values(self, objective: Objective) -> Iterator[Ideas]:
        """Values that are cut off, or that belong elsewhere."""
        least = LEAST_COSINE * objective.size
        likeliest = sorted(clamps(self._slopes), key=lambda one: -one[0])[:TRIED_CLAMPS]
        yield [fit for evidence, fit in likeliest if evidence >= least]
        for evidence, site, move in likeliest_moves(self._slopes)[:TRIED_MOVES]:
            if evidence >= least:
                field = MovedField(site, self._slopes[site], move)
                field.fit(objective, RUNS_FOR_A_MOVE)
                yield from self.spread(
                    with_move(field, patch_of(field, objective.metric.element_noise)), PROMISING_LIST
                )

    def moves_of_caches(self) -> Iterator[Ideas]:
        """They are judged together, since to one query a shift of the keys is the opposite shift of the values."""
        new_tokens, found = len(self._labels) // self._labels.sequences, Ideas()
        for site in self._slopes:
            is_cached = site.kind is Kind.OPERAND and len(site.labels) > len(self._labels)
            pages = first_wrong_pages(site, self._labels, self._extent)
            for patch in moves_of_a_cache(site, pages, new_tokens) if is_cached or site.kind is Kind.CACHE else ():
                found += itertools.chain.from_iterable(self.spread(patch, PROMISING_LIST))
                yield []
        yield found

    def pages_of_zeros(self) -> Iterator[Ideas]:
        """A few queries' gradients may point to the wrong page, and their runs are cheap."""
        for site in self._slopes:
            if site.kind is Kind.CACHE and len(site.labels) > len(self._labels):
                for page in rules.every_page(site.labels):
                    yield from self.spread(Patch([site], page, rules.everything(site.width), 0), PROMISING_LIST)
