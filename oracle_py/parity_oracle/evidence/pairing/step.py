"""Pairs the tensors of one forward call, by as many walks as that takes."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ...engine.states import snapshot
from ...scripts.base import CallScript
from ..alignment.planning import BAD_ARGUMENTS
from .pool import Pool
from .walk import Paired, Terms, Walk, role_of

# A port that rounds more than its dtype says, as one with an FP8 cache does, is within one of these errors.
LOOSER = (0.025, 0.12)


@dataclass
class Walked:
    walk: Walk
    carried: dict[str, Any]

    @property
    def pairs(self) -> dict[str, Paired]:
        return self.walk.pairs

    @property
    def far(self) -> list[str]:
        return [name for name, paired in self.pairs.items() if paired.match.error > self.walk.terms.near]

    @property
    def near_count(self) -> int:
        return len(self.pairs) - len(self.far)

    @property
    def is_whole(self) -> bool:
        return self.walk.is_result_near and not self.far

    @property
    def score(self) -> tuple[int, float]:
        return self.near_count, -sum(paired.match.error for paired in self.pairs.values())


@dataclass
class StepPairer:
    script: CallScript
    index: int
    carried: dict[str, Any]
    pool: Pool

    def walk(self, terms: Terms) -> Walked:
        walk = Walk(self.script, self.pool, terms)
        start = {**self.carried, "cache": snapshot(self.script.backend.caches, self.carried.get("cache"))}
        return Walked(walk, walk.run_step(self.index, start) or {})

    def past_faults(self, terms: Terms) -> Walked | None:
        """None if the model does not run on the call's inputs."""
        try:
            walked = self.walk(terms)
            # After a fault in the last block, or in every one, no later module can prove which tensor is a block's.
            is_lost = not walked.walk.is_result_near and walked.near_count
            bold = replace(terms, bold_after=walked.walk.last_near_unit, block_sizes=tuple(walked.walk.block_sizes))
            return self.walk(bold) if is_lost else walked
        except (*BAD_ARGUMENTS, AssertionError):
            return None

    def loosened(self, walked: Walked) -> Walked:
        """Many blocks that are all a little off are less precise, and not each wrong in its own way."""
        terms = replace(walked.walk.terms, bold_after=None)
        is_lost = not walked.walk.is_result_near or len(set(walked.far) & walked.walk.units) > 1
        for near in (near for near in LOOSER if near > terms.near and is_lost):
            looser = self.past_faults(replace(terms, near=near))
            has_one_fault_at_most = looser and looser.walk.is_result_near and len(looser.far) <= 1
            if looser and has_one_fault_at_most and len(looser.pairs) > len(walked.pairs):
                return looser
        return walked

    def with_inner_suspects(self, walked: Walked, models: dict[str, Paired]) -> Walked:
        """A faulty module's tensor matches nothing. It is the first that its block lacks of those that others have.

        `models` are the pairs of an earlier step. A cache needs no failing block for this, since nothing may read it.
        """
        names, far = walked.walk.looked_for, walked.far
        by_role = {role_of(name): paired for name, paired in (models | walked.pairs).items() if name not in far}
        have, could = Counter(map(role_of, walked.pairs)), Counter(map(role_of, names))
        usual = {role for role in by_role if 2 * have[role] >= could[role] - 1} | set(map(role_of, models))
        lacking = [name for name in names if name not in walked.pairs and role_of(name) in usual]
        end = min((names.index(name) for name in far if name in names), default=len(names) if far else 0)
        units = [at for at, name in enumerate(names[:end]) if name in walked.walk.units and name in walked.pairs]
        inner = [name for name in names[max(units, default=0) : end] if name in lacking]
        # No later module can speak for a block whose output the model does not use.
        unread = [name for name in lacking if name in self.script.oracle.blocks and walked.is_whole]
        unread = [name for name in unread if have[role_of(name)] == could[role_of(name)] - 1]
        chosen = [*inner[:1], *unread, *(name for name in lacking if name.startswith("kv."))]
        if not chosen:
            return walked
        kept = frozenset(
            piece
            for name, one in walked.pairs.items()
            if name not in far or name in walked.walk.units
            for piece in one.match.pieces
        )
        forced = {name: by_role[role_of(name)] for name in chosen}
        again = self.walk(replace(walked.walk.terms, forced=forced, kept=kept))
        is_no_worse = (
            again.near_count >= walked.near_count and walked.pairs.keys() & walked.walk.units <= again.pairs.keys()
        )
        return again if is_no_worse else walked

    def rival(self, walked: Walked) -> Walked | None:
        """A second chain through every block, made of the tensors that are left, that is wrong where this is right."""
        blocks = [name for name in walked.pairs if name in self.script.oracle.blocks]
        terms = walked.walk.terms
        taken = frozenset(walked.walk.taken.pieces)
        sizes = Counter(walked.pairs[name].shape for name in blocks)
        has_enough = all(
            self.pool.count_free(math.prod(shape), walked.walk.taken) >= count for shape, count in sizes.items()
        )
        if not walked.is_whole or not blocks or not has_enough:
            return None
        # A chain with two gaps is no rival, whatever follows them.
        rest = replace(terms, taken=taken, wanted=frozenset(walked.pairs), bold_after=None, most_gaps=2)
        other = self.past_faults(rest)
        last = [name for name in walked.pairs if not name.startswith("kv.")][-1]
        if not other or not {*blocks, last} <= other.pairs.keys():
            return None
        # Junk is far from the model at every block. Another port is near it at all but the faulty one.
        return other if len(set(other.far) & set(blocks)) == 1 and other.near_count else None
