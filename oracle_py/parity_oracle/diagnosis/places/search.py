"""Fits fields at a failing stage's sites, spending its runs on those that do best."""

import itertools
from collections.abc import Callable, Iterator

import torch

from ...engine.change import Change
from ...engine.replay import offered
from ...engine.watcher import Entry
from ...evidence.shares import NoiseMetric
from ...protocol.limits import CauseLimits
from ..context import StageContext
from ..sample import Sample
from . import rules, wording
from .extent import extent_of
from .fields import GAINS, Field, Shape, fields_at, low_rank_at
from .garbage import garbage_fields
from .holding import ALIKE, UNFITTED, holding
from .joint import Joint, JointSearch
from .key_tiles import key_tiles
from .labels import Grids
from .objective import Objective, Slopes
from .patches import Patch, lost_pages, patch_of
from .sites import Kind, Site, SiteFinder, partial_product
from .tiles import likeliest_tiles
from .trials import PROMISING, PROMISING_LIST, Ideas, PatchTrials

# Each round fits so many of the best fields, with so many runs each.
ROUNDS = ((16, 4), (6, 8), (3, 16), (2, 24))
LATE_ROUNDS = ((8, 12), (3, 24), (2, 48), (1, 64))
LOW_RANK_ROUNDS = ((16, 6), (2, 24), (1, 32), (1, 32))
# The best fields of a round are each turned into an exact edit.
PATCHED, TRIED_TILES = 3, 8
# The sites' tensors are held several times over, so they may have this many elements in all.
MOST_ELEMENTS = 1 << 26


class PlaceSearch:
    """`distance` is from the port, in floors, of the stage under a change."""

    def __init__(
        self,
        context: StageContext,
        metric: NoiseMetric,
        limits: CauseLimits,
        entry: Entry | None,
        distance: Callable[[Change], float],
    ) -> None:
        self._context, self._metric, self._limits, self._entry = context, metric, limits, entry
        self._honest = limits.honest_f32 if metric.is_f32 else limits.honest_half
        truth = offered(context.session.offers["truth"])
        self._error = metric.distance(truth)
        self._grids = Grids(context.script.driver.calls[context.step], truth.shape)
        self.labels, self._sites = self._grids.stage, SiteFinder(context, self._grids).sites()
        self.extent = extent_of(metric, truth, self.labels, self._honest)
        self.sample: Sample | None = None
        self._objective: Objective | None = None
        self.slopes: dict[Site, Slopes] = {}
        self._fields: list[Field] = []
        self._trials = PatchTrials(self.slopes, self.labels, self.extent, distance, self._error)
        self._joints: list[Joint] = []

    @property
    def may_be_one_flip(self) -> bool:
        """Whether one row of several is wrong, behind a router. Nearly any edit can tip one near-tie."""
        wrong_rows = int((self.extent.by_row > 2 * self._honest).sum())
        return bool(self._context.routers) and wrong_rows == 1 < len(self.labels)

    def _rows_of(self, site: Site) -> rules.Rule:
        return self.extent.suspect_rows if site.labels is self.labels else rules.everything(len(site.labels))

    def _add_fields(self, sites: list[Site]) -> list[Field]:
        assert self._objective
        slopes = self._objective.slopes(sites)
        self.slopes |= slopes
        added = [one for site in slopes for one in fields_at(site, slopes[site], self._rows_of(site), self._objective)]
        self._fields += added
        return added

    def _matrices(self) -> list[tuple[tuple[Site, Slopes], tuple[Site, Slopes]]]:
        """The input and the output of each."""
        inputs = {site.path: (site, slopes) for site, slopes in self.slopes.items() if site.kind is Kind.INPUT}
        outputs = [(site, slopes) for site, slopes in self.slopes.items() if site.kind is Kind.OUTPUT]
        return [
            (inputs[site.path], (site, slopes))
            for site, slopes in outputs
            if site.is_of_a_matrix and site.path in inputs
        ]

    def first_look(self) -> Iterator[Ideas]:
        """With no fit: one run and its gradients show a plain edit, such as a lost head."""
        sizes = itertools.accumulate(len(site.labels) * site.width for site in self._sites)
        if not self._sites or max(sizes) > MOST_ELEMENTS or not self._error < torch.inf:
            return
        is_wrong, sample = self.extent.rows.members & self.labels.is_real, self.sample
        is_wrong = is_wrong[self.labels.position < sample.tokens] if sample else is_wrong
        metric = sample.metric if sample else self._metric
        self._objective = Objective(
            self._context, metric, sample or self._entry, is_wrong[metric.kept_rows(len(is_wrong))]
        )
        self._add_fields(self._sites)
        self._fields.sort(key=lambda field: -field.promise)
        for shape in GAINS:
            yield from self._patch([field for field in self._fields if field.shape is shape])
        modules = self._context.modules
        tiles = [tile for pair in self._matrices() for tile in likeliest_tiles(modules[pair[0][0].path], *pair)]
        for _, patch in sorted(tiles, key=lambda tile: -tile[0])[:TRIED_TILES]:
            yield from self._trials.spread(patch, PROMISING_LIST)
        for field in self._fields:
            is_cached = field.site.kind in (Kind.CACHE, Kind.SIGHT) and len(field.site.labels) > len(self.labels)
            for patch in lost_pages(field) if is_cached and field.shape is Shape.ROW_GAINS else ():
                yield from self._trials.spread(patch, PROMISING_LIST)

    def fits(self) -> Iterator[Ideas]:
        """Gives no ideas after most steps, so that the caller can show progress and stop."""
        if not self._objective:
            return
        yield from self._trials.pages_of_zeros()
        yield from self._trials.moves_of_caches()
        yield from self._trials.other_values(self._objective)
        yield from self._race(ROUNDS, lambda field: field.shape is not Shape.LOW_RANK)
        if not self._holding():
            garbage = garbage_fields(self._fields, self.labels, self.extent, self._objective)
            self._fields += garbage
            added = [*self._add_fields(list(key_tiles(self._context, self._grids))), *garbage]
            yield from self._race(LATE_ROUNDS, lambda field: field in added)
        if not self._holding():
            matrices = [(site, slopes, taken.value) for (_, taken), (site, slopes) in self._matrices()]
            low = [
                one for site, slopes, taken in matrices for one in low_rank_at(site, slopes, self._rows_of(site), taken)
            ]
            self._fields += sorted(low, key=lambda field: -field.promise)
            yield from self._race(LOW_RANK_ROUNDS, lambda field: field.shape is Shape.LOW_RANK)
        yield from self._fit_rivals()
        # A changed weight or bias would touch every row.
        if not self._holding() and not self.extent.rows.words:
            search = JointSearch(self._fields, self._objective, self._context.modules)
            yield from ([] for _ in search.steps())
            self._joints = search.fitting

    def _race(self, rounds: tuple[tuple[int, int], ...], takes_part: Callable[[Field], bool]) -> Iterator[Ideas]:
        assert self._objective
        for count, runs in rounds:
            for field in [field for field in self._fields if takes_part(field)][:count]:
                if not field.has_settled and field.left > UNFITTED / 4 * self._objective.unfitted:
                    field.fit(self._objective, runs)
                    yield []
            self._fields.sort(key=lambda field: field.left)
            yield from self._patch(self._fields)

    def _fit_rivals(self) -> Iterator[Ideas]:
        """A site that lost the race early may fit as well as the winner, which must not then be named alone."""
        assert self._objective
        for best in self._holding()[:1]:
            for field in self._fields:
                if (field.shape, field.size) == (best.shape, best.size) and field.left > ALIKE * best.left:
                    left = self._objective.left(self._objective.residual(field.change(best.numbers)))
                    if left < field.left:
                        field.numbers, field.left = best.numbers, left
                    yield []

    def _patch(self, fields: list[Field]) -> Iterator[Ideas]:
        """A range comes before a list, which may be the same fault seen from another site."""
        best = [field for field in fields if field.shape in GAINS][:PATCHED]
        patches = [(field, patch) for field in best if (patch := patch_of(field, self._metric.element_noise))]
        for field, patch in sorted(patches, key=lambda pair: pair[1].is_a_list):
            if patch.words not in self._trials.tried:
                yield from self._trials.spread(patch, PROMISING_LIST if patch.is_a_list else PROMISING)
                yield from self._blocks_of_the_matrix(field, patch)

    def _blocks_of_the_matrix(self, field: Field, patch: Patch) -> Iterator[Ideas]:
        """Inputs that seem partly lost may be lost to some of the outputs."""
        site, words = field.site, patch.channels.words
        is_of_inputs = site.kind is Kind.INPUT and site.is_of_a_matrix and field.shape is Shape.CHANNEL_GAINS
        if not (is_of_inputs and words) or patch.channels.is_a_list or f"{site.path} {words}" in self._trials.tried:
            return
        self._trials.tried.add(f"{site.path} {words}")
        width = self._context.calls[site.path].output.shape[-1]
        for added in self._add_fields([partial_product(site, patch.channels.members, words, width)]):
            assert self._objective
            added.fit(self._objective, ROUNDS[1][1])
            yield from self._patch([added])

    def _holding(self) -> list[Field]:
        return holding(self._fields, self._objective, self._limits, self._honest) if self._objective else []

    def suspects(self) -> list[str]:
        """The modules of the fields that hold. Experts that were given the wrong rows are innocent."""
        if self.may_be_one_flip:
            return []
        fields = self._holding() or [field for joint in self._joints for field in joint.fields]
        if fields and fields[0].site.kind is Kind.ROUTING and fields[0].shape is Shape.FREE:
            return self._context.routers
        return list(dict.fromkeys(field.site.path for field in fields))

    def sentence(self) -> str | None:
        if self.may_be_one_flip:
            return None
        if fields := self._holding():
            return wording.shared_by(fields, self._context, self._metric.element_noise)
        return wording.of_joints(self._joints, self._context) if self._joints else None
