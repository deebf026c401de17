"""Writes the oracle's own trace, so that a porter has inputs to feed and names to use."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.refusals import refuse_missing
from ..engine.instrument import Forward, InstrumentedModel
from ..engine.passes import Pass
from ..engine.precision import Precision
from ..engine.taps import selected
from .names import state_name
from .trace import Dumped, TraceScript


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
        blocks = script.oracle.blocks
        leaves = [path for path, module in script.oracle.modules.items() if next(module.children(), None) is None]
        self._wanted = {
            *blocks,
            *(path for path in leaves if not any(path.startswith(f"{block}.") for block in blocks)),
        }
        self._calls_made = script.calls
        self.tensors: list[tuple[str, Tensor]] = []
        self.logits: Tensor | None = None

    def keep(self, step: int, name: str, tensor: Tensor) -> None:
        if self.script.oracle.backend.absent and tensor.isnan().any():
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
        generates, reference = self.script.oracle.backend.can_generate, selected(output, "output")
        if not path and reference is not None and reference.isnan().any():
            refuse_missing(self.script.oracle.backend.absent)
        if path in self._wanted and reference is not None:
            reference = self._last_row(reference) if generates and path in self.script.oracle.heads else reference
            self.keep(self.step_index, f"{path}#{count}" if count else path, reference)
        for field, value in output.items() if not path and isinstance(output, dict) else ():
            is_carried = field.startswith("encoder_") and self.step_index > 0
            if isinstance(value, Tensor) and value.is_floating_point() and not is_carried:
                if generates and field == "logits":
                    value = self.logits = self._last_row(value)
                self.keep(self.step_index, f"output.{field}", value)
        return output


def _with_decoder_start(backend: Backend, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not backend.token_prefix or "decoder_input_ids" in inputs:
        return inputs
    settings = (getattr(backend.model, "generation_config", None), backend.config)
    starts = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in settings)
    start = next((token for token in starts if token is not None), 0)
    return inputs | {"decoder_input_ids": torch.full((len(next(iter(inputs.values()))), 1), start)}


def _padding_in(step: int, backend: Backend, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The oracle remembers a prompt's padding, but a port that is fed these inputs must be told of it in each step."""
    mask = inputs.get("attention_mask")
    if not step or mask is None or mask.ndim != 2 or mask.all():
        return {}
    return {"attention_mask": mask if backend.token_prefix else torch.cat([mask, mask.new_ones(len(mask), step)], 1)}


def capture(
    oracle: InstrumentedModel, inputs: dict[str, Tensor], dtype: torch.dtype, new_tokens: int, stops: bool = True
) -> list[tuple[str, Tensor]]:
    """Every block, every leaf module outside the blocks, the model's results, the cache, and greedy decode steps."""
    backend = oracle.backend
    given = {f"input.{name}": _Held(value) for name, value in _with_decoder_start(backend, inputs).items()}
    script = TraceScript(oracle, Dumped(dict(given)))
    steps = max(1, new_tokens) if backend.caches.argument and backend.can_generate else 1
    run = _Capturing(script, dtype)
    end = getattr(getattr(oracle.model, "generation_config", None), "eos_token_id", None)
    carried: dict[str, Any] = {}
    for step in range(steps):
        for name, tensor in (_padding_in(step, backend, inputs) | script.calls[step].given).items():
            run.keep(step, f"input.{name}", tensor)
        carried = run.run_step(step, carried) or {}
        for layer, name, slot in backend.caches.all_states(carried["cache"]):
            run.keep(step, state_name(layer, name), slot.get())
        if run.logits is None or run.logits.ndim != 3:
            break
        tokens = run.logits.argmax(-1)
        if stops and int(tokens[0, -1]) in (end if isinstance(end, list) else [end]):
            break
        script.add_decode_step(tokens[:, -1:])
    return run.tensors
