"""Judges the ids that a port chose, by its own logits and the checkpoint's `generation_config.json`."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .calls import Call

# A port may apply a penalty in its own dtype. Scores this many roundings apart are then a tie.
TIE_ROUNDINGS = 2


@dataclass(frozen=True)
class Rule:
    """One way to choose tokens."""

    # Settings that replace the checkpoint's.
    settings: dict[str, Any]
    sees_prompt: bool = True


class Choices:
    """`tokens` is `[batch, count]`. `logits` has each step's, where the trace holds them."""

    def __init__(self, model: Any, calls: list[Call], tokens: Tensor, logits: dict[int, Any]) -> None:
        self._model, self._calls, self._logits, self.tokens = model, calls, logits, tokens
        count = tokens.shape[1]
        if not hasattr(model, "_get_logits_processor"):
            raise InputError("transformers has no `generate` for this model to judge `tokens` by. Leave them out.")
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

    def _processors(self, rule: Rule, prompt: Tensor) -> tuple[Any, Any]:
        settings = copy.deepcopy(self._model.generation_config)
        # Those two depend on a length limit that the trace does not hold.
        for name, value in {"forced_eos_token_id": None, "num_beams": 1, **rule.settings}.items():
            setattr(settings, name, value)
        if settings.min_new_tokens:
            settings.min_length = prompt.shape[1] + settings.min_new_tokens
        self._model._prepare_special_tokens(settings, device="cpu")
        return settings, self._model._get_logits_processor(settings, prompt.shape[1], None, device="cpu")

    def expected(self, rule: Rule | None = None) -> Tensor:
        """The port's own token wherever the rule allows it, and else the rule's best."""
        rule, prompt = rule or Rule({}), self._prompt()
        settings, processors = self._processors(rule, prompt)
        ends = torch.tensor(settings.eos_token_id if settings.eos_token_id is not None else []).flatten()
        history = torch.cat([prompt if rule.sees_prompt else prompt[:, :0], self.tokens], dim=1)
        expected, has_ended = self.tokens.clone(), torch.zeros(len(self.tokens), dtype=torch.bool)
        for at, token in enumerate(self.tokens.T):
            logits = self._last_logits(self.first_step + at)
            seen = history[:, : history.shape[1] - self.tokens.shape[1] + at].clamp(0, logits.shape[1] - 1)
            scores = processors(seen, logits.to(torch.float32, copy=True))
            own, best = scores.gather(1, token.clamp(0, logits.shape[1] - 1)[:, None])[:, 0], scores.max(-1)
            slack = TIE_ROUNDINGS * torch.finfo(logits.dtype).eps * best.values.abs() if processors else 0.0
            # Sampling may take any token that top-k and top-p leave.
            is_allowed = own > -torch.inf if settings.do_sample else own >= best.values - slack
            is_allowed &= (token >= 0) & (token < logits.shape[1])
            # In a batch, a row that has ended is filled up until all have.
            expected[:, at] = torch.where(is_allowed | has_ended, token, best.indices)
            has_ended |= torch.isin(token, ends) & (len(self.tokens) > 1)
        return expected

    def _last_logits(self, step: int) -> Tensor:
        logits: Tensor = self._logits[step]()
        call = self._calls[step]
        if not logits.numel() or logits.shape[:-1].numel() % len(self.tokens):
            raise InputError(f"`tokens` has {len(self.tokens)} rows, which the logits of call {step} do not have.")
        rows = logits.reshape(len(self.tokens), -1, logits.shape[-1])
        if rows.shape[1] != call.length or call.batch != len(rows):
            return rows[:, -1]
        return rows[torch.arange(len(rows)), call.real_tokens().cumsum(-1).argmax(-1)]
