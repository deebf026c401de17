"""Writes the oracle's own trace, so that a porter has inputs to feed and names to use."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..instrument import Forward, Instrumented
from ..loading import refuse_missing
from ..passes import Pass, cache_argument
from ..precision import Precision
from ..states import all_states
from ..taps import selected
from .calls import can_generate, token_prefix
from .names import state_name
from .processors import Processors
from .script import Dumped, TraceScript
from .survey import blocks_of


@dataclass
class _Held:
    """Offers a tensor as Rust would."""

    tensor: Tensor

    def __post_init__(self) -> None:
        self.dtype, self.shape = str(self.tensor.dtype).removeprefix("torch."), list(self.tensor.shape)

    def bytes(self) -> Any:
        return self.tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


class _Capturing(Pass):
    def __init__(self, script: TraceScript, dtype: torch.dtype) -> None:
        super().__init__(script, Precision(dtype), lambda offer: None)
        blocks = blocks_of(script.oracle)
        leaves = [path for path, module in script.oracle.modules.items() if next(module.children(), None) is None]
        self._wanted = {
            *blocks,
            *(path for path in leaves if not any(path.startswith(f"{block}.") for block in blocks)),
        }
        self._calls_made = script.calls
        self.tensors: list[tuple[str, Tensor]] = []
        self.logits: Tensor | None = None

    def keep(self, step: int, name: str, tensor: Tensor) -> None:
        if self.script.oracle.absent and tensor.isnan().any():
            return
        self.tensors.append((f"step.{step}.{name}" if step else name, tensor.clone()))

    def _last_row(self, logits: Tensor) -> Tensor:
        """Every position's logits can be larger than the model."""
        call = self._calls_made[self.step_index]
        if logits.shape[:2] != (call.batch, call.length) or logits.ndim != 3:
            return logits
        return logits[torch.arange(call.batch), call.real_tokens().cumsum(-1).argmax(-1)][:, None]

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (path, count), output = call, super().compute(call, forward, args, kwargs)
        generates, own = can_generate(self.script.oracle.model), selected(output, "output")
        if not path and own is not None and own.isnan().any():
            refuse_missing(self.script.oracle.absent)
        if path in self._wanted and own is not None:
            own = self._last_row(own) if generates and path.endswith("lm_head") else own
            self.keep(self.step_index, f"{path}#{count}" if count else path, own)
        for field, value in output.items() if not path and isinstance(output, dict) else ():
            is_carried = field.startswith("encoder_") and self.step_index > 0
            if isinstance(value, Tensor) and value.is_floating_point() and not is_carried:
                if generates and field == "logits":
                    value = self.logits = self._last_row(value)
                self.keep(self.step_index, f"output.{field}", value)
        return output


def _with_decoder_start(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not token_prefix(model) or "decoder_input_ids" in inputs:
        return inputs
    settings = (getattr(model, "generation_config", None), model.config)
    starts = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in settings)
    start = next((token for token in starts if token is not None), 0)
    return inputs | {"decoder_input_ids": torch.full((len(next(iter(inputs.values()))), 1), start)}


def capture(
    oracle: Instrumented,
    processors: Processors,
    inputs: dict[str, Tensor],
    dtype: torch.dtype,
    new_tokens: int,
    stops: bool = True,
) -> list[tuple[str, Tensor]]:
    """Every block, every leaf module outside the blocks, the model's results, the cache, and greedy decode steps."""
    model, prefix = oracle.model, token_prefix(oracle.model)
    given = {f"input.{name}": _Held(value) for name, value in _with_decoder_start(model, inputs).items()}
    script = TraceScript(oracle, Dumped(dict(given)), processors)
    script.add_decode_steps(new_tokens - 1 if cache_argument(model) and can_generate(model) else 0)
    run = _Capturing(script, dtype)
    end = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    carried: dict[str, Any] = {}
    for step in range(len(script.calls)):
        for name, tensor in script.calls[step].given.items():
            run.keep(step, f"input.{name}", tensor)
        carried = run.run_step(step, carried) or {}
        for layer, name, slot in all_states(carried["cache"]):
            run.keep(step, state_name(layer, name), slot.get())
        if run.logits is None or run.logits.ndim != 3 or step + 1 == len(script.calls):
            break
        tokens = run.logits.argmax(-1)
        if stops and int(tokens[0]) in (end if isinstance(end, list) else [end]):
            break
        script.calls[step + 1].given[f"{prefix}input_ids"].copy_(tokens)
    return run.tensors
