"""The distance between the port and an edited stage, with its gradients."""

from dataclasses import dataclass
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from ...engine.change import Change
from ...engine.replay import Replay
from ...engine.watcher import Entry
from ...evidence.saved_tensors import keeping_copies
from ...evidence.shares import NoiseMetric
from ..context import StageContext
from ..sample import Sample, run_on
from .sites import Site

# No fit sees this part of the stage's elements. It is judged on them alone.
HELD_OUT = 0.25
NOISE_PASSES = 4
# A port may give this part of its rows to other experts than an edited reference does, at near-ties.
REROUTED = 0.15


@dataclass
class Slopes:
    """At one site, `[rows, width]` each."""

    value: Tensor
    # The error, carried back from the elements that are fitted and from those that are held out.
    fitted: Tensor
    held_out: Tensor
    # The squared size of what a unit change of each element does to the stage.
    reach: Tensor
    # Noise, carried back. Only these show where the effects of many elements add up.
    noises: list[Tensor]

    @cached_property
    def whole(self) -> Tensor:
        return self.fitted + self.held_out

    def along(self, change: Tensor) -> float:
        """The size of the error that lies along a change of the site."""
        return float((self.whole * change).sum() / (self.reach * change.square()).sum().sqrt().clamp(min=1e-30))


class Objective:
    """`is_wrong` flags the rows of the metric that a fit must mend. It must spoil no other."""

    def __init__(
        self, context: StageContext, metric: NoiseMetric, start: Entry | Sample | None, is_wrong: Tensor
    ) -> None:
        self._context, self.metric, self._start = context, metric, start
        self.error = self.residual(Change()).detach()
        chance = torch.Generator().manual_seed(0)
        self._is_held_out = torch.rand(self.error.shape, generator=chance) < HELD_OUT
        self._noises = [torch.randn(self.error.shape, generator=chance).sign() for _ in range(NOISE_PASSES)]
        self._is_wrong, self._has_routers = is_wrong, bool(context.session.routing.open)
        self.size = float(self.error.norm())
        # How many numbers a fit has to go by.
        self.equations = (1 - HELD_OUT) * int(is_wrong.sum()) * self.error.shape[1]
        self.unfitted = self.left(self.error)

    def residual(self, change: Change) -> Tensor:
        """The port less the stage under `change`, as the metric weighs it."""
        self._context.model.requires_grad_(False)
        with torch.enable_grad(), keeping_copies():
            return self.metric.between(self.metric.port, self._stage(change))

    def _stage(self, change: Change) -> Tensor:
        start = self._start
        if isinstance(start, Sample):
            return run_on(start, self._context, change, is_differentiable=True)
        run = Replay(self._context.session, change, is_truth=True, is_differentiable=True)
        stage = run.reach(start if start and start.feels_all_of(change) else None)
        if stage is None:
            raise RuntimeError("the model never reached the stage")
        return stage

    def loss(self, residual: Tensor) -> Tensor:
        """About 1/2 with nothing fitted."""
        by_row = (residual / self.size).masked_fill(self._is_held_out, 0).square().sum(1)
        if not self._has_routers:
            return by_row.sum() / 2
        # A row that went to another expert must not pull the fit.
        usual = 1 / int(self._is_wrong.sum())
        return (by_row / usual).log1p().sum() * usual / 2

    def left(self, residual: Tensor) -> float:
        """In floors, on the elements that were held out."""
        by_row = residual.detach().square().mul(self._is_held_out).sum(1) / self._is_held_out.sum(1).clamp(min=1)
        means = []
        for rows in (by_row[self._is_wrong], by_row[~self._is_wrong]):
            kept = len(rows) - int(REROUTED * len(rows) * self._has_routers)
            means.append(float(rows.sort().values[:kept].mean()) if kept else 0.0)
        left = (max(means) / self.metric.element_noise**2) ** 0.5
        return float(left) if residual.isfinite().all() else torch.inf

    def slopes(self, sites: list[Site]) -> dict[Site, Slopes]:
        """By one run and a few backward passes. A site that the stage does not pass just once is left out."""
        seen: dict[Site, list[tuple[Tensor, Tensor]]] = {site: [] for site in sites}

        def probed(site: Site, value: Tensor) -> Tensor:
            # Padding may hold anything.
            seen[site].append(
                (value.detach().float().nan_to_num(0, 0, 0), torch.zeros(value.shape, requires_grad=True))
            )
            return value + seen[site][-1][1]

        changes = (site.change(partial(probed, site)) for site in sites)
        residual = self.residual(reduce(Change.together_with, changes, Change()))
        once = {site: calls[0] for site, calls in seen.items() if len(calls) == 1}
        once = {site: call for site, call in once.items() if call[0].shape == (len(site.labels), site.width)}
        if not once or not residual.requires_grad:
            return {}

        def carried_back(tensor: Tensor) -> list[Tensor]:
            probes = [probe for _, probe in once.values()]
            found = torch.autograd.grad(residual, probes, -tensor, retain_graph=True, materialize_grads=True)
            return [one.nan_to_num(0, 0, 0) for one in found]

        fitted, held_out = (carried_back(self.error * mask) for mask in (~self._is_held_out, self._is_held_out))
        noises = zip(*([one.bfloat16() for one in carried_back(noise)] for noise in self._noises), strict=True)
        slopes = {}
        for (site, (value, _)), seen_error, unseen_error, of_noise in zip(
            once.items(), fitted, held_out, noises, strict=True
        ):
            reach = torch.stack(of_noise).float().square().mean(0)
            # So few passes give each element's reach only roughly, so it is drawn towards its row's.
            reach = torch.lerp(reach, reach.mean(1, keepdim=True), 0.25)
            slopes[site] = Slopes(value, seen_error, unseen_error, reach, list(of_noise))
        return slopes
