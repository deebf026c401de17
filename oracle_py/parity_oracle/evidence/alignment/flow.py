"""Follows data through one forward call, to learn whose output reaches which tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# These read only the shape or the dtype of their other arguments, or of all of them.
FIRST_ARGUMENT_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
NO_ARGUMENT = {f"{kind}_like" for kind in ("zeros", "ones", "empty", "full")} | {
    f"new_{kind}" for kind in ("zeros", "ones", "empty", "full")
}
_MARK, _WRITTEN = "_parity_mark", "_parity_written"


@dataclass(frozen=True)
class Mark:
    """Two sets, as bits."""

    # Every module call and input that the tensor comes from.
    sources: int = 0
    # The traced tensors that it comes from with no other in between.
    stages: int = 0

    def __or__(self, other: "Mark") -> "Mark":
        return Mark(self.sources | other.sources, self.stages | other.stages)


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class Flow(TorchFunctionMode):
    """While it is active, each result has the marks of what it was computed from. It sees no other flow's marks."""

    def _read(self, tensor: Tensor, attribute: str) -> Mark:
        key, mark = vars(tensor).get(attribute, (None, None))
        return mark if key is self else Mark()

    def mark_of(self, tensor: Tensor) -> Mark:
        base = tensor._base
        return self._read(tensor, _MARK) | self._read(tensor if base is None else base, _WRITTEN)

    def set_mark(self, tensor: Tensor, mark: Mark) -> None:
        vars(tensor)[_MARK] = (self, mark)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Flow":
        """A cache is copied with its tensors' marks."""
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        writes &= bool(args) and isinstance(args[0], Tensor) and (result is None or result is args[0])
        if name in NO_ARGUMENT or not (writes or isinstance(result, Tensor | tuple | list)):
            return result
        mark = Mark()
        for tensor in tensors_in(args[:1] if name in FIRST_ARGUMENT_ONLY else (args, kwargs)):
            mark |= self.mark_of(tensor)
        if writes:
            # A write into a view reaches every other view of the same memory.
            base = args[0] if args[0]._base is None else args[0]._base
            vars(base)[_WRITTEN] = (self, mark)
        elif mark != Mark() and func != Tensor._base.__get__:  # type: ignore[union-attr]
            for tensor in tensors_in(result):
                self.set_mark(tensor, mark)
        return result
