"""Hypotheses about the rule by which a port chose its tokens."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ...engine.change import Change
from ...scripts.tokens import Rule
from ...scripts.trace import TraceScript
from ..context import StageContext
from ..hypothesis import Hypothesis

# The settings of generation_config.json that look back at the tokens so far, and those that do not.
PENALTIES = ("repetition_penalty", "no_repeat_ngram_size")
BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_length", "forced_bos_token_id")


def _chosen(context: StageContext, rule: Rule, reference: Tensor) -> Tensor:
    script = context.script
    assert isinstance(script, TraceScript)
    assert script.choices
    stages = script.token_stages(script.choices.expected(rule))
    return next(tokens for tap, tokens in stages if tap.stage == context.stage)


def generation_settings(context: StageContext) -> Iterator[Hypothesis]:
    def under(rule: Rule) -> Change:
        return Change(output=partial(_chosen, context, rule))

    config = context.model.generation_config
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
