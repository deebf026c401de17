"""Hypotheses about an engine that mixes up its requests: their pages, slots, prefixes and drafts."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.change import Change
from ...engine.precision import Precision, computing_in
from ...engine.replay import offered, replay
from ...engine.structure import is_within
from ...evidence.other_caches import LastRow, Misread, OtherCache, other_caches, sketch
from ...protocol.stages import KEYS_AND_VALUES, has_token_rows
from ...scripts.flat.script import FlatScript, Piece
from ..context import Source, StageContext
from ..hypothesis import Hypothesis
from .attention import PLACES, argument
from .masks import Sight

# The plainest mix-ups are tried with this many of the latest caches. The others are first ranked by a cheap estimate.
TRIED_OUTRIGHT = 8
ROUNDS, RUNS_PER_ROUND, PROPOSED = 6, 6, 3
USUAL_PAGE = 16
# Misreads that leave at most this many times the error of the best are proposed with it.
ALIKE = 1.05
NOTHING = range(0)


def _positions(span: range) -> str:
    return f"position {span.start}" if len(span) == 1 else f"positions {span.start} to {span[-1]}"


@dataclass
class _Engine:
    context: StageContext
    script: FlatScript
    others: list[OtherCache]

    def __post_init__(self) -> None:
        self.piece: Piece = self.script.pieces[self.context.step]
        self.request, step = self.piece.segment.request, self.piece.segment.step
        self._live = {piece.segment.request for piece in self.script.pieces if piece.segment.step >= step}
        self.sources = [other for other in self.others if not other.is_outgrown]

    def has_ended(self, other: OtherCache) -> bool:
        return other.piece.segment.request not in self._live

    def holds_drafts(self, other: OtherCache) -> bool:
        segment = other.piece.segment
        return segment.request == self.request and segment.start < self.piece.start < other.piece.end

    def states(self, other: OtherCache, module: Any) -> list[Tensor]:
        slots = self.context.backend.caches.states_of(other.cache, module.layer_idx)
        return [slots[name].get() for name in KEYS_AND_VALUES]

    def reading(self, lacks: range, takes: list[tuple[OtherCache, range]], is_shifted: bool = False) -> Change:
        """With `is_shifted` the added keys come last, and the causal mask counts back from the very last."""

        def taken(module: Any, own: Tensor, kind: int) -> Tensor:
            parts = [own[:, :, :0]]
            for other, span in takes:
                held = self.states(other, module)[kind][:, :, span.start : span.stop].to(own.dtype)
                parts.append(nn.functional.pad(held, (0, 0, 0, len(span) - held.shape[2])))
            return torch.cat(parts, 2)

        def attend(real: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
            args, count = [module, query, key, value, *rest], sum(len(span) for _, span in takes)
            # A sliding layer may be given only its last keys.
            places = torch.arange(self.piece.end - key.shape[2], self.piece.end)
            is_lacking = (places >= lacks.start) & (places < lacks.stop)
            for kind, own in enumerate((key, value)):
                added = taken(module, own, kind)
                if count == len(lacks):
                    args[2 + kind] = own.index_copy(
                        2, is_lacking.nonzero()[:, 0], added[:, :, places[is_lacking] - lacks.start]
                    )
                else:
                    args[2 + kind] = torch.cat([own, added], 2)
            if count == len(lacks):
                return real(*args, **kwargs)
            sees = Sight(argument(tuple(args), kwargs, "attention_mask"), query, key).sees & ~is_lacking
            sees = nn.functional.pad(sees, (0, count), value=True)
            sees = Sight(None, query, args[2]).behind >= 0 if is_shifted else sees
            mask = torch.where(sees, 0.0, torch.finfo(torch.float32).min).to(query.dtype)[(None,) * (4 - sees.ndim)]
            if len(args) > PLACES["attention_mask"]:
                args[PLACES["attention_mask"]] = mask
                return real(*args, **kwargs)
            return real(*args, **kwargs | {"attention_mask": mask})

        return Change(functions={"attention": attend}, patched=list(self.context.attentions))

    def _named(self, misread: Misread) -> tuple[str, str]:
        other, lacks, takes = self.sources[misread.source], misread.lacks, misread.takes
        reader, owner, has_ended = f"request {self.request}", other.piece.segment.request, self.has_ended(other)
        if self.holds_drafts(other) and takes.start >= self.piece.start:
            how = "in place of its new ones" if lacks else "although they were taken back"
            return "drafts-not-dropped", f"{reader} attends to its rejected drafts of {_positions(takes)}, {how}"
        whose = f"what request {owner} {'left' if has_ended else 'cached'} for {_positions(takes)}"
        whose = "keys and values that are zero" if takes.start >= other.piece.end else whose
        if not lacks and takes.start:
            count = f"{len(takes)} {'key' if len(takes) == 1 else 'keys'}"
            return "keys-beyond-end", f"{reader} attends to {count} beyond its end: {whose}"
        if not lacks:
            return "stale-slot" if has_ended else "requests-not-isolated", f"{reader} also attends to {whose}"
        name = "stale-page" if has_ended or owner == self.request else "other-request-cache"
        own = "" if lacks == takes else f" {_positions(lacks)}"
        return name, f"in place of its own{own}, {reader} attends to {whose}"

    def hypotheses(self, misread: Misread) -> Iterator[Hypothesis]:
        (name, detail), takes = self._named(misread), [(self.sources[misread.source], misread.takes)]
        yield Hypothesis(name, detail, self.reading(misread.lacks, takes))
        if not misread.lacks and self.piece.end - self.piece.start > 1:
            detail += ". Its causal mask is shifted by as many"
            yield Hypothesis(name, detail, self.reading(NOTHING, takes, is_shifted=True))

    def plainest(self) -> Iterator[Hypothesis]:
        piece, past, reader = self.piece, range(self.piece.start), f"request {self.request}"
        in_order = sorted(range(len(self.sources)), key=lambda source: not self.holds_drafts(self.sources[source]))
        for source in in_order[:TRIED_OUTRIGHT]:
            other = self.sources[source]
            wholes = [range(other.piece.end), range(other.piece.segment.start)]
            misreads = [(past, past), *((lacks, whole) for lacks in (past, NOTHING) for whole in wholes)]
            if self.holds_drafts(other):
                overlap = range(piece.start, min(piece.end, other.piece.end))
                misreads = [(NOTHING, range(piece.start, other.piece.end)), (overlap, overlap)]
            for lacks, takes in dict.fromkeys(misreads):
                yield from self.hypotheses(Misread(lacks, source, takes)) if takes else ()
        base = piece.segment.base
        if base and piece.start == piece.segment.start and (base.request != self.request or not base.rows):
            detail = f"{reader} does not see its prefix of {len(past)} tokens, or has none and too high positions"
            yield Hypothesis("prefix-missing", detail, self.reading(past, []))
        first = piece.segment.rows[0]
        in_step = [
            one for one in self.sources if one.piece.segment.step == piece.segment.step and one.piece.segment.rows
        ]
        earlier = [one for one in in_step if one.piece.segment.rows[0] < first]
        for which, others in {"the requests before it": earlier, "the other requests": in_step}.items():
            for what, is_whole in {"rows": False, "whole caches": True}.items() if len(others) > 1 else ():
                spans = [(one, range(0 if is_whole else one.piece.segment.start, one.piece.end)) for one in others]
                detail = f"{reader} also attends to the {what} of {which} in its step"
                yield Hypothesis("requests-not-isolated", detail, self.reading(NOTHING, spans))

    def _projection(self, path: str, width: int, stage_width: int) -> Tensor | None:
        """The matrix that takes attention's output to the residual stream."""
        inside = [self.context.modules[one] for one in self.context.span if is_within(one, path) and one != path]
        with computing_in(Precision(torch.float32)):
            for module in reversed(inside):
                if isinstance(weight := getattr(module, "weight", None), Tensor) and weight.ndim == 2:
                    matrix = weight.float().T if isinstance(module, nn.Linear) else weight.float()
                    return matrix if matrix.shape == (width, stage_width) else None
        return None

    def ranked(self) -> Iterator[Hypothesis]:
        """A block's error lies mostly along attention's, so each round runs the misreads along what is left."""
        context, truth = self.context, offered(self.context.session.offers["truth"])
        ((path, call),) = context.attentions.items()
        module, query, key, value = call.args[:4]
        projection = self._projection(path, query.shape[1] * value.shape[-1], truth.shape[-1])
        if projection is None or context.port.numel() != truth.numel():
            return
        scale = argument(call.args, call.kwargs, "scaling") or query.shape[-1] ** -0.5
        sees = Sight(argument(call.args, call.kwargs, "attention_mask"), query, key).sees.flatten(0, -2)[-1]
        sources = [[state[0].float() for state in self.states(other, module)] for other in self.sources]
        behind = self.piece.end - key.shape[2]
        own = [nn.functional.pad(state[0].float(), (0, 0, behind, 0)) for state in (key, value)]
        sees = nn.functional.pad(sees, (behind, 0))
        row = LastRow(query[0, :, -1].float() * scale, own, sees, sources, self.piece.start)
        shorten, port = sketch(truth.shape[-1]), context.port.reshape(truth.shape).float()
        changes, errors = row.changes(projection @ shorten), dict[int, Tensor]()
        error, entry, best = port - truth.float(), context.watcher.entry(), None
        for _ in range(ROUNDS):
            steps = changes if best is None else changes - changes[best]
            wanted = error.flatten(0, -2)[-1:] @ shorten
            # A norm after attention, as Gemma has, leaves only the direction to go by.
            by_angle, by_distance = torch.cosine_similarity(steps, wanted, eps=1e-20), -(steps - wanted).norm(dim=1)
            of_pages = by_angle.masked_fill(row.page_sizes < USUAL_PAGE, -1)
            for at in {at for scores in (by_angle, by_distance, of_pages) for at in _highest(scores, [*errors])}:
                variants = [one.change for one in self.hypotheses(row.misread(at))]
                changed = [replay(context.session, change, is_truth=True, entry=entry) for change in variants]
                errors[at] = min((port - one.float() for one in changed), key=_size)
            if best == (best := min(errors, key=lambda at: _size(errors[at]))):
                break
            error = errors[best]
        # A key of little weight changes nothing, so many ranges fit alike. Whole pages are the likeliest of those.
        near = [at for at in errors if _size(errors[at]) <= ALIKE * _size(error)]
        near.sort(key=lambda at: (-int(row.page_sizes[at]), len(row.misread(at).takes), _size(errors[at])))
        for at in dict.fromkeys([*near[:PROPOSED], min(near, key=lambda at: _size(errors[at]))]):
            is_odd = bool(row.page_sizes[at] < row.page_sizes[near[0]])
            yield from (replace(one, is_odd=is_odd) for one in self.hypotheses(row.misread(at)))

    def _with_states(self, other: OtherCache, layers: dict[str, int], names: set[str]) -> Change:
        caches = self.context.backend.caches

        def run(layer: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            cache = next(filter(caches.is_cache, (*args, *kwargs.values())))
            own = {name: slot.get() for name, slot in caches.states_of(cache, layer).items()}
            # The layer also knows whether it has a state at all.
            cache.layers[layer] = copy.deepcopy(other.cache.layers[layer])
            for name, slot in caches.states_of(cache, layer).items():
                state = slot.get() if name in names else own.get(name, torch.zeros_like(slot.get()))
                slot.set(state.to(own[name].dtype) if name in own else state)
            return forward(*args, **kwargs)

        # A first call's cache is made by the model, so the whole of that must run again.
        whole = {"": lambda forward, *args, **kwargs: forward(*args, **kwargs)}
        return Change(whole | {block: partial(run, layer) for block, layer in layers.items()})

    def recurrent_states(self) -> Iterator[Hypothesis]:
        context, layers = self.context, dict[str, int]()
        for other in self.others[: 4 * TRIED_OUTRIGHT]:
            names: set[str] = set()
            for at, block in enumerate(self.script.oracle.blocks):
                held = context.backend.caches.states_of(other.cache, at) if block in context.span else {}
                if held and not any(map(has_token_rows, held)):
                    layers[block], names = at, names | held.keys()
            owner, end = other.piece.segment.request, other.piece.end
            for chosen in dict.fromkeys([tuple(sorted(names)), *((name,) for name in sorted(names))]) if names else ():
                states = f"the {' and '.join(f'`{name}`' for name in chosen)} that"
                name, source = "other-request-state", f"request {owner} had after position {end - 1}"
                if self.holds_drafts(other):
                    name, source = "drafts-not-dropped", f"its rejected drafts left, after position {end - 1}"
                elif not self.piece.start and (self.has_ended(other) or owner == self.request):
                    name, source = "stale-slot", f"request {owner} left in the slot"
                detail = f"request {self.request} starts from {states} {source}"
                yield Hypothesis(name, detail, self._with_states(other, dict(layers), set(chosen)))


def _highest(scores: Tensor, tried: list[int]) -> Iterator[int]:
    """Equal ones are the same keys by another way, such as a shared prefix, so one stands for all."""
    for value in scores[scores.isfinite() & ~torch.isin(scores, scores[tried])].unique()[-RUNS_PER_ROUND:]:
        yield int((scores == value).nonzero()[0])


def _size(error: Tensor) -> float:
    return float(error.norm().nan_to_num(torch.inf))


def between_requests(context: StageContext) -> Iterator[Hypothesis]:
    script = context.script
    if not isinstance(script, FlatScript) or context.backend.caches.argument is None:
        return
    others = [other for other in other_caches(context.session, script) if other.cache is not None]
    engine = _Engine(context, script, others)
    yield from engine.recurrent_states()
    layers = [getattr(context.modules[path], "layer_idx", None) for path in context.attentions]
    states_of = context.backend.caches.states_of
    if others and layers and all(layer is not None and "keys" in states_of(others[0].cache, layer) for layer in layers):
        yield from engine.plainest()
        yield from engine.ranked() if len(layers) == 1 else ()


HYPOTHESES: list[Source] = [between_requests]
