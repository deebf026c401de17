"""One forward call that takes the dump's nearest tensor at each module, and goes on from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.instrument import Forward, listening
from ...engine.passes import Pass, arguments_by_key
from ...engine.precision import Precision, is_rotary
from ...engine.states import snapshot
from ...engine.structure import is_within
from ...engine.taps import results_of, selected, with_selected
from ...scripts.base import CallScript
from .pool import Match, Piece, Pool, row_error

# This many tensors and layouts are tried as the input of a module, when the one before it has matched nothing.
SUSPECTS = 32
# A result that matches nothing is still the nearest tensor of its shape, if that is logits or is within this error.
WRONG_RESULT = 0.5


@dataclass(frozen=True)
class Paired:
    match: Match
    # The shape of the model's tensor.
    shape: tuple[int, ...]


def are_probabilities(tensor: Tensor) -> bool:
    """Or their logarithms."""
    is_one = (tensor.sum(-1) - 1).abs().max() < 0.02 and tensor.min() >= 0
    return bool(is_one or tensor.logsumexp(-1).abs().max() < 0.02)


class Walk(Pass):
    """`near` is the error within which a tensor is the model's. Only `wanted` names are given, if that is set.

    From the unit after `bold_after` on, a block that matches nothing takes the nearest tensor all the same.
    """

    def __init__(
        self,
        script: CallScript,
        pool: Pool,
        taken: set[Piece],
        near: float,
        wanted: set[str] | None,
        bold_after: str | None,
    ) -> None:
        super().__init__(script, Precision(torch.float32), lambda _: None)
        self._pool, self.taken, self._near, self._wanted = pool, set(taken), near, wanted
        self._bold_after, self._is_bold = bold_after, bold_after == ""
        oracle = self._oracle = script.oracle
        working = {
            path: module
            for path, module in oracle.modules.items()
            if path and not (isinstance(module, nn.Dropout | nn.Identity) or is_rotary(module))
        }
        self._inner = {path for path in working if any(path.startswith(f"{block}.") for block in oracle.blocks)}
        leaves = {path for path, module in working.items() if next(module.children(), None) is None}
        # The chain from the inputs to the outputs. The walk goes on from the port's tensors only at these.
        self._units = (set(oracle.blocks) & working.keys()) | (leaves - self._inner)
        # By the name that a trace would give each.
        self.pairs: dict[str, Paired] = {}
        # The model's tensors that have been looked for, by their ids, and the name under which.
        self._seen: dict[int, tuple[Tensor, str]] = {}
        self._heads: dict[str, Tensor] = {}
        self._blocks_run = 0
        self.last_near_unit = ""
        self.logits: Tensor | None = None
        self.is_result_near = False

    def _is_wanted(self, name: str) -> bool:
        return self._wanted is None or name in self._wanted

    def _take(self, name: str, match: Match, reference: Tensor) -> Tensor:
        self.pairs[name] = Paired(match, tuple(reference.shape))
        self.taken.add(match.piece)
        port = self._pool.values(match.piece, match.order).reshape(reference.shape).nan_to_num(0, 0, 0)
        self._seen[id(port)] = port, name
        return port

    def _nearest(self, reference: Tensor) -> Match | None:
        return next(iter(self._pool.nearest(reference, self.taken)), None)

    def _look_for(self, name: str, reference: Tensor | None, limit: float) -> Tensor | None:
        if reference is None or not reference.is_floating_point() or not reference.ndim or id(reference) in self._seen:
            return None
        self._seen[id(reference)] = reference, name
        match = self._nearest(reference) if self._is_wanted(name) and reference.any() else None
        return self._take(name, match, reference) if match and match.error <= limit else None

    def _proven_input(self, forward: Forward, given: dict[Any, Any], key: Any, count: int) -> Match | None:
        """A tensor from which this module gives another of the dump's, where the model's own does not."""

        def gives_a_dumped_tensor(tensor: Tensor, piece: Piece | None) -> bool:
            tried = {
                name: snapshot(self.caches, one) if self.caches.is_argument(name, one) else one
                for name, one in given.items()
            }
            tried[key] = tensor.clone()
            with listening(None):
                output = selected(forward(*[tried.pop(at) for at in range(count)], **tried), "output")
            matches = (
                [] if output is None else self._pool.nearest(output, self.taken | {piece} if piece else self.taken)
            )
            if output is None or not matches or matches[0].error > self._near:
                return False
            # A module that changes little proves nothing by giving a copy of its input.
            return output.shape != tensor.shape or 3 * matches[0].error < row_error(tensor, output)

        reference = given[key]
        suspects = self._pool.nearest(reference, self.taken, SUSPECTS)
        if not suspects or gives_a_dumped_tensor(reference, None):
            return None
        tensors = ((one, self._pool.values(one.piece, one.order).reshape(reference.shape)) for one in suspects)
        return next((one for one, tensor in tensors if gives_a_dumped_tensor(tensor, one.piece)), None)

    def _input_of(
        self, name: str, path: str, forward: Forward, given: dict[Any, Any], key: Any, count: int
    ) -> Tensor | None:
        port = self._look_for(f"{name}:input", given[key], self._near)
        if path not in self._units:
            return None
        source = self._seen.get(id(given[key]), (None, ""))[1]
        if port is not None or not source or source in self.pairs or not self._is_wanted(source):
            return port
        match = self._proven_input(forward, given, key, count)
        return self._take(source, match, given[key]) if match else None

    def _output_of(self, name: str, path: str, reference: Tensor) -> Tensor | None:
        if path in self._oracle.heads:
            self._heads[name] = reference
            return None
        limit, inner_name = self._near, self._seen.get(id(reference), (None, ""))[1]
        if path in self._oracle.blocks:
            self._blocks_run += 1
            # A block may return what its last module gave.
            if inner_name and is_within(inner_name, path) and not inner_name.endswith(":input"):
                del self._seen[id(reference)]
                self.taken -= {self.pairs.pop(inner_name).match.piece} if inner_name in self.pairs else set()
            blocks_left = len(self._oracle.blocks) - self._blocks_run
            if self._is_bold and len(self._pool.free(reference.numel(), self.taken)) > blocks_left:
                limit = torch.inf
        port = self._look_for(name, reference, limit)
        if path in self._units:
            self.last_near_unit = name if port is not None else self.last_near_unit
            self._is_bold |= name == self._bold_after
        return port if path in self._units else None

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path, name = call[0], f"{call[0]}#{call[1]}" if call[1] else call[0]
        if path not in self._units and path not in self._inner:
            output = super().compute(call, forward, args, kwargs)
            if not path:
                self._pair_results(output)
            return output
        given = arguments_by_key(args, kwargs)
        key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
        if key is not None and (port := self._input_of(name, path, forward, given, key, len(args))) is not None:
            given[key] = port
        output = super().compute(call, forward, tuple(given.pop(at) for at in range(len(args))), given)
        reference = selected(output, "output")
        port = None if reference is None else self._output_of(name, path, reference)
        return output if port is None else with_selected(output, "output", port)

    def _nearest_rows(self, reference: Tensor, is_logits: bool) -> tuple[Match, Tensor] | None:
        """Many ports compute the logits of the last token only."""
        forms = [reference, *([reference[:, -1:]] if is_logits and reference.ndim == 3 else [])]
        found = [(match, form) for form in forms for match in self._pool.nearest(form, self.taken)]
        found = [
            one
            for one in found
            if one[0].error <= self._near or not are_probabilities(self._pool.values(one[0].piece, one[0].order))
        ]
        return min(found, key=lambda one: (one[0].error > self._near, -one[1].numel(), one[0].error), default=None)

    def _pair_results(self, output: Any) -> None:
        results = {f"output.{field}": tensor for field, tensor in results_of(output).items()}
        main = next(iter(results), "")
        heads = {
            name: tensor for name, tensor in self._heads.items() if all(tensor is not one for one in results.values())
        }
        missed = None
        for name, reference in (results | heads).items():
            is_logits = name == "output.logits" or name in heads
            if self._seen.get(id(reference), (None, ""))[1] in self.pairs:
                self.is_result_near |= name == main
            elif self._is_wanted(name) and (found := self._nearest_rows(reference, is_logits)):
                if found[0].error <= self._near:
                    self._take(name, *found)
                    self.is_result_near |= name == main
                elif name == main:
                    missed = reference, is_logits
        # Chosen after the head has had its own.
        if missed and (found := self._nearest_rows(*missed)) and (missed[1] or found[0].error <= WRONG_RESULT):
            self._take(main, *found)
        if paired := self.pairs.get("output.logits"):
            self.logits = self._pool.values(paired.match.piece, paired.match.order).reshape(paired.shape)
        elif "output.logits" in results:
            self.logits = results["output.logits"]
