"""The script of a server's answers: one forward call over each prompt with the tokens that followed it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.instrument import InstrumentedModel
from ...engine.passes import MixedPrecision, Pass, TappedTensor
from ...engine.precision import Precision, computing_plainly
from ...engine.taps import Step, Tap, View
from ...protocol.stages import Role, Stage
from ..base import CallScript
from ..calls import Call
from ..driver import Driver
from .queries import Query
from .weight_formats import WeightFormat

LOGPROBS = Stage.named(Role.OUTPUT, "logprobs", 0)
MOST_DECIMALS = 6
# With fewer values, a round number may be chance.
FEWEST_VALUES = 8


@dataclass
class Row:
    # The place of the token that it predicts, from the prompt's end: 0 for the first new token.
    offset: int
    logprobs: dict[int, float]
    chosen: int | None = None


@dataclass
class Transcript:
    query: Query
    prompt: list[int]
    media: dict[str, Tensor]
    generated: list[int] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


def unrounded(logprobs: Tensor) -> Tensor:
    return logprobs


def _as_written(values: Tensor) -> Callable[[Tensor], Tensor]:
    """How a server has rounded its logprobs themselves."""
    if len(values.unique()) >= FEWEST_VALUES:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(values.to(dtype).double(), values):
                return partial(lambda dtype, own: own.to(dtype).to(own.dtype), dtype)
        for decimals in range(MOST_DECIMALS + 1):
            if torch.allclose(values.round(decimals=decimals), values, rtol=0, atol=1e-12):
                return partial(torch.round, decimals=decimals)
    return unrounded


@dataclass
class Listed(View):
    """The logprobs of the tokens that the server lists, as `[rows, most listed]`. Other places hold 0."""

    ids: Tensor
    is_listed: Tensor
    lowest: float
    written: Callable[[Tensor], Tensor]

    def show(self, reference: Tensor) -> Tensor:
        logits = reference[0].to(torch.promote_types(reference.dtype, torch.float32))
        logprobs = logits.gather(1, self.ids[: len(logits)]) - logits.logsumexp(1, keepdim=True)
        logprobs = nn.functional.pad(logprobs, (0, 0, 0, len(self.ids) - len(logits)))
        return self.written(logprobs.clamp(min=self.lowest)) * self.is_listed


class ServedScript(CallScript):
    """A hypothesis may put others in the place of `transcripts`, `weight_format` and `positions`."""

    def __init__(
        self,
        oracle: InstrumentedModel,
        transcripts: list[Transcript],
        lowest: float,
        weight_format: WeightFormat | None,
        earlier_logprobs: Tensor,
    ) -> None:
        super().__init__(oracle, transcripts[0].query.request)
        self.transcripts, self.weight_format, self._lowest = transcripts, weight_format, lowest
        # Gets each token's right position and each prompt's length.
        self.positions: Callable[[Tensor, Tensor], Tensor] | None = None
        # Only so many transcripts are computed, and the others' rows hold 0.
        self.kept = len(transcripts)
        self.rows = [(at, row) for at, transcript in enumerate(transcripts) for row in transcript.rows]
        width = max(1, *(len(row.logprobs) for _, row in self.rows))
        self._ids = torch.zeros(len(self.rows), width, dtype=torch.long)
        self.port = torch.zeros(len(self.rows), width, dtype=torch.float64)
        for at, (_, row) in enumerate(self.rows):
            self._ids[at, : len(row.logprobs)] = torch.tensor(list(row.logprobs), dtype=torch.long)
            self.port[at, : len(row.logprobs)] = torch.tensor(list(row.logprobs.values()), dtype=torch.float64)
        self.is_listed = torch.arange(width) < torch.tensor([len(row.logprobs) for _, row in self.rows])[:, None]
        # A case of a few tokens cannot show by itself how the server writes its numbers.
        self.logprobs = torch.cat([earlier_logprobs, self.port.clamp_(min=lowest)[self.is_listed]])
        self.written = _as_written(self.logprobs)

    def places(self) -> tuple[Tensor, Tensor]:
        """Each row's transcript, and the position of the token that it is computed from."""
        pairs = [(at, len(self.transcripts[at].prompt) + row.offset - 1) for at, row in self.rows if at < self.kept]
        return torch.tensor(pairs).unbind(1)  # type: ignore[return-value]

    def tokens(self) -> Tensor:
        """No row sees what follows it, so shorter ones are filled up with their last token."""
        length = int(self.places()[1].max()) + 1
        whole = [transcript.prompt + transcript.generated for transcript in self.transcripts[: self.kept]]
        return torch.tensor([(ids + ids[-1:] * length)[:length] for ids in whole])

    def step(self, index: int, carried: dict[str, Any], is_truth: bool) -> Step | None:
        given = {"input_ids": self.tokens(), "use_cache": torch.tensor(False), **self.transcripts[0].media}
        if self.positions:
            counted = torch.arange(given["input_ids"].shape[1]).expand_as(given["input_ids"])
            lengths = torch.tensor([len(transcript.prompt) for transcript in self.transcripts[: self.kept]])[:, None]
            given["position_ids"] = self.positions(counted, lengths)
        self.driver = Driver(self.backend, [Call(given)])
        return super().step(index, carried, is_truth)

    def arguments(self, index: int) -> dict[str, Any]:
        """Without a mask, a position that falls back would be taken for the start of another sequence."""
        return super().arguments(index) | {"attention_mask": torch.ones_like(self.driver.calls[0].given["input_ids"])}

    def add_taps(self, step: Step, index: int, is_truth: bool) -> None:
        view = Listed(self._ids, self.is_listed, self._lowest, unrounded if is_truth else self.written)
        step.taps.append(Tap(LOGPROBS, "", "logits", view=view, substitute=False))
        step.call = partial(self._call, step.call, self.places())

    def _call(self, call: Callable[[Any], Any], places: tuple[Tensor, Tensor], inputs: dict[str, Any]) -> Any:
        """The head gets only the rows that have logprobs: a long prompt's logits can be larger than the model."""
        (head, *_) = self.backend.output_embeddings()
        with ExitStack() as hooks:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][places][None], *args[1:])))
            hooks.enter_context(self._quantised())
            # Other passes run while this one is paused at its logits.
            hooks.enter_context(head.register_forward_hook(lambda *_: hooks.close()))
            return call(inputs)

    def matrices(self, weight_format: WeightFormat) -> Iterator[tuple[nn.Module, list[Tensor]]]:
        model = self.oracle.model
        (head, *_), embeddings = self.backend.output_embeddings(), model.get_input_embeddings()
        ends = [head] * weight_format.has_head + [embeddings] * weight_format.has_embeddings
        for module in dict.fromkeys([*model.get_decoder().modules(), *ends]):
            own = [one for one in dict.values(module._parameters) if one is not None and one.ndim > 1]
            is_body = isinstance(module, nn.Linear) or any(one.ndim == 3 and one.shape[1] > 1 for one in own)
            if own and (module in ends or (is_body and module is not head)):
                yield module, own

    @contextmanager
    def _quantised(self) -> Iterator[None]:
        """Each matrix only while its module runs, so that no second copy of the model is held."""
        overlay, weight_format = self.oracle.weights.overlay, self.weight_format
        earlier: dict[int, Tensor | None] = {}

        def lay(weights: list[Tensor], *_: Any) -> None:
            assert weight_format
            for stored in weights:
                earlier[id(stored)] = overlay.get(id(stored))
                with computing_plainly():
                    overlay[id(stored)] = weight_format.rounder(overlay.get(id(stored), stored).detach().float())

        def lift(*_: Any) -> None:
            while earlier:
                key, held = earlier.popitem()
                overlay.pop(key) if held is None else overlay.update({key: held})

        with ExitStack() as hooks:
            hooks.callback(lift)
            for module, weights in self.matrices(weight_format) if weight_format else ():
                hooks.enter_context(module.register_forward_pre_hook(partial(lay, weights)))
                hooks.enter_context(module.register_forward_hook(lift))
            yield

    def computed(self, precision: Precision, mixed: MixedPrecision | None = None) -> TappedTensor:
        """Its `whole` is the logits, as `[1, rows, vocabulary]`."""
        offers: list[TappedTensor] = []
        Pass(self, precision, offers.append, is_truth=precision.port is not None, mixed=mixed).run()
        return offers[0]
