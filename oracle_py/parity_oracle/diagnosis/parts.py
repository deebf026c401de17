"""The values inside a failing block, by the names that the built-in ports give them."""

from typing import Any

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.passes import arguments_by_key
from ..engine.replay import replay
from ..engine.taps import selected
from .context import StageContext

# By the last part of a module's path. The first that a block has wins.
OUTPUTS = {
    "norm1": ("norm1", "layer_norm1", "input_layernorm"),
    "q": ("q_proj", "q_b_proj"),
    "k": ("k_proj",),
    "v": ("v_proj",),
    "qkv": ("qkv",),
    "kv": ("kv_a_proj_with_mqa",),
    "projection": ("o_proj", "out_proj", "proj"),
    "norm2": ("norm2", "layer_norm2", "post_attention_layernorm"),
    "mlp": ("mlp",),
}


def parts(context: StageContext, is_truth: bool) -> dict[str, Tensor]:
    """`[rows, width]` each."""
    found: dict[str, Tensor] = {}

    def keeping(part: str) -> Any:
        def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            tensor = selected(output, "output")
            if tensor is not None:
                found[part] = tensor.flatten(0, -2)
            if part == "projection":
                found["attention"] = args[0].flatten(0, -2)
            return output

        return call

    def rotation(rotate: Any, *args: Any, **kwargs: Any) -> Any:
        turned = rotate(*args, **kwargs)
        # The decoders hold `[1, heads, rows, width]`, the towers `[rows, heads, width]`.
        found["rope"] = torch.cat(
            [(side[0].transpose(0, 1) if side.ndim == 4 else side).flatten(1) for side in turned], dim=1
        )
        return turned

    modules = {
        path: keeping(part)
        for path in context.span
        for part, names in OUTPUTS.items()
        if path.rpartition(".")[2] in names
    }
    replay(context.session, Change(modules, {"rotation": rotation}), is_truth=is_truth)
    return found


def to_dump_next(context: StageContext) -> list[str]:
    """For a trace: the modules that would split the failing span most evenly."""
    failing = context.session.offers["truth"].tap.module
    inside = [path for path in context.span if path != failing and path in context.calls]
    outermost = [path for path in inside if not any(path.startswith(f"{other}.") for other in inside)]
    return outermost if len(outermost) > 1 else inside


def materials(context: StageContext) -> dict[str, Tensor]:
    """The failing module's arguments and weights."""
    path = context.session.offers["truth"].tap.module
    if not path or path not in context.calls:
        return {}
    call, found = context.calls[path], dict[str, Tensor]()
    for name, value in arguments_by_key(call.args, call.kwargs).items():
        members = {f"{name}.{at}": item for at, item in enumerate(value)} if isinstance(value, tuple) else {name: value}
        found |= {f"input.{name}": item for name, item in members.items() if isinstance(item, Tensor)}
    overlay = context.script.oracle.weights.overlay
    return found | {
        f"{path}.{name}": overlay.get(id(weight), weight) for name, weight in context.modules[path].named_parameters()
    }
