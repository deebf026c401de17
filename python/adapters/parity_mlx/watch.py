"""Records the calls that mlx-vlm makes, and changes none of them. MLX has no forward hooks."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import wraps
from typing import Any
from unittest.mock import patch


@dataclass(frozen=True)
class Call:
    # By parameter name, without `self`.
    arguments: dict[str, Any]
    result: Any

    @property
    def input(self) -> Any:
        return next(iter(self.arguments.values()))


def _recording(function: Callable[..., Any], calls: list[Call]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        calls.append(Call({name: value for name, value in arguments.items() if name != "self"}, result))
        return result

    return recorded


class Watch(ExitStack):
    """Each method returns a list that fills with calls until the `with` block ends."""

    def calls(self, target: Any, method: str = "__call__") -> list[Call]:
        """Python looks `__call__` up on the class, so this one object gets a subclass of its own."""
        calls: list[Call] = []
        own = type(target)
        watched = type(own.__name__, (own,), {method: _recording(getattr(own, method), calls)})
        object.__setattr__(target, "__class__", watched)
        self.callback(object.__setattr__, target, "__class__", own)
        return calls

    def function(self, module: Any, name: str) -> list[Call]:
        calls: list[Call] = []
        self.enter_context(patch.object(module, name, _recording(getattr(module, name), calls)))
        return calls
