from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

LISTS = (nn.ModuleList, nn.Sequential)


@dataclass
class Planted:
    title: str
    # A pattern that a right cause's name and detail match. With None, no sentence of parity's could be right.
    right_cause: str | None
    # One that a `where` matches if it is true of the fault, though it does not name it.
    true_place: str | None = None


# Changes a port in place, and says what it did.
Plant = Callable[[Any], Planted]


def last_block(port: Any) -> Any:
    """Of the last list of layers: the decoder's, where there are several."""
    lists = [(path, module) for path, module in port.named_modules() if isinstance(module, LISTS)]
    outermost = [module for path, module in lists if not any(path.startswith(f"{other}.") for other, _ in lists)]
    return max(reversed(outermost), key=lambda layers: sum(weight.numel() for weight in layers.parameters()))[-1]
