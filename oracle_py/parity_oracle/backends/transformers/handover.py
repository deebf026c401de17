"""Models, such as BLIP, whose `generate` runs the tower and then hands over to a member's `generate`.

Their `forward` starts from the pixels each time and returns no cache. Here it is made to go on as the member does.
"""

import functools
import inspect
import re
import threading
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from .caches import CACHE_NAMES

# The member gets these as they are, past the model's own `forward`.
_FOR_THE_MEMBER = (*CACHE_NAMES, "use_cache", "position_ids", "cache_position")
_FOR_ITS_DECODER = ("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids")


@functools.cache
def _member_name(model_class: Any) -> str | None:
    if not hasattr(model_class, "generate") or "pixel_values" not in inspect.signature(model_class.generate).parameters:
        return None
    owners = set(re.findall(r"(self\.\w+|super\(.*\))\.generate\(", inspect.getsource(model_class.generate)))
    return owners.pop().removeprefix("self.") if len(owners) == 1 else None


def generating_member(model: Any) -> Any | None:
    return dict(model.named_children()).get(_member_name(model.__class__))


@dataclass
class _Prompt:
    direct: dict[str, Any]
    # Beams: the tower sees each row once, and the member this many times.
    copies: int
    # What the member's cross-attention reads, and what the member returned.
    encoded: Tensor | None = None
    output: Any = None


class _Handover(threading.local):
    """Each pass has a thread of its own."""

    prompt: _Prompt | None = None

    def __init__(self, answers_questions: bool) -> None:
        # Whether the model encodes its own `input_ids`, and the member, a plain decoder, gets `decoder_input_ids`.
        self._answers_questions = answers_questions

    def forward(self, own_forward: Any, member: Any, /, **given: Any) -> Any:
        if self._answers_questions and "encoder_outputs" in given:
            tokens = {
                name.removeprefix("decoder_"): given[name]
                for name in (*_FOR_ITS_DECODER, *_FOR_THE_MEMBER)
                if name in given
            }
            return member(**tokens, encoder_hidden_states=given["encoder_outputs"].last_hidden_state)
        if given.keys() <= {*inspect.signature(member.forward).parameters, *_FOR_THE_MEMBER}:
            return member(**given)
        if self._answers_questions and "decoder_position_ids" in given:
            given["position_ids"] = given.pop("decoder_position_ids")
        rows = [len(value) for value in given.values() if isinstance(value, Tensor) and value.ndim > 1]
        names = _FOR_THE_MEMBER + (_FOR_ITS_DECODER if member.config.is_encoder_decoder else ())
        prompt = _Prompt({name: given.pop(name) for name in names if name in given}, max(rows) // min(rows))
        for name, value in given.items():
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) == max(rows):
                given[name] = value[:: prompt.copies]
        outer, self.prompt = self.prompt, prompt
        try:
            output = own_forward(**given)
        finally:
            self.prompt = outer
        carried = {name: prompt.output.get(name) for name in CACHE_NAMES}
        carried |= {"logits": prompt.output.get("logits")} if self._answers_questions else {}
        for name, value in (carried | {"encoder_last_hidden_state": prompt.encoded}).items():
            if value is not None:
                output[name] = value
        return output

    def before_member(self, member: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (prompt := self.prompt) is None:
            return None
        if member.config.is_encoder_decoder:
            sources = {"inputs_embeds": kwargs.pop("inputs_embeds"), "attention_mask": kwargs["attention_mask"]}
            prompt.encoded = member.get_encoder()(**sources)[0]
            kwargs["encoder_outputs"] = BaseModelOutput(prompt.encoded.repeat_interleave(prompt.copies, dim=0))
        for name, value in kwargs.items():
            if isinstance(value, Tensor) and value.ndim > 1:
                kwargs[name] = value.repeat_interleave(prompt.copies, dim=0)
        prompt.encoded = kwargs.get("encoder_hidden_states", prompt.encoded)
        return args, kwargs | prompt.direct

    def after_member(self, member: Any, args: tuple[Any, ...], output: Any) -> None:
        if self.prompt:
            self.prompt.output = output


def follow(model: Any) -> None:
    """Leaves any other model as it is."""
    if (member := generating_member(model)) is None:
        return
    is_plain_decoder = (
        not member.config.is_encoder_decoder and "encoder_hidden_states" in inspect.signature(member.forward).parameters
    )
    answers_questions = is_plain_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters
    handover = _Handover(answers_questions)
    model.config.is_encoder_decoder = member.config.is_encoder_decoder or answers_questions
    model.forward = functools.wraps(model.forward)(functools.partial(handover.forward, model.forward, member))
    member.register_forward_pre_hook(handover.before_member, with_kwargs=True)
    member.register_forward_hook(handover.after_member)
