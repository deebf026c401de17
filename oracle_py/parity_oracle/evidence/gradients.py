"""The product of any tensor with the directions of many faults at once, by one backward pass through the stage.

Each fault gets a weight for every token, at the value that changes nothing. The stage's derivative by
that weight is the direction that the fault has in that token alone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..engine.activations import ACTIVATIONS, MISTAKEN, activation_key, is_activation
from ..engine.change import Change
from ..engine.differentiable import REPLACEMENTS
from ..engine.instrument import Forward
from ..engine.replay import Replay
from ..engine.session import Session
from ..engine.taps import selected, with_selected
from ..engine.watcher import first_tensor
from .saved_tensors import keeping_copies


@dataclass(frozen=True)
class Fault:
    block: str
    path: str
    # The activation that stands in for the module's own. Without one, the fault is a gain on its output.
    activation: str | None = None


class _Differentiable(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return REPLACEMENTS.get(func, func)(*args, **kwargs or {})


class _WeightedReplay(Replay):
    def __init__(self, session: Session, blocks: list[str]) -> None:
        super().__init__(session, Change(), is_truth=True)
        self.blocks = set(blocks)
        self.weights: defaultdict[Fault, list[Tensor]] = defaultdict(list)
        # The node of the graph that applies each gain.
        self.gains: dict[Any, Fault] = {}
        # The blocks and their modules, as they ended.
        self.ran: dict[str, None] = {}
        self._block, self._block_size = "", 0
        self._is_recording = False

    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_recording:
            return super().module(path, forward, args, kwargs)
        self._is_recording = True
        try:
            with torch.enable_grad(), _Differentiable(), keeping_copies():
                return super().module(path, forward, args, kwargs)
        finally:
            self._is_recording = False

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = call[0]
        if path in self.blocks or self._block:
            forward = partial(self._in_module if self._block else self._as_block, path, forward)
        return super().compute(call, forward, args, kwargs)

    def _as_block(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        given = first_tensor(args, kwargs)
        if given is None:
            return forward(*args, **kwargs)
        # Both terms of the first residual sum must be in the graph, for it to be known as one.
        tracked = given if given.requires_grad else given.detach().requires_grad_().clone()
        args = tuple(tracked if value is given else value for value in args)
        self._block, self._block_size = path, given.numel()
        output = forward(*args, **{name: tracked if value is given else value for name, value in kwargs.items()})
        self._block, self.ran[path] = "", None
        return output

    def _weight(self, fault: Fault, like: Tensor, value: float) -> Tensor:
        self.weights[fault].append(torch.full((*like.shape[:-1], 1), value, dtype=like.dtype, requires_grad=True))
        return self.weights[fault][-1]

    def _in_module(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        module, others = self.script.oracle.modules[path], {}
        if is_activation(module) and args:
            others = {
                key: ACTIVATIONS[key].function(args[0].detach())
                for key in MISTAKEN.get(activation_key(module) or "", ())
            }
        output = forward(*args, **kwargs)
        self.ran[path] = None
        reference = selected(output, "output")
        if reference is None or not reference.is_floating_point() or not reference.requires_grad:
            return output
        for key, other in others.items():
            reference = torch.lerp(reference, other, self._weight(Fault(self._block, path, key), reference, 0))
        if reference.numel() == self._block_size:
            fault = Fault(self._block, path)
            reference = reference * self._weight(fault, reference, 1)
            self.gains[reference.grad_fn] = fault
        return with_selected(output, "output", reference)


def _terms(node: Any) -> list[Any]:
    return [term for term, _ in node.next_functions if term is not None]


def _branches(end: Any, gains: dict[Any, Fault]) -> set[Fault]:
    """The gains on what a block adds to its residual: the last module on a term of a sum that nothing else reads."""
    readers, waiting = Counter([end]), [end]
    while waiting:
        for term in _terms(waiting.pop()):
            waiting += [] if term in readers else [term]
            readers[term] += 1
    branches = set()
    sums = [node for node in readers if node.name().startswith("AddBackward") and len(_terms(node)) == 2]
    for term in (term for node in sums for term in _terms(node)):
        while readers[term] == 1 and term not in gains and len(_terms(term)) == 1:
            (term,) = _terms(term)
        if readers[term] == 1 and term in gains:
            branches.add(gains[term])
    return branches


class Gradients:
    """Of the current stage's truth as `measure` gives it, by each fault that a module of `blocks` may have."""

    def __init__(self, session: Session, blocks: list[str], measure: Callable[[Tensor], Tensor]) -> None:
        session.script.oracle.model.requires_grad_(False)
        run = _WeightedReplay(session, blocks)
        stage = run.reach()
        if stage is None or not stage.requires_grad:
            raise RuntimeError("no gradient leads from the stage back to its blocks")
        with torch.enable_grad():
            self._measured = measure(stage)
        self._weights = run.weights
        self.stage, self.span = stage.detach(), list(run.ran)
        self.branches = _branches(self._measured.grad_fn, run.gains)
        # The replay refers to itself, so it would hold the whole graph until a collection.
        run.gains.clear()

    def products(self, tensor: Tensor) -> dict[Fault, Tensor]:
        """For each fault, the tensor's product with its direction in each token."""
        weights = [weight for calls in self._weights.values() for weight in calls]
        found = iter(torch.autograd.grad(self._measured, weights, tensor, retain_graph=True, materialize_grads=True))
        by_fault = {fault: [next(found).flatten() for _ in calls] for fault, calls in self._weights.items()}
        return {fault: torch.cat(parts).double() for fault, parts in by_fault.items()}
