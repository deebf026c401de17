"""Faults to plant in a stand-in server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from .stand_in import Engine

Edit = Callable[[Engine], object]


@dataclass
class Fault:
    # The case at which it must fail, if only one will do, and the name and some words of its cause.
    case: str
    cause: str
    words: str
    edit: Edit = lambda _: None
    config: dict[str, Any] = field(default_factory=dict)
    is_confirmed: bool = True

    def is_found_in(self, report: Any) -> bool:
        breach = report["first_breach"]
        if not (breach and breach["cause"] and self.case in ("", breach["case"])):
            return False
        cause = breach["cause"]
        return (cause["name"], cause["confirmed"]) == (self.cause, self.is_confirmed) and self.words in cause["detail"]


def gain(path: str, factor: float, only_if: Callable[[Engine], bool] = lambda _: True) -> Edit:
    def edit(engine: Engine) -> None:
        def scaled(_: Any, __: Any, output: Any) -> Any:
            own = output[0] if isinstance(output, tuple) else output
            own = (own.float() * factor).to(own.dtype) if only_if(engine) else own
            return (own, *output[1:]) if isinstance(output, tuple) else own

        engine.model.get_submodule(path).register_forward_hook(scaled)

    return edit


def hook(name: str, function: Callable[[Any], Any]) -> Edit:
    return lambda engine: setattr(engine, name, function)


def quantised(levels: int, block: int) -> Edit:
    def edit(engine: Engine) -> None:
        for module in engine.model.model.modules():
            if isinstance(module, torch.nn.Linear):
                blocks = module.weight.float().reshape(-1, block)
                step = blocks.abs().amax(1, keepdim=True) / levels
                module.weight.copy_(((blocks / step).round() * step).reshape(module.weight.shape))

    return edit


def _attention_scale(engine: Engine) -> None:
    for layer in engine.model.model.layers:
        layer.self_attn.scaling *= 1.03


def _gelu_in_one_layer(engine: Engine) -> None:
    engine.model.model.layers[1].mlp.act_fn = transformers.activations.GELUActivation()


def _leak(engine: Engine) -> None:
    """While several requests run, each step's embedding has some of the step's before it."""
    last: list[torch.Tensor] = []

    def mixed(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        last[:] = [*last[-1:], output[:, -1:]]
        return output + 0.3 * last[0] if len(engine.active) > 1 else output

    engine.model.get_input_embeddings().register_forward_hook(mixed)


def _late_position(step: dict[str, Any]) -> dict[str, Any]:
    return step | {"position_ids": step["position_ids"] + 1}


def _clipped_position(step: dict[str, Any]) -> dict[str, Any]:
    return step | {"position_ids": step["position_ids"].clamp(max=600)}


def _theta(theta: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


# For a Llama of two layers or more, whose theta is 10,000 and whose template is ChatML.
FAULTS = {
    "theta": Fault("alone", "rope-theta", "theta is 500000", config=_theta(5e5)),
    "theta 10% low": Fault("", "rope-theta", "the reference uses 10000", config=_theta(9e3)),
    "attention scale": Fault("", "attention-scale", "scale", _attention_scale),
    "one MLP's gain": Fault("", "module-gain", "`model.layers.1.mlp`", gain("model.layers.1.mlp", 1.05)),
    "one attention's gain": Fault("", "module-gain", "layers.0.self_attn`", gain("model.layers.0.self_attn", 0.8)),
    "one activation": Fault("alone", "activation", "`model.layers.1.mlp.act_fn`", _gelu_in_one_layer),
    "temperature": Fault("alone", "temperature", "divided by 0.8", gain("lm_head", 1.25)),
    "decode position": Fault("alone", "position-shifted", "in decode steps", hook("on_decode", _late_position)),
    "leak": Fault("together", "concurrent-requests", "one at a time", _leak, is_confirmed=False),
    "long context": Fault("long", "long-context", "long", hook("on_decode", _clipped_position), is_confirmed=False),
    "template": Fault(
        "chat_template",
        "chat-template",
        "template is not the checkpoint's",
        hook("on_text", lambda text: text.removesuffix("<|im_start|>assistant\n")),
    ),
    "tokenisation": Fault("tokenisation", "tokenisation", "tokenisation", hook("on_text", str.lower)),
}
