"""Finds the steps that go on from a chosen token without the tokens that came before it."""

import itertools
from collections.abc import Callable, Container

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.transformers.config import OFTEN_UNNAMED
from .calls import ABOUT_THE_CACHE, Call
from .inputs import SWITCHES, Check, Checks
from .tokens import last_logits


def _brings_a_new_source(call: Call, earlier: list[Call], prefix: str) -> bool:
    """Whether it has a picture or an encoder's input that is not the one in use, and so begins another request."""
    about_tokens = {f"{prefix}input_ids", f"{prefix}inputs_embeds", *ABOUT_THE_CACHE, *SWITCHES}
    for name, tensor in call.given.items():
        if name not in about_tokens and not name.endswith(OFTEN_UNNAMED):
            last = next((other.given[name] for other in reversed(earlier) if name in other.given), None)
            if last is None or not torch.equal(last, tensor):
                return True
    return False


def _history(calls: list[Call], step: int) -> Tensor:
    """The ids of the call at `step`, after those that it found in the cache."""
    start = max(at for at in range(step + 1) if not calls[at].past)
    ids = torch.zeros(calls[step].batch, 0, dtype=torch.long)
    for call in calls[start : step + 1]:
        if call.ids is not None and len(call.ids) == len(ids):
            ids = torch.cat([ids[:, : call.past], call.ids], dim=1)
    return ids


def forgotten_caches(
    backend: Backend, calls: list[Call], logits: dict[int, Callable[[], Tensor]], fed_back: Container[int]
) -> Checks:
    """`fed_back` has the steps that the trace's `tokens` say go on from the step before."""
    checks, prefix = Checks(), backend.token_prefix
    if backend.caches.argument is None or not backend.can_generate:
        return checks

    def is_lone_token(step: int) -> bool:
        """One token with nothing before it, which is not the step before run again."""
        call, before = calls[step], calls[step - 1]
        if call.ids is None or call.length != 1 or call.past or call.batch != before.batch:
            return False
        is_repeat = before.ids is not None and not before.past and torch.equal(before.ids, call.ids)
        return not is_repeat and not _brings_a_new_source(call, calls[:step], prefix)

    def is_likeliest(step: int) -> bool:
        rows = last_logits(logits[step - 1](), calls[step - 1]) if step - 1 in logits else None
        ids = calls[step].ids
        return rows is not None and ids is not None and torch.equal(rows.argmax(-1), ids.flatten())

    for step, (before, call) in enumerate(itertools.pairwise(calls), start=1):
        held = before.past + before.length
        if call.ids is None or call.length != 1 or call.past >= held:
            continue
        # A token that was sampled or forced cannot be known again, but no port has two such requests in a row.
        is_a_loop = step + 1 < len(calls) and is_lone_token(step + 1)
        if step in fed_back or (is_lone_token(step) and (is_a_loop or is_likeliest(step))):
            fault = f"the cache was lost: the step goes on from {call.past} of the {held} tokens before it"
            if "cache_length" in call.given:
                stated = call.given["cache_length"]
                checks[step, "cache_length"] = Check(stated, torch.full_like(stated, held), lost_cache=fault)
            else:
                whole = torch.cat([_history(calls, step - 1), call.ids], dim=1)
                checks[step, f"{prefix}input_ids"] = Check(call.ids, whole, lost_cache=fault)
    return checks
