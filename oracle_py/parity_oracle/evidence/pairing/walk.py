"""One forward call that takes the dump's nearest tensor at each module, and goes on from it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.instrument import Forward, listening
from ...engine.passes import Pass, arguments_by_key
from ...engine.precision import Precision, is_rotary
from ...engine.states import snapshot
from ...engine.structure import is_within
from ...engine.taps import results_of, selected, with_selected
from ...protocol.stages import has_token_rows
from ...scripts.base import CallScript
from ...scripts.names import state_name
from .pieces import Piece
from .pool import Form, Match, Pool, Taken, row_error

# This many tensors and layouts are tried as the input of a module, when the one before it has matched nothing.
SUSPECTS = 32
# A result that matches nothing is still the nearest tensor of its shape, if that is logits or is within this error.
WRONG_RESULT = 0.5
# Unrelated tensors have a cosine near 0.
AKIN = 0.2


@dataclass(frozen=True)
class Paired:
    match: Match
    # The shape of the model's tensor, or of its last row.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Terms:
    """What a walk may pair."""

    # The error within which a tensor is the model's.
    near: float
    taken: frozenset[Piece] = frozenset()
    # Only these names are given, if it is set.
    wanted: frozenset[str] | None = None
    # From the unit after this one on, a block that matches nothing takes the nearest tensor all the same.
    bold_after: str | None = None
    # The elements of each block's output, in the order in which an earlier walk ran them.
    block_sizes: tuple[int, ...] = ()
    # Names that take the nearest tensor in the form that another layer's has, if it is not one of `kept`.
    forced: dict[str, Paired] = field(default_factory=dict)
    kept: frozenset[Piece] = frozenset()
    # Once this many blocks have no tensor, no more are proven by running the next module on the suspects.
    most_gaps: int | None = None


def role_of(name: str) -> str:
    """The same in every layer."""
    return re.sub(r"\.\d+", ".*", f".{name}", count=1)[1:]


def are_probabilities(tensor: Tensor) -> bool:
    """Or their logarithms."""
    is_one = (tensor.sum(-1) - 1).abs().max() < 0.02 and tensor.min() >= 0
    return bool(is_one or tensor.logsumexp(-1).abs().max() < 0.02)


def _last_row(reference: Tensor) -> Tensor | None:
    return reference[:, -1:] if reference.ndim == 3 and reference.shape[1] > 1 else None


class Walk(Pass):
    def __init__(self, script: CallScript, pool: Pool, terms: Terms) -> None:
        super().__init__(script, Precision(torch.float32), lambda _: None)
        self._pool, self.terms, self.taken, self._near = pool, terms, Taken(terms.taken), terms.near
        self._is_bold = terms.bold_after == ""
        oracle = self._oracle = script.oracle
        working = {
            path: module
            for path, module in oracle.modules.items()
            if path and not (isinstance(module, nn.Dropout | nn.Identity) or is_rotary(module))
        }
        self._blocks = set(oracle.blocks)
        self._inner = {path for path in working if self._is_inner(path)}
        leaves = {path for path, module in working.items() if next(module.children(), None) is None}
        # The chain from the inputs to the outputs.
        self.units = (self._blocks & working.keys()) | (leaves - self._inner)
        # By the name that a trace would give each.
        self.pairs: dict[str, Paired] = {}
        # Every name that was looked for, in order.
        self.looked_for: list[str] = []
        # The model's tensors that have been looked for, by their ids, and the name under which.
        self._seen: dict[int, tuple[Tensor, str]] = {}
        self._heads: dict[str, Tensor] = {}
        self.block_sizes: list[int] = []
        self.last_near_unit = ""
        # The blocks for which no tensor could be proven.
        self._gaps = 0
        self.logits: Tensor | None = None
        self.is_result_near = False

    def _is_inner(self, path: str) -> bool:
        parts = path.split(".")
        return any(".".join(parts[:count]) in self._blocks for count in range(1, len(parts)))

    def _is_wanted(self, name: str) -> bool:
        return self.terms.wanted is None or name in self.terms.wanted

    def _take(self, name: str, match: Match, reference: Tensor) -> Tensor:
        is_last = match.form is Form.LAST_ROW
        shape = reference[:, -1:].shape if is_last else reference.shape
        self.pairs[name] = Paired(match, tuple(shape))
        self.taken.add(match.pieces)
        port = self._pool.tensor(match).reshape(shape).nan_to_num(0, 0, 0)
        port = torch.cat([reference[:, :-1], port], 1) if is_last else port
        self._seen[id(port)] = port, name
        return port

    def _matches(self, reference: Tensor, is_near: bool) -> Iterator[Match]:
        """The plainest form first."""
        pool, taken, last = self._pool, self.taken, _last_row(reference)
        yield from pool.nearest(reference, taken, is_near=is_near)
        yield from pool.joined(reference, taken, is_near)
        yield from pool.summed(reference, taken, self._near)
        if last is not None:
            yield from (replace(match, form=Form.LAST_ROW) for match in pool.nearest(last, taken, is_near=is_near))

    def _as_in_other_layers(self, reference: Tensor, model: Paired) -> Match | None:
        pool, taken = self._pool, Taken({*self.taken.pieces, *self.terms.kept})
        rows = reference[:, -1:] if model.match.form is Form.LAST_ROW else reference
        is_joined = model.match.form is Form.JOIN
        matches = pool.joined(rows, taken, is_near=False) if is_joined else pool.nearest(rows, taken, SUSPECTS)
        best = min(matches, key=lambda match: match.error, default=None)
        return best and replace(best, form=Form.LAST_ROW if rows is not reference else best.form)

    def _is_akin(self, match: Match, reference: Tensor) -> bool:
        """However wrong a block is, its output still holds its input."""
        port = self._pool.tensor(match).nan_to_num(0, 0, 0).reshape(-1, reference.shape[-1])
        rows = reference[:, -1:] if match.form is Form.LAST_ROW else reference
        return bool(torch.cosine_similarity(port, rows.float().reshape(port.shape)).median() > AKIN)

    def _nearest_block(self, rows: Tensor) -> Match:
        """The values of a block that is wholly wrong do not tell its layout. Those of the other blocks do."""
        matches = self._pool.nearest(rows, self.taken, SUSPECTS)
        if self._is_akin(matches[0], rows):
            return matches[0]

        def layout(match: Match) -> tuple[object, ...]:
            return match.order, self._pool.shapes[match.pieces[0]], match.pieces[0].cutting

        usual = [layout(paired.match) for name, paired in self.pairs.items() if name in self._blocks]
        return next((match for match in matches if layout(match) in usual), matches[0])

    def _best(self, name: str, reference: Tensor, is_bold: bool) -> Match | None:
        near = next((match for match in self._matches(reference, is_near=True) if match.error <= self._near), None)
        if near or not (is_bold or name in self.terms.forced):
            return near
        if not is_bold:
            forced = self._as_in_other_layers(reference, self.terms.forced[name])
            return forced if forced and (name not in self._blocks or self._is_akin(forced, reference)) else None
        later = self.terms.block_sizes[len(self.block_sizes) :]
        claims = {Form.WHOLE: later.count(reference.numel()), Form.LAST_ROW: len(later)}
        for form, rows in ((Form.WHOLE, reference), (Form.LAST_ROW, _last_row(reference))):
            if rows is not None and self._pool.count_free(rows.numel(), self.taken) > claims[form]:
                return replace(self._nearest_block(rows), form=form)
        return min(self._pool.nearest(reference, self.taken, is_near=True), key=lambda one: one.error, default=None)

    def _look_for(self, name: str, reference: Tensor | None, is_bold: bool = False) -> Tensor | None:
        if reference is None or not reference.is_floating_point() or not reference.ndim or id(reference) in self._seen:
            return None
        self._seen[id(reference)] = reference, name
        self.looked_for.append(name)
        match = self._best(name, reference, is_bold) if self._is_wanted(name) and reference.any() else None
        return self._take(name, match, reference) if match else None

    def _proven_input(self, forward: Forward, given: dict[Any, Any], key: Any, count: int) -> Match | None:
        """A tensor from which this module gives another of the dump's, where the model's own does not."""

        def misfit(tensor: Tensor, used: tuple[Piece, ...]) -> float:
            tried = {
                name: snapshot(self.caches, one) if self.caches.is_argument(name, one) else one
                for name, one in given.items()
            }
            tried[key] = tensor.clone()
            with listening(None):
                output = selected(forward(*[tried.pop(at) for at in range(count)], **tried), "output")
            if output is None:
                return torch.inf
            matches = (one for one in self._matches(output, is_near=True) if not set(one.pieces) & set(used))
            error = next((one.error for one in matches if one.error <= self._near), torch.inf)
            # A module that changes little proves nothing by giving a copy of its input.
            return error if output.shape != tensor.shape or 3 * error < row_error(tensor, output) else torch.inf

        reference = given[key]
        suspects = self._pool.nearest(reference, self.taken, SUSPECTS)
        if not suspects or misfit(reference, ()) <= self._near:
            return None
        proven: list[tuple[float, Match]] = []
        for match in suspects:
            # Those that are about as far off may be near-copies of it, of which the right one fits best.
            if proven and match.error > 1.1 * proven[0][1].error + self._near:
                break
            if (error := misfit(self._pool.tensor(match).reshape(reference.shape), match.pieces)) <= self._near:
                proven.append((error, match))
        return min(proven, key=lambda one: one[0])[1] if proven else None

    def _input_of(
        self, name: str, path: str, forward: Forward, given: dict[Any, Any], key: Any, count: int
    ) -> Tensor | None:
        port = self._look_for(f"{name}:input", given[key])
        source = self._seen.get(id(given[key]), (None, ""))[1]
        if port is not None or path not in self.units or not source or source in self.pairs:
            return port
        if not self._is_wanted(source) or self._gaps == self.terms.most_gaps:
            return None
        match = self._proven_input(forward, given, key, count)
        if match is None and source in self._blocks:
            self._gaps += 1
        return self._take(source, match, given[key]) if match else None

    def _give_back_rows(self, block: str, reference: Tensor) -> None:
        """A block may join its modules' rows. A tensor of its size is then its own, and no module's with padding."""

        def is_the_blocks(piece: Piece) -> bool:
            is_of_its_size = self._pool.shapes[Piece(piece.source)].numel() == reference.numel()
            return is_of_its_size and any(cut.is_of_tokens for cut in piece.cuts)

        inner = [name for name in self.pairs if is_within(name.partition(":")[0], block)]
        if wrong := [name for name in inner if any(map(is_the_blocks, self.pairs[name].match.pieces))]:
            self.pairs = {name: one for name, one in self.pairs.items() if name not in wrong}
            self.taken = Taken(
                {*self.terms.taken, *(piece for one in self.pairs.values() for piece in one.match.pieces)}
            )

    def _output_of(self, name: str, path: str, reference: Tensor) -> Tensor | None:
        if path in self._oracle.heads:
            self._heads[name] = reference
            return None
        inner_name = self._seen.get(id(reference), (None, ""))[1]
        if path in self._blocks:
            self.block_sizes.append(reference.numel())
            self._give_back_rows(path, reference)
            # A block may return what its last module gave.
            if inner_name and is_within(inner_name, path) and not inner_name.endswith(":input"):
                self._seen[id(reference)] = reference, name
                if inner_name in self.pairs:
                    self.pairs[name], self.last_near_unit = self.pairs.pop(inner_name), name
                else:
                    del self._seen[id(reference)]
        port = self._look_for(name, reference, self._is_bold and path in self._blocks)
        if path in self.units:
            self.last_near_unit = name if port is not None else self.last_near_unit
            self._is_bold |= name == self.terms.bold_after
        return port

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path, name = call[0], f"{call[0]}#{call[1]}" if call[1] else call[0]
        if path not in self.units and path not in self._inner:
            output = super().compute(call, forward, args, kwargs)
            if not path:
                self._pair_results(output)
                self._pair_cache(self._cache if self._cache is not None else self.caches.returned(output))
            return output
        given = arguments_by_key(args, kwargs)
        key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
        if key is not None and (port := self._input_of(name, path, forward, given, key, len(args))) is not None:
            given[key] = port
        output = super().compute(call, forward, tuple(given.pop(at) for at in range(len(args))), given)
        reference = selected(output, "output")
        port = None if reference is None else self._output_of(name, path, reference)
        return output if port is None else with_selected(output, "output", port)

    def _pair_cache(self, cache: Any) -> None:
        for layer, state, slot in self.caches.all_states(cache):
            if has_token_rows(state):
                self._look_for(state_name(layer, state), slot.get())

    def _nearest_result(self, reference: Tensor, is_logits: bool) -> Match | None:
        """Many ports compute the logits of the last token only."""

        def is_possible(match: Match) -> bool:
            if match.error <= self._near:
                return True
            is_plain = match.form is not Form.SUM and (match.form is not Form.LAST_ROW or is_logits)
            is_cut_at_random = (
                any(piece.cuts for piece in match.pieces) and match.error > WRONG_RESULT and not is_logits
            )
            return is_plain and not is_cut_at_random and not are_probabilities(self._pool.tensor(match))

        def unlikeliness(match: Match) -> tuple[bool, bool, bool, float]:
            is_far = match.error > self._near
            is_made_up = is_far and match.error > WRONG_RESULT and (match.pieces[0].cuts or match.form is Form.JOIN)
            return is_far, bool(is_made_up), match.form is Form.LAST_ROW, match.error

        return min(filter(is_possible, self._matches(reference, is_near=False)), key=unlikeliness, default=None)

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
            elif self._is_wanted(name) and (match := self._nearest_result(reference, is_logits)):
                if match.error <= self._near:
                    self._take(name, match, reference)
                    self.is_result_near |= name == main
                elif name == main:
                    missed = reference, is_logits
        # Chosen after the head has had its own.
        if missed and (match := self._nearest_result(*missed)) and (missed[1] or match.error <= WRONG_RESULT):
            self._take(main, match, missed[0])
        if paired := self.pairs.get("output.logits"):
            self.logits = self._pool.tensor(paired.match).reshape(paired.shape)
        elif "output.logits" in results:
            self.logits = results["output.logits"]
