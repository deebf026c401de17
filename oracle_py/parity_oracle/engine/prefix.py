"""What a block has computed when it reaches its first activation. A test of the activation need not repeat that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .activations import is_activation
from .change import Change


def _versions(output: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


@dataclass
class Ended:
    path: str
    output: Any
    versions: list[int]


class Prefix:
    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        # In order. A call that ends takes the place of those within it.
        self._ended: list[Ended] = []
        self._is_complete = False

    def follow(self, path: str, run: Callable[[], Any]) -> Any:
        self._is_complete |= is_activation(self._modules[path])
        earlier, output = len(self._ended), run()
        if not self._is_complete:
            self._ended[earlier:] = [Ended(path, output, _versions(output))]
        return output

    def unchanged_by(self, change: Change) -> list[Ended]:
        """The calls whose results still hold. A model may have written into one since."""
        is_later = all(is_activation(self._modules[path]) for path in change.modules)
        if not (self._is_complete and change.modules and is_later) or change.patches or change.functions:
            return []
        return self._ended if all(_versions(call.output) == call.versions for call in self._ended) else []
