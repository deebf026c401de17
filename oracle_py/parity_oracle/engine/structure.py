"""Finds a model's parts by what they hold and do, and never by their names."""

import inspect

from torch import nn

# Functions that pick a table's rows by comparing floats.
_COMPARING = {"bucketize", "searchsorted"}


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def _repeats(module: nn.Module) -> bool:
    """A sequence of blocks of one kind, as timm has them, is a list of layers. Most sequences are one MLP."""
    members = list(module.children()) if isinstance(module, nn.Sequential) else []
    return len(members) > 1 and len({type(one) for one in members}) == 1 and bool(list(members[0].children()))


def members_of_lists(modules: dict[str, nn.Module], lists: tuple[type[nn.Module], ...]) -> list[str]:
    """Of every list, however deep."""
    holders = [(path, module) for path, module in modules.items() if isinstance(module, lists) or _repeats(module)]
    return [f"{path}.{name}".lstrip(".") for path, module in holders for name, _ in module.named_children()]


def outermost(paths: list[str]) -> list[str]:
    listed = set(paths)

    def is_within_another(path: str) -> bool:
        parts = path.split(".")
        return any(".".join(parts[:length]) in listed for length in range(1, len(parts)))

    return [path for path in dict.fromkeys(paths) if not is_within_another(path)]


def heads(modules: dict[str, nn.Module], output_embeddings: list[nn.Module], blocks: list[str]) -> set[str]:
    """The modules that give logits: each output embedding, and what holds it without holding any block."""
    found = set()
    for path in (path for path, module in modules.items() if any(module is head for head in output_embeddings)):
        while path and not any(is_within(block, path) for block in blocks):
            found.add(path)
            path = path.rpartition(".")[0]
    return found


def _compares_floats(kind: type[nn.Module]) -> bool:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and not _COMPARING.isdisjoint(code.co_names)


def picks_rows_by_floats(module: nn.Module) -> bool:
    """As a tower does that finds a patch's row of its position table from the patch's place in the picture."""
    return _compares_floats(type(module)) and any(isinstance(child, nn.Embedding) for child in module.children())
