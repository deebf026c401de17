"""Chooses among a model's modules by their paths."""

import string
from collections import Counter
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase
from typing import Any


def numbered_by_name(named: dict[str, Any]) -> set[str]:
    """Modules such as `block1` and `block2`: of one class, with members of their own that are not a list."""
    parents = {path.rpartition(".")[0] for path in named if not path.rpartition(".")[2].isdigit()}
    kinds = {path: (path.rstrip(string.digits), type(named[path])) for path in parents & named.keys()}
    counts = Counter(kinds.values())
    return {path for path, kind in kinds.items() if counts[kind] > 1}


def blocks_among(paths: Iterable[str], others: Container[str] = ()) -> list[str]:
    """The outermost among `others` and the members of lists of modules."""
    members = [path for path in paths if path.rpartition(".")[2].isdigit() or path in others]
    return [path for path in members if not any(path.startswith(f"{other}.") for other in members)]


def matching(pattern: str, paths: Iterable[str], remedy: str) -> list[str]:
    found = [path for path in paths if path.count(".") == pattern.count(".") and path and fnmatchcase(path, pattern)]
    if not found:
        raise ValueError(f"`{pattern}` matches no module. {remedy}")
    return found
