"""A server's logprobs as a stage, which spans the whole model."""

from collections.abc import Iterator

from torch import Tensor

from ...engine.change import Change
from ...engine.replay import offered, replay
from ...engine.routing.chooser import Chooser, choosing
from ...engine.session import Session
from ...engine.structure import is_within
from ...engine.watcher import Watcher
from ...evidence.served.metric import LogprobMetric
from ...evidence.shares import NoiseMetric
from ...protocol.limits import NoiseModel
from ...scripts.served.script import ServedScript
from ..context import StageContext

# With more multiply-adds in a pass, each layer cannot have a run for each hypothesis.
MOST_FOR_EVERY_LAYER = 1 << 32


class ServedContext(StageContext):
    script: ServedScript

    def __init__(self, session: Session, watcher: Watcher, metric: LogprobMetric) -> None:
        super().__init__(session, watcher, metric.port)
        self.own_metric, self.truth = metric, offered(session.offers["truth"])
        decoder = next(path for path, module in self.modules.items() if module is self.model.get_decoder())
        self.blocks = [path for path in self.script.oracle.blocks if path in self.span and is_within(path, decoder)]
        weights = sum(weight.numel() for weight in self.model.parameters())
        self.is_dear = weights * self.script.tokens().numel() > MOST_FOR_EVERY_LAYER

    def metric(self, model: NoiseModel, kind: type[NoiseMetric] = NoiseMetric) -> NoiseMetric:
        return self.own_metric

    def target_sets(self, paths: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Where passes are dear, only those that span layers. The gradients point to a single layer."""
        for names, chosen in super().target_sets(paths):
            layers = sum(any(is_within(path, block) for path in chosen) for block in self.blocks)
            if not (self.is_dear and self.is_wide) or layers > 1 or len(chosen) == len(paths):
                yield names, chosen

    def truth_under(self, change: Change) -> Tensor:
        """With the truth's own experts, since a near-tie that a small change tips is no part of its direction."""
        with choosing(Chooser(leader=self.session.routing.open)):
            return replay(self.session, change, is_truth=True)
