"""Lays a port's own weights over the checkpoint's."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..protocol.errors import InputError
from .base import Backend

# What the formats of other runtimes call any model's head.
HEAD = "lm_head.weight"
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
# Checkpoints store each expert apart, and transformers stacks them, with gate and up side by side.
_EXPERT = re.compile(r"(.*)\.\w+\.experts\.([0-9]+)\.(gate_proj|up_proj|down_proj|w1|w3|w2)\.weight")
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


@dataclass
class ParameterPlace:
    parameter: str
    # The part of a stack of experts.
    part: tuple[int, slice] | None = None


class Overlay:
    def __init__(self, backend: Backend, laid: dict[int, Tensor]) -> None:
        """It fills `laid`, by the id of the checkpoint's tensor."""
        self._backend, self._laid = backend, laid
        self._parameters = dict(backend.model.named_parameters(remove_duplicate=False))
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for name in self._parameters:
            parts = name.split(".")
            for start in range(len(parts)):
                self._by_ending[".".join(parts[start:])].append(name)

    def _named(self, name: str) -> list[str]:
        """Names are the model's own or the checkpoint's, which differ only in what they start with."""
        if own := [own for own in (name, self._backend.parameter_name(name)) if own in self._parameters]:
            return own[:1]
        if name == HEAD and (heads := self._backend.output_embeddings()):
            return [f"{path}.weight" for path, module in self._backend.model.named_modules() if module is heads[0]]
        *module, leaf = name.split(".")
        parts = [*module, _OLD_NORM_NAMES.get(leaf, leaf)]
        endings = (".".join(parts[start:]) for start in range(min(3, max(1, len(parts) - 1))))
        return next((self._by_ending[ending] for ending in endings if ending in self._by_ending), [])

    def place(self, name: str, shape: tuple[int, ...] | None) -> ParameterPlace | None:
        found = [own for own in self._named(name) if shape in (None, self._parameters[own].shape)]
        expert = _EXPERT.fullmatch(name)
        if len(found) == 1 or not expert or not shape:
            return ParameterPlace(found[0]) if len(found) == 1 else None
        half = _HALVES.get(expert[3])
        stack = "down_proj" if half is None else "gate_up_proj"
        if f"experts.{stack}" not in self._by_ending:
            # Experts with no gate.
            stack, half = expert[3], 0
        layers = (expert[1], expert[1].partition(".")[2] or expert[1])
        named = ([own for own in self._by_ending.get(f"experts.{stack}", []) if f"{layer}." in own] for layer in layers)
        stacks: list[str] = next(filter(None, named), [])
        start = (half or 0) * shape[0]
        return ParameterPlace(stacks[0], (int(expert[2]), slice(start, start + shape[0]))) if len(stacks) == 1 else None

    def add(self, name: str, tensor: Tensor) -> None:
        place, overlay = self.place(name, tensor.shape), self._laid
        if place is None or not tensor.is_floating_point():
            shapes = ", ".join(f"{own} {list(self._parameters[own].shape)}" for own in self._named(name))
            raise InputError(
                f"--weights: `{name}` {list(tensor.shape)} matches {shapes or 'no parameter'}. "
                "Give dequantised float weights, each with the name and shape of one parameter."
            )
        stored = self._parameters[place.parameter]
        if place.part:
            if id(stored) not in overlay:
                overlay[id(stored)] = torch.empty(stored.shape).copy_(stored.detach())
            overlay[id(stored)][place.part] = tensor
            return
        if id(stored) in overlay:
            # The port keeps two copies of a tied weight, and may have rounded them differently.
            path, _, leaf = place.parameter.rpartition(".")
            stored = self._parameters[place.parameter] = nn.Parameter(stored.detach(), requires_grad=False)
            self._backend.model.get_submodule(path)._parameters[leaf] = stored
        overlay[id(stored)] = tensor
