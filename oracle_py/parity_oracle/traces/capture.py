"""Writes the oracle's own trace, so that a porter has inputs to feed and names to use."""

from typing import Any

import torch
from torch import Tensor

from ..instrument import Forward, Instrumented
from ..passes import Pass, cache_argument
from ..precision import Precision
from ..taps import selected
from .script import TraceScript
from .survey import blocks_of


class _Capturing(Pass):
    wanted: set[str]
    tensors: dict[str, Tensor]
    logits: Tensor | None = None

    def keep(self, name: str, tensor: Tensor) -> None:
        self.tensors[f"step.{self.step_index}.{name}" if self.step_index > 0 else name] = tensor.clone()

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path, count = call
        if not path:
            for name, tensor in self.script.given[self.step_index].items():  # type: ignore[attr-defined]
                self.keep(f"input.{name}", tensor)
        output = super().compute(call, forward, args, kwargs)
        own = selected(output, "output")
        if not path:
            self.logits = selected(output, "logits")
        elif path in self.wanted and own is not None:
            # Every position's logits can be larger than the model.
            self.keep(f"{path}#{count}" if count else path, own[:, -1:] if path.endswith("lm_head") else own)
        return output


def capture(oracle: Instrumented, inputs: dict[str, Tensor], dtype: torch.dtype, new_tokens: int) -> dict[str, Tensor]:
    """Every block, every leaf module outside the blocks, the cache, and the greedy decode steps."""
    script = TraceScript(oracle, {f"input.{name}": value for name, value in inputs.items()}, {})
    blocks = blocks_of(oracle)
    leaves = [path for path, module in oracle.modules.items() if next(module.children(), None) is None]
    run = _Capturing(script, Precision(dtype), lambda offer: None)
    run.wanted = {*blocks, *(path for path in leaves if not any(path.startswith(f"{block}.") for block in blocks))}
    run.tensors = {}
    end = getattr(getattr(oracle.model, "generation_config", None), "eos_token_id", None)
    carried: dict[str, Any] = {}
    for index in range(new_tokens):
        carried = run.run_step(index, carried) or {}
        for at, layer in enumerate(getattr(carried["cache"], "layers", ())):
            run.keep(f"kv.{at}.key", layer.keys)
            run.keep(f"kv.{at}.value", layer.values)
        if run.logits is None or run.logits.ndim != 3 or not cache_argument(oracle.model):
            break
        token = run.logits[:, -1:].argmax(-1)
        if int(token) in (end if isinstance(end, list) else [end]):
            break
        script.given.append({"input_ids": token})
    return run.tensors
