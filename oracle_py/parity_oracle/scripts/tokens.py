"""The ids that a port should have chosen, by its own logits, the truth's, and `generation_config.json`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..protocol.errors import InputError
from ..protocol.stages import TokenMargin
from .calls import Call


@dataclass(frozen=True)
class Rule:
    """One way to choose tokens."""

    # Settings that replace the checkpoint's.
    settings: dict[str, Any]
    sees_prompt: bool = True


def last_logits(logits: Tensor, call: Call) -> Tensor | None:
    """`[batch, vocabulary]`: those of each row's last token that is not padding, unless the shape is another."""
    if not logits.numel() or not logits.ndim or logits.shape[:-1].numel() % max(call.batch, 1):
        return None
    rows = logits.reshape(max(call.batch, 1), -1, logits.shape[-1])
    if rows.shape[1] != call.length:
        return rows[:, -1]
    return rows[torch.arange(len(rows)), call.real_tokens().cumsum(-1).argmax(-1)]


class Choices:
    """`tokens` is `[batch, count]`. `logits` has each step's, where the trace holds them."""

    def __init__(
        self, backend: Backend, calls: list[Call], tokens: Tensor, logits: dict[int, Callable[[], Tensor]]
    ) -> None:
        self._backend, self._calls, self._logits, self.tokens = backend, calls, logits, tokens
        # By row and place.
        self._margins: dict[tuple[int, int], TokenMargin] = {}
        # The contract's, once the tokens' stage has come.
        self.tie_roundings = 0.0
        count = tokens.shape[1]
        if not (backend.generation and backend.generation.chooses_tokens):
            raise InputError("this model has no `generate` of transformers' to judge `tokens` by. Leave them out.")
        self._generation = backend.generation
        if not 1 <= count <= len(calls):
            raise InputError(
                f"`tokens` has {count} ids for {len(calls)} forward calls. Give one id for each call that chose one."
            )
        # Chunks of a prompt choose nothing, and the last token may or may not have been fed back.
        last = len(calls) - count
        self.first_step = min((last, max(last - 1, 0)), key=self._unfed)
        lacking = [step for step in range(self.first_step, self.first_step + count) if step not in logits]
        if lacking:
            raise InputError(
                f"`tokens` are judged by the port's own logits, and forward call {lacking[0]} has none. "
                "Dump `output.logits` or the head's output there, or leave `tokens` out."
            )

    def _unfed(self, first_step: int) -> int:
        fed = self._fed(first_step)
        return sum(ids.shape != wanted.shape or not torch.equal(ids, wanted) for ids, wanted in fed.values())

    def _fed(self, first_step: int) -> dict[int, tuple[Tensor, Tensor]]:
        fed = {}
        for at, call in enumerate(self._calls[first_step + 1 :][: self.tokens.shape[1]]):
            if call.ids is not None and len(call.ids) == len(self.tokens):
                earlier = call.ids[:, :-1] if not call.past else call.ids[:, :0]
                fed[first_step + 1 + at] = call.ids, torch.cat([earlier, self.tokens[:, at : at + 1]], dim=1)
        return fed

    def fed_back(self) -> dict[int, tuple[Tensor, Tensor]]:
        """By step: the ids that it was given, and those that the choice before it asks for."""
        return self._fed(self.first_step)

    def _prompt(self) -> Tensor:
        start = max(step for step in range(self.first_step + 1) if not self._calls[step].past)
        chunks = [call.ids for call in self._calls[start : self.first_step + 1] if call.ids is not None]
        return torch.cat([self.tokens[:, :0], *chunks], dim=1)

    def _settings(self, rule: Rule) -> Any:
        return self._generation.settings(rule.settings, self._prompt().shape[1])

    def _scorer(self, rule: Rule) -> Callable[[int, Tensor], Tensor] | None:
        """What `generate` makes of the logits that choose the token at an index. None if it takes them as they are."""
        prompt, mask = self._prompt(), self._calls[self.first_step].mask
        is_padded = rule.sees_prompt and mask is not None and mask.shape == prompt.shape
        masks = {f"{self._backend.token_prefix}attention_mask": mask} if is_padded and mask is not None else {}
        source = self._calls[0].given.get("input_ids")
        processors = self._generation.logits_processors(self._settings(rule), prompt.shape[1], source, masks)
        before = prompt if rule.sees_prompt else prompt[:, :0]

        def scores(at: int, logits: Tensor) -> Tensor:
            seen = torch.cat([before, self.tokens[:, :at]], dim=1).clamp(0, logits.shape[1] - 1)
            return processors(seen, logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True))

        return scores if processors else None

    @cached_property
    def _own_scorer(self) -> Callable[[int, Tensor], Tensor]:
        return self._scorer(Rule({})) or (lambda _, logits: logits.double())

    @property
    def are_sampled(self) -> bool:
        return bool(self._backend.model.generation_config.do_sample)

    def _score_of_token(self, at: int, scores: Tensor) -> Tensor:
        return scores.gather(1, self.tokens[:, at, None].clamp(0, scores.shape[1] - 1))[:, 0]

    @cached_property
    def _have_ended(self) -> Tensor:
        """In a batch, a row that has ended is filled up until all have."""
        ends = self._settings(Rule({})).eos_token_id
        is_end = torch.isin(self.tokens, torch.tensor([] if ends is None else ends).flatten()).long()
        return (is_end.cumsum(1) > is_end) & (len(self.tokens) > 1)

    def measure(self, step: int, truth: Tensor, baseline: Tensor, dtype: torch.dtype) -> None:
        """Notes how the port's tokens at this step stand by the truth's logits."""
        at = step - self.first_step
        if self.are_sampled or not 0 <= at < self.tokens.shape[1]:
            return
        exact, rounded = (self._own_scorer(at, self._last_logits(step, logits)) for logits in (truth, baseline))
        best, noise = exact.max(-1), (rounded - exact).abs().nan_to_num(0, 0, 0).amax(-1)
        shortfall = (best.values - self._score_of_token(at, exact)).nan_to_num(torch.finfo(exact.dtype).max)
        for row in (~self._have_ended[:, at]).nonzero().flatten().tolist():
            token, best_token, score = int(self.tokens[row, at]), int(best.indices[row]), best.values[row].nan_to_num()
            margin = TokenMargin(0, token, best_token, float(score), float(shortfall[row]), float(noise[row]), dtype)
            # A trace of two precisions is measured in both.
            self._margins[row, at] = max(self._margins.get((row, at), margin), margin, key=lambda one: one.noise)

    def margins(self, places: range) -> list[TokenMargin]:
        """Those of some places of each row, indexed as in a tensor of just those places."""
        return [
            replace(margin, index=row * len(places) + at - places.start)
            for (row, at), margin in self._margins.items()
            if at in places
        ]

    def expected(self, rule: Rule | None = None) -> Tensor:
        """The port's own token wherever the rule allows it, and else the rule's best."""
        scorer, expected = self._scorer(rule or Rule({})), self.tokens.clone()
        for at, token in enumerate(self.tokens.T):
            logits = self._last_logits(self.first_step + at, self._logits[self.first_step + at]())
            scores = scorer(at, logits) if scorer else logits
            own, best = self._score_of_token(at, scores), scores.max(-1)
            slack = self.tie_roundings * torch.finfo(logits.dtype).eps * best.values.abs() if scorer else 0.0
            # Sampling may take any token that top-k and top-p leave.
            is_allowed = own > -torch.inf if self.are_sampled else own >= best.values - slack
            expected[:, at] = torch.where(is_allowed & (token >= 0) & (token < logits.shape[1]), token, best.indices)
        return torch.where(self._have_ended, self.tokens, expected)

    def _last_logits(self, step: int, logits: Tensor) -> Tensor:
        rows = last_logits(logits, self._calls[step])
        if rows is None or len(rows) != len(self.tokens):
            raise InputError(f"`tokens` has {len(self.tokens)} rows, which the logits of call {step} do not have.")
        return rows
