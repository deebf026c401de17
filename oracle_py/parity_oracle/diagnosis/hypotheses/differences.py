"""How a port's inputs differ from the processor's: its ids, its positions and its pixels.

These are plain functions of tensors, so they need no run of the model.
"""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# More differences than this between two prompts have no one cause.
MOST_EDITS = 3
SHOWN_TOKENS = 8


@dataclass
class Difference:
    name: str
    # Completes "Cause: ...".
    detail: str


def _spelt(ids: list[int], tokenizer: Any) -> str:
    shown, more = ids[:SHOWN_TOKENS], f" and {len(ids) - SHOWN_TOKENS} more" if len(ids) > SHOWN_TOKENS else ""
    if tokenizer is None or not all(0 <= token < len(tokenizer) for token in shown):
        return f"ids {shown}{more}"
    return f"{tokenizer.decode(shown)!r}{more}"


def _markers(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder} if tokenizer else set()


def _runs(ids: list[int]) -> tuple[list[int], list[int]]:
    """Each run of one id, as that id and the run's length."""
    tokens, lengths = torch.tensor(ids, dtype=torch.long).unique_consecutive(return_counts=True)
    return tokens.tolist(), lengths.tolist()


def _other_run_lengths(port: list[int], expected: list[int], tokenizer: Any) -> Difference | None:
    (tokens, lengths), (expected_tokens, expected_lengths) = _runs(port), _runs(expected)
    if tokens != expected_tokens:
        return None
    changed = [at for at in range(len(tokens)) if lengths[at] != expected_lengths[at]]
    if len({tokens[at] for at in changed}) != 1:
        return None
    token, has, wants = tokens[changed[0]], lengths[changed[0]], expected_lengths[changed[0]]
    is_bos = token == tokenizer.bos_token_id if tokenizer else True
    if changed == [0] and (has, wants) == (2, 1) and is_bos:
        return Difference("bos-twice", f"the prompt starts with BOS twice ({_spelt([token], tokenizer)})")
    detail = f"{_spelt([token], tokenizer)} stands {has} times in a row; the reference has it {wants} times"
    is_placeholder = wants > 1 and (tokenizer is None or token in _markers(tokenizer))
    return Difference("placeholder-count" if is_placeholder else "prompt-text", detail)


def _other_placeholder_count(port: list[int], expected: list[int], tokenizer: Any) -> Difference | None:
    """Where whole runs of placeholders are missing or extra, as those of a split picture's tiles."""
    longest, token = max(zip(*reversed(_runs(expected)), strict=True), default=(0, 0))
    is_placeholder = longest > 1 and (tokenizer is None or token in _markers(tokenizer))
    has, wants = port.count(token), expected.count(token)
    if (
        not is_placeholder
        or has == wants
        or [one for one in port if one != token] != [one for one in expected if one != token]
    ):
        return None
    return Difference(
        "placeholder-count", f"the prompt has {has} of {_spelt([token], tokenizer)}; the reference has {wants}"
    )


def describe_ids(port: Tensor, expected: Tensor, tokenizer: Any = None) -> Difference | None:
    """The difference as text, for the first row that has one. `None` if the two have too little in common."""
    rows = zip(torch.atleast_2d(port).tolist(), torch.atleast_2d(expected).tolist(), strict=False)
    has, wants = next(((has, wants) for has, wants in rows if has != wants), ([], []))
    if has == wants:
        return None
    if repeated := _other_run_lengths(has, wants, tokenizer) or _other_placeholder_count(has, wants, tokenizer):
        return repeated
    if tokenizer is not None and [tokenizer.bos_token_id, *has] == wants:
        return Difference("bos-missing", f"the prompt does not start with BOS ({_spelt(wants[:1], tokenizer)})")

    edits = [edit for edit in difflib.SequenceMatcher(None, wants, has).get_opcodes() if edit[0] != "equal"]
    missing = [token for _, start, end, _, _ in edits for token in wants[start:end]]
    extra = [token for _, _, _, start, end in edits for token in has[start:end]]
    if not extra and set(missing) <= _markers(tokenizer):
        return Difference("markers-missing", f"markers are missing from the prompt: {_spelt(missing, tokenizer)}")
    is_known = tokenizer is not None and all(0 <= token < len(tokenizer) for token in has)
    if is_known and tokenizer.decode(has) == tokenizer.decode(wants):
        detail = f"the text is the same, but {_spelt(missing, tokenizer)} is split into other tokens"
        return Difference("tokenisation", detail)
    if len(edits) > MOST_EDITS or len(missing) == len(wants):
        return None
    sentences = []
    for kind, start, end, port_start, port_end in edits:
        lost, found = _spelt(wants[start:end], tokenizer), _spelt(has[port_start:port_end], tokenizer)
        words = {"delete": f"lacks {lost}", "insert": f"has an extra {found}", "replace": f"has {found} for {lost}"}
        sentences.append(f"{words[kind]} at token {port_start}")
    return Difference("prompt-text", f"the prompt {', and '.join(sentences)}")


def _position_differences(port: Tensor, expected: Tensor) -> Iterator[Difference]:
    """Both are `[axes and rows, tokens]`."""
    gap, counting = port - expected, torch.arange(port.shape[-1])
    shift, start = int(gap[0, 0]), int(expected[0, 0])
    if start > 0 and shift == -start:
        yield Difference("position-restarted", f"positions start again at 0; the reference goes on from {start}")
    if (gap == shift).all():
        yield Difference("position-shifted", f"every position is {abs(shift)} too {'high' if shift > 0 else 'low'}")
    is_plain, should_be_plain = ((side - side[0, 0] == counting).all() for side in (port, expected))
    if is_plain and not (expected == expected[0]).all():
        yield Difference("position-routing", "positions count one by one; the reference's differ by axis or by row")
    # On M-RoPE's time axis a picture stands still.
    if should_be_plain and (not (port == port[0]).all() or int((port[0].diff() == 0).sum()) > 1):
        yield Difference("position-routing", "positions are M-RoPE's; the reference counts one by one")
    if len(port) >= 3 and torch.equal(port, torch.cat([expected[:-2], expected[-2:].flip(0)])):
        yield Difference("position-axes", "the positions' height and width are swapped")
    first = int(gap.any(0).int().argmax())
    if (gap[:, first:] == gap[0, first]).all():
        shift = int(gap[0, first])
        detail = f"from token {first} on, every position is {abs(shift)} too {'high' if shift > 0 else 'low'}"
        yield Difference("position-shifted", detail)
    has, wants = port[:, first].tolist(), expected[:, first].tolist()
    yield Difference("position-ids", f"positions first differ at token {first}: {has}, where the reference has {wants}")


def describe_positions(port: Tensor, expected: Tensor) -> Difference | None:
    """Either may have M-RoPE's axes in front. `None` if they are equal, or are for different numbers of tokens."""
    port, expected = (side.long().reshape(-1, side.shape[-1]) for side in (port, expected))
    if port.shape[-1] != expected.shape[-1] or (len(port) != len(expected) and min(len(port), len(expected)) > 1):
        return None
    port, expected = torch.broadcast_tensors(port, expected)
    return None if torch.equal(port, expected) else next(_position_differences(port, expected))
