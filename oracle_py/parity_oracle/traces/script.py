"""The script of a trace: the forward calls that its `input.*` tensors describe."""

import difflib
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..instrument import Instrumented
from ..passes import Pass, cache_argument
from ..precision import is_rotary
from ..stages import Role, Stage
from ..taps import Step, Tap, View
from .names import Name, parse


@dataclass
class Traced(View):
    """Allows for padding, for last-position logits, and for a cache given as its new rows only."""

    port_shape: tuple[int, ...]
    # `[batch, tokens]` so far, where there is padding.
    mask: Tensor | None
    is_head: bool = False
    is_cache: bool = False

    def _is_last_position(self, own: Tensor) -> bool:
        return self.is_head and own.ndim == 3 and torch.Size(self.port_shape).numel() == own[:, 0].numel() < own.numel()

    def _new_rows(self, own: Tensor) -> int:
        """How many of the cache's rows the port gave."""
        return min(own.shape[-2], self.port_shape[-2]) if len(self.port_shape) > 1 else own.shape[-2]

    def show(self, own: Tensor) -> Tensor:
        if self._is_last_position(own):
            real = torch.ones(own.shape[:2]) if self.mask is None else self.mask[:, -own.shape[1] :]
            last = real.cumsum(-1).argmax(-1)
            return own[torch.arange(len(own)), last].reshape(self.port_shape)
        return own[..., -self._new_rows(own) :, :] if self.is_cache else own

    def restore(self, own: Tensor, port: Tensor) -> Tensor:
        if self._is_last_position(own):
            return own
        port = port.reshape(self.show(own).shape)
        return torch.cat([own[..., : -port.shape[-2], :], port], dim=-2) if self.is_cache else port

    def masked_rows(self, own: Tensor) -> Tensor | None:
        if self.mask is None or self._is_last_position(own):
            return None
        (batch, tokens), rows = self.mask.shape, self.show(own).shape[:-1]
        if self.is_cache and len(rows) == 3 and rows[2] <= tokens:
            return (self.mask[:, None, -rows[2] :] == 0).expand(rows)
        if len(rows) >= 2 and rows[:2] == (batch, tokens):
            return (self.mask == 0).reshape(batch, tokens, *[1] * (len(rows) - 2)).expand(rows)
        return (self.mask == 0).flatten() if rows == (batch * tokens,) else None


def nearest(name: str, known: list[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, known, n=3, cutoff=0)) or "none"


class TraceScript:
    exact_rotary = False

    def __init__(self, oracle: Instrumented, inputs: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
        self.oracle = oracle
        self.shapes = shapes
        names = parse([*inputs, *shapes])
        self.arguments = inspect.signature(oracle.model.forward).parameters
        self.given: list[dict[str, Tensor]] = [{} for _ in range(max(name.step for name in names) + 1)]
        self.names = [name for name in names if name.argument is None]
        for name in names:
            if name.argument is not None:
                self.given[name.step][name.argument] = self._argument(name.argument, inputs[name.text])
        if not all(self.given):
            first = getattr(oracle.model, "main_input_name", "input_ids")
            where = "the first call" if not self.given[0] else f"later step {self.given.index({})}"
            raise InputError(
                f"the trace has no input for {where}. Dump the model's arguments, as `input.{first}` and so on."
            )
        if len(self.given) > 1 and not cache_argument(oracle.model):
            raise InputError("the trace has later steps, but this model keeps no cache. Make one trace for each call.")

    def _argument(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self.arguments:
            known = nearest(name, list(self.arguments))
            raise InputError(f"`input.{name}` is not an argument of the model's forward. Nearest: {known}.")
        if name.endswith(("ids", "attention_mask")) and tensor.ndim == 1:
            tensor = tensor[None]
        return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()

    def prepare(self, run: Pass) -> dict[str, Any]:
        return {}

    def _mask(self, index: int) -> Tensor | None:
        """The attention mask over all tokens so far, rebuilt where the trace leaves it out."""
        given = self.given[index]
        mask, new = given.get("attention_mask"), given.get("input_ids", given.get("inputs_embeds"))
        if new is None or getattr(self.oracle.model.config, "is_encoder_decoder", False):
            return None
        if mask is not None and mask.ndim != 2:
            return None
        mask = torch.ones(new.shape[:2], dtype=torch.long) if mask is None else mask.long()
        before = self._mask(index - 1) if index and mask.shape[1] == new.shape[1] else None
        return mask if before is None else torch.cat([before, mask], dim=1)

    def _inputs(self, index: int, carried: dict[str, Any], mask: Tensor | None) -> dict[str, Any]:
        model, inputs = self.oracle.model, dict[str, Any](self.given[index])
        if mask is not None:
            inputs["attention_mask"] = None if mask.all() else mask
        if "mm_token_type_ids" in self.arguments and "input_ids" in inputs and index == 0:
            # Without them Qwen silently takes 1D positions.
            kinds = [
                inputs["input_ids"] == getattr(model.config, f"{kind}_token_id", -1) for kind in ("image", "video")
            ]
            inputs.setdefault("mm_token_type_ids", kinds[0].long() + 2 * kinds[1].long())
        # An M-RoPE model remembers its delta from one call to the next.
        remembering = next((module for module in model.modules() if hasattr(module, "rope_deltas")), None)
        if remembering and index == 0:
            remembering.rope_deltas = None
        elif remembering and remembering.rope_deltas is not None and mask is not None and not mask.all():
            positions = mask.cumsum(-1)[:, -inputs["input_ids"].shape[1] :] - 1 + remembering.rope_deltas
            inputs.setdefault("position_ids", positions.expand(3, -1, -1))
        if argument := cache_argument(model):
            inputs |= {"use_cache": True, argument: carried.get("cache")}
        if carried.get("encoded") is not None and model.main_input_name not in inputs:
            inputs["encoder_outputs"] = (carried["encoded"],)
        return inputs

    def step(self, index: int, carried: dict[str, Any]) -> Step | None:
        if index >= len(self.given):
            return None
        mask = self._mask(index)
        step = Step(self._inputs(index, carried, mask), [])
        padding = None if mask is None or mask.all() else mask
        names = [name for name in self.names if name.step == index]
        tables = [
            name for name in names if name.module in self.oracle.modules and is_rotary(self.oracle.modules[name.module])
        ]
        for name in names:
            view = Traced(self.shapes[name.text], padding, self._is_head(name), name.cache is not None)
            if name.cache:
                depends = tuple(self.stage(table) for table in tables)
                step.cache_taps.setdefault(name.cache[0], []).append(
                    Tap(self.stage(name), "", name.cache[1], view=view, depends=depends)
                )
            else:
                # A table serves the layers that share its parent.
                served = [
                    self.stage(table) for table in tables if name.module.startswith(table.module.rpartition(".")[0])
                ]
                depends = () if name in tables else tuple(served)
                step.taps.append(
                    Tap(self.stage(name), name.module, name.select, name.call, view, name not in tables, depends)
                )
        step.taps.sort(key=lambda tap: (tap.select != "output", tap.select))
        for taps in step.cache_taps.values():
            taps.sort(key=lambda tap: tap.select)
        return step

    def stage(self, name: Name) -> Stage:
        role = Role.STATE if name.cache else Role.HEAD if self._is_head(name) else Role.MODULE
        return Stage.named(role, name.text, name.step)

    def _is_head(self, name: Name) -> bool:
        head = getattr(self.oracle.model, "get_output_embeddings", lambda: None)()
        return name.module.endswith("lm_head") or (head is not None and self.oracle.modules.get(name.module) is head)
