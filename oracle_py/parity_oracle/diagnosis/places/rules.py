"""The simplest rule that separates wrong channels, or wrong rows, from right ones.

Each member has a benefit: the evidence that it is wrong, which is negative for one that is right.
A rule scores its members' benefits, less a price for each bit that it takes to state.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..hypothesis import TILES
from .labels import RowLabels

PRICE_OF_A_BIT = 4.0
# A fault may also recur with each lane of the narrowest vector.
PERIODS = (4, *TILES)
SHARDS = (2, 3, 4, 8)
SPELT_MEMBERS = 8
MOST_PAGES = 16
# Fewer ids than this may all be high, or all low, by chance.
FEWEST_IDS = 4
ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


@dataclass(eq=False)
class Rule:
    # None where every member is in.
    words: str | None
    members: Tensor
    bits: float = 0.0
    # A list says nothing of a member that was too faint to tell.
    is_a_list: bool = False


def everything(count: int) -> Rule:
    return Rule(None, torch.ones(count, dtype=torch.bool))


def _best_first(rules: list[Rule], benefits: Tensor) -> list[Rule]:
    proper = [rule for rule in rules if rule.members.any() and not rule.members.all()]
    rules = [everything(len(benefits)), *proper]
    return sorted(rules, key=lambda rule: PRICE_OF_A_BIT * rule.bits - float(benefits[rule.members].sum()))


def listed(noun: str, members: list[int]) -> str:
    if len(members) == 1:
        return f"{noun} {members[0]}"
    if len(members) > SPELT_MEMBERS:
        return f"{len(members)} {noun}s ({', '.join(map(str, members[:SPELT_MEMBERS]))} and more)"
    return f"{noun}s {', '.join(map(str, members[:-1]))} and {members[-1]}"


def _spanning(noun: str, start: int, stop: int) -> str:
    return f"{noun} {start}" if stop == start + 1 else f"{noun}s {start} to {stop - 1}"


def _indexes(mask: Tensor) -> list[int]:
    indexes: list[int] = mask.nonzero().flatten().tolist()
    return indexes


def _folded(benefits: Tensor, keys: Tensor) -> Tensor:
    return benefits.new_zeros(int(keys.max()) + 1).index_add_(0, keys, benefits)


def _bits_of_a_set(chosen: Tensor) -> float:
    fewer = min(int(chosen.sum()), int((~chosen).sum()))
    return 1 + min(len(chosen), fewer * math.log2(len(chosen)))


def _ranges(benefits: Tensor) -> Iterator[tuple[int, int, float]]:
    """The best start, end and middle with each spacing of their edges. Round edges are cheaper to state."""
    count = len(benefits)
    totals = torch.cat([benefits.new_zeros(1), benefits.cumsum(0)])
    for spacing in {1, *PERIODS, *(count // parts for parts in SHARDS if count % parts == 0)}:
        if not 0 < spacing < count:
            continue
        edges = torch.tensor([*range(0, count, spacing), count])
        sums, bits = totals[edges], 2 + math.log2(len(edges) - 1)
        yield 0, int(edges[1:][sums[1:].argmax()]), bits
        yield int(edges[sums[:-1].argmin()]), count, bits
        lowest, starts = sums[:-1].cummin(0)
        stop = int((sums[1:] - lowest).argmax())
        yield int(edges[starts[stop]]), int(edges[stop + 1]), bits if starts[stop] == stop else 2 * bits


def _periodic(benefits: Tensor, places: Tensor, periods: set[int]) -> Iterator[tuple[int, int, int, float]]:
    """A period, a range within it, and their bits."""
    for period in sorted(periods):
        if 1 < period <= int(places.max()):
            yield from ((period, *found[:2], 3 + found[2]) for found in _ranges(_folded(benefits, places % period)))


def _between(places: Tensor, start: int, stop: int) -> Tensor:
    return (places >= start) & (places < stop)


def _as_tiles(start: int, stop: int, count: int, tile: str) -> str:
    """What a kernel's author would know the range as. It follows the range."""
    size = stop - start
    if stop == count and (width := next((one for one in TILES if one > size and start % one == 0), None)):
        return f", the tail of a {width}-wide {tile}"
    if count % size == 0 and start % size == 0 and count // size in SHARDS and size > 16:
        return f", the {ORDINALS[start // size]} of {count // size} equal shards"
    return f", one {size}-wide {tile}" if size in TILES and start % size == 0 else ""


def _channel_range(start: int, stop: int, count: int, noun: str) -> str:
    span, tiles = _spanning(noun, start, stop), _as_tiles(start, stop, count, "tile") if noun == "channel" else ""
    if stop - start > 1 and (start == 0 or stop == count):
        return f"the {'last' if start else 'first'} {stop - start} of {count} {noun}s ({start} to {stop - 1}{tiles})"
    return f"{span} ({tiles[2:]})" if tiles else span


def _head_rule(benefits: Tensor, width: int, noun: str) -> Rule:
    chosen = benefits.reshape(-1, width).sum(1) > 0
    heads = _indexes(chosen)
    words = listed(noun, heads or [0])
    if len(heads) == 1:
        words += f" ({_spanning('channel', heads[0] * width, (heads[0] + 1) * width)})"
    return Rule(words, chosen.repeat_interleave(width), _bits_of_a_set(chosen) - 1)


def for_channels(benefits: Tensor, noun: str = "channel", head: tuple[int, str] | None = None) -> Rule:
    """`head` is the width of one, and what it is called."""
    count, places = len(benefits), torch.arange(len(benefits))
    rules = [_head_rule(benefits, *head)] if head and head[0] < count else []
    for start, stop, bits in _ranges(benefits):
        rules.append(Rule(_channel_range(start, stop, count, noun), _between(places, start, stop), bits))
    for period, start, stop, bits in _periodic(benefits, places, {2, *PERIODS, *(head[:1] if head else ())}):
        within = f"each {head[1]}" if head and period == head[0] else f"each tile of {period}"
        words = (
            f"the {('even', 'odd')[start]} {noun}s" if period == 2 else f"{_spanning(noun, start, stop)} of {within}"
        )
        rules.append(Rule(words, _between(places % period, start, stop), bits))
    chosen = benefits > PRICE_OF_A_BIT * math.log2(count)
    rules.append(Rule(listed(noun, _indexes(chosen) or [0]), chosen, 2 + _bits_of_a_set(chosen), is_a_list=True))
    # Neighbouring experts have nothing in common.
    return _best_first(rules if noun == "channel" else rules[-1:], benefits)[0]


def of_members(members: Tensor, noun: str, head: tuple[int, str] | None) -> Rule:
    """The words for just these channels."""
    return for_channels((2.0 * members - 1) * len(members) * PRICE_OF_A_BIT, noun, head)


def _sequences(chosen: Tensor) -> str:
    members, count = _indexes(chosen), len(chosen)
    if len(members) == 1:
        ordinal = f"the {ORDINALS[members[0]]} sequence" if members[0] < len(ORDINALS) else "one sequence"
        return f"{ordinal} of the batch (index {members[0]} of {count})"
    if members in (list(range(1, count)), list(range(count - 1))):
        return f"every sequence of the batch but the {'first' if members[0] else 'last'}"
    return f"{listed('sequence', members or [0])} of the batch"


def _position_rules(benefits: Tensor, labels: RowLabels) -> Iterator[Rule]:
    places, unit = labels.position, labels.unit
    first, count = int(places[labels.is_real].min()), int(places.max()) + 1
    for start, stop, bits in _ranges(_folded(benefits, places)):
        tiles = _as_tiles(start, stop, count, "tile or page") if start % 8 == 0 else ""
        remark = f" ({tiles[2:]})" if tiles and "shards" not in tiles else ""
        if stop == count and start + 1 < count:
            words = f"every {unit} but the first" if start == first + 1 else f"the rows from {unit} {start} on{remark}"
        else:
            words = _spanning(unit, max(start, first), stop) + remark
        yield Rule(words, _between(places, start, stop), bits)
    for period, start, stop, bits in _periodic(benefits, places, {2, *PERIODS}):
        edge = f" (the {'last' if start else 'first'} of each tile or page)" if stop - start == 1 else ""
        words = f"{_spanning(unit, start, stop)} modulo {period}{edge if start in (0, period - 1) else ''}"
        yield Rule(words, _between(places % period, start, stop), bits)
    chosen = _folded(benefits, places) > PRICE_OF_A_BIT
    yield Rule(listed(unit, _indexes(chosen) or [0]), chosen[places], 2 + _bits_of_a_set(chosen), is_a_list=True)


def _batch_rules(benefits: Tensor, labels: RowLabels) -> Iterator[Rule]:
    whole = _folded(benefits, labels.sequence) > 0
    yield Rule(_sequences(whole), whole[labels.sequence], _bits_of_a_set(whole) - 1)
    touched = _folded((benefits > PRICE_OF_A_BIT).to(benefits.dtype), labels.sequence) > 0
    inside = touched[labels.sequence]
    for rule in _position_rules(benefits * inside, labels) if not touched.all() else ():
        words, bits = f"{rule.words} of {_sequences(touched)}", rule.bits + _bits_of_a_set(touched)
        yield Rule(words, rule.members & inside, bits, rule.is_a_list)
    lengths = _folded(labels.is_real.long(), labels.sequence)
    if len(lengths.unique()) > 1:
        padded = (lengths < lengths.max())[labels.sequence]
        yield Rule(f"the sequences that have padding: {_sequences(lengths < lengths.max())}", padded, 0.5)
    places = torch.arange(len(labels))
    for start, stop, bits in _ranges(benefits):
        words = f"{_spanning('row', start, stop)} of the flattened batch{_as_tiles(start, stop, len(labels), 'tile')}"
        yield Rule(words, _between(places, start, stop), bits + 4)
    chosen = benefits > PRICE_OF_A_BIT
    words = f"{listed('row', _indexes(chosen) or [0])} of the flattened batch"
    yield Rule(words, chosen, 4 + _bits_of_a_set(chosen), is_a_list=True)


def _expert_rules(benefits: Tensor, picks: Tensor) -> Iterator[Rule]:
    went_to = torch.zeros(len(picks), int(picks.max()) + 1, dtype=torch.bool).scatter_(1, picks, True)
    members, experts = torch.zeros(len(picks), dtype=torch.bool), list[int]()
    while len(experts) < SPELT_MEMBERS:
        gains = (benefits * ~members) @ went_to.to(benefits.dtype)
        if gains.max() <= 0:
            return
        experts.append(int(gains.argmax()))
        members = members | went_to[:, experts[-1]]
        words = f"the rows that went to {listed('expert', sorted(experts))}".replace(" and ", " or ")
        yield Rule(words, members, 1 + len(experts) * math.log2(went_to.shape[1]))


def _id_rules(benefits: Tensor, ids: Tensor) -> Iterator[Rule]:
    """A vocabulary may be sharded, or indexed in too few bits."""
    known, places = ids.unique(return_inverse=True)
    if len(known) < 2 * FEWEST_IDS:
        return
    below, bits = _folded(benefits, places).cumsum(0)[:-1], 6 + math.log2(len(known))
    for at, is_high in ((int(below.argmin()), True), (int(below.argmax()), False)):
        low, high = known[at : at + 2].tolist()
        words = (
            f"of {high} or more, and none of {low} or less"
            if is_high
            else f"of {low} or less, and none of {high} or more"
        )
        if (len(known) - 1 - at if is_high else at + 1) >= FEWEST_IDS:
            yield Rule(f"the tokens with an id {words}", (ids >= high) == is_high, bits)


def _page(number: int, size: int, labels: RowLabels) -> Rule:
    start, stop = number * size, min((number + 1) * size, int(labels.position.max()) + 1)
    words = f"{_spanning(labels.unit, start, stop)} (page {number}, at {size} tokens to a page)"
    return Rule(words, labels.position // size == number)


def pages_from(position: int, labels: RowLabels) -> dict[int, Rule]:
    """By size, those that begin there."""
    sizes = (size for size in TILES if position % size == 0 and size <= labels.position.max())
    return {size: _page(position // size, size, labels) for size in sizes}


def every_page(labels: RowLabels) -> list[Rule]:
    """Of each size that makes only a few."""
    counts = {size: int(labels.position.max()) // size + 1 for size in TILES}
    return [_page(at, size, labels) for size, count in counts.items() if 1 < count <= MOST_PAGES for at in range(count)]


def pages(benefits: Tensor, labels: RowLabels) -> list[Rule]:
    """The best first. A few queries show little of most keys, so no one rule for those is sure."""
    rules = []
    for size in TILES[:3]:
        gains = _folded(benefits, labels.position // size)
        rules += [_page(number, size, labels) for number in gains.topk(min(2, len(gains))).indices.tolist()]
    return [rule for rule in _best_first(rules, benefits) if rule.words]


def for_rows(benefits: Tensor, labels: RowLabels) -> Rule:
    benefits = benefits * labels.is_real
    rules = list(_position_rules(benefits, labels))
    rules += _batch_rules(benefits, labels) if labels.sequences > 1 else ()
    rules += _expert_rules(benefits, labels.experts) if labels.experts is not None else ()
    rules += _id_rules(benefits, labels.ids) if labels.ids is not None else ()
    return _best_first([rule for rule in rules if not rule.members[labels.is_real].all()], benefits)[0]
