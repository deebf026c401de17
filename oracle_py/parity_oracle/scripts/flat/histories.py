"""Finds what each segment goes on from: its request's earlier rows, or another's after a prefix-cache hit."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ...protocol.errors import InputError
from .steps import FlatStep, Segment


@dataclass(eq=False)
class _Prefix:
    """A sequence of ids that has been computed."""

    length: int = 0
    # The segment whose last row of it an engine would have kept.
    holder: Segment | None = None
    longer: dict[int, "_Prefix"] = field(default_factory=dict)


@dataclass
class Witness:
    """What the trace's values say, where its inputs leave a doubt."""

    # Which of these lists of ids comes before the segment.
    nearest_prefix: Callable[[Segment, list[list[int]]], int]
    # The likeliest token after that position of the segment, if the trace has its logits.
    likeliest: Callable[[Segment, int], int | None]


class Histories:
    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        # In an order in which each comes after its base. Those with no rows are prefixes that the trace lacks.
        self.segments: list[Segment] = []
        self.guessed_prefixes: list[Segment] = []
        self.rows_taken_back = 0
        self._latest: dict[int, Segment] = {}
        self._root = _Prefix()
        self._of_length: defaultdict[int, list[_Prefix]] = defaultdict(list)
        self._prefixes: dict[Segment, list[_Prefix]] = {}

    def add(self, step: FlatStep) -> None:
        def hit_length(segment: Segment) -> int:
            return segment.start if segment.prefix_ids or segment.request not in self._latest else 0

        # A request can hit the rows that another computes in the same step.
        for segment in sorted(step.segments, key=hit_length):
            self._join(segment, self._base(segment))
            self._latest[segment.request] = segment

    def _base(self, segment: Segment) -> Segment | None:
        """Puts `start` right where no history can explain it. The positions are then a breach."""
        before = self._latest.get(segment.request)
        if segment.prefix_ids is not None:
            segment.start = len(segment.prefix_ids)
            return self._stated_base(segment, segment.prefix_ids)
        if before is None:
            segment.start = max(segment.start, 0)
            return self._guessed_base(segment, self._of_length[segment.start]) if segment.start else None
        if segment.start > before.end and (longer := self._going_on(before, segment.start)):
            return self._guessed_base(segment, longer)
        if not 0 <= segment.start <= before.end or self._follows_its_last_row(segment, before):
            segment.start = before.end
        self.rows_taken_back += before.end - segment.start
        return before.holder_of(segment.start - 1) if segment.start else None

    def _follows_its_last_row(self, segment: Segment, before: Segment) -> bool:
        """Whether its token was chosen at the end of `before`, although its position says that rows were taken back."""
        start, token, likeliest = segment.start, segment.ids[0], self._witness.likeliest
        if start == before.end or before.ids_before(start + 1)[-1] == token:
            return False
        chosen_there = likeliest(before.holder_of(start - 1), start - 1) if start else None
        # A sampler may have drawn any token at a row with logits, but only a draft is ever rejected.
        is_draft = chosen_there is not None and start > before.start
        is_new_prompt = not start and len(segment.ids) > 1
        return not (is_draft or is_new_prompt or chosen_there == token) and likeliest(before, before.end - 1) == token

    def _going_on(self, before: Segment, length: int) -> list[_Prefix]:
        prefixes = [self._prefixes[before][-1]]
        while prefixes and prefixes[0].length < length:
            prefixes = [longer for prefix in prefixes for longer in prefix.longer.values()]
        return prefixes

    def _stated_base(self, segment: Segment, ids: list[int]) -> Segment | None:
        known = self._root
        while known.length < len(ids) and ids[known.length] in known.longer:
            known = known.longer[ids[known.length]]
        if known.length == len(ids):
            return known.holder
        unrecorded = Segment(segment.step, segment.request, [], ids[known.length :], known.length)
        self._join(unrecorded, known.holder)
        return unrecorded

    def _guessed_base(self, segment: Segment, prefixes: list[_Prefix]) -> Segment:
        holders = [prefix.holder for prefix in prefixes if prefix.holder]
        if not holders:
            raise InputError(
                f"request {segment.request} begins at position {segment.start}, and no request of the trace has that "
                f"many tokens before it. If they were cached, give their ids as `input.prefix_ids.{segment.request}`. "
                "Otherwise the port's positions are wrong."
            )
        self.guessed_prefixes.append(segment)
        if len(holders) == 1:
            return holders[0]
        return holders[self._witness.nearest_prefix(segment, [holder.ids_before(segment.start) for holder in holders])]

    def _join(self, segment: Segment, base: Segment | None) -> None:
        prefix, segment.base = self._root, base
        if base:
            base.cuts.add(segment.start)
            segment.borrows = base.borrows or base.request != segment.request
            prefix = self._prefixes[base][segment.start - base.start - 1]
        self._prefixes[segment] = []
        for token in segment.ids:
            if token not in prefix.longer:
                prefix.longer[token] = _Prefix(prefix.length + 1)
                self._of_length[prefix.length + 1].append(prefix.longer[token])
            prefix = prefix.longer[token]
            # An engine keeps its first copy. If a later request had no hit on that, it was evicted.
            if prefix.holder is None or (not segment.borrows and prefix.holder.step < segment.step):
                prefix.holder = segment
            self._prefixes[segment].append(prefix)
        self.segments.append(segment)
