"""Hypotheses about the rule by which a port chose its tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ..traces.tokens import Rule
from .hypothesis import Change, Hypothesis
from .scene import Scene

# The settings of generation_config.json that look back at the tokens so far, and those that do not.
PENALTIES = ("repetition_penalty", "no_repeat_ngram_size")
BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_length", "forced_bos_token_id")


def _chosen(scene: Scene, rule: Rule, own: Tensor) -> Tensor:
    stages: list[tuple[Any, Tensor]] = scene.script.token_stages(scene.script.choices.expected(rule))
    return next(tokens for tap, tokens in stages if tap.stage == scene.stage)


def generation_settings(scene: Scene) -> Iterator[Hypothesis]:
    def under(rule: Rule) -> Change:
        return Change(output=partial(_chosen, scene, rule))

    config = scene.model.generation_config
    penalties = [name for name in PENALTIES if getattr(config, name, None) not in (None, 0, 1)]
    if penalties:
        detail = f"the prompt's tokens do not count for {' or '.join(f'`{name}`' for name in penalties)}"
        yield Hypothesis(
            "penalty-skips-prompt", detail, under(Rule({}, sees_prompt=False)), case_of="generation-setting"
        )
    for name in (*penalties, *(name for name in BANS if getattr(config, name, None))):
        detail = f"`{name}` of generation_config.json is ignored"
        yield Hypothesis("generation-setting", detail, under(Rule({name: None})))


HYPOTHESES = [generation_settings]
