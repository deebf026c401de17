"""What a replay may do otherwise than the pass that it repeats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# Stands in for a call: it gets the real callable first, then the arguments.
Around = Callable[..., Any]


@dataclass
class Change:
    """One way in which a port may differ from the reference."""

    # By module path. Earlier stages are the port's, so only the failing one feels any change.
    modules: dict[str, Around] = field(default_factory=dict)
    # "attention" or "rotation".
    functions: dict[str, Around] = field(default_factory=dict)
    # Context managers to hold during the run, each made anew.
    patches: list[Callable[[], Any]] = field(default_factory=list)
    # Applied to the stage's tensor at the end.
    output: Callable[[Tensor], Tensor] | None = None
    # The modules that `patches` affect, if that is known. A change within one block needs only that block run.
    patched: Sequence[str] | None = None
    # A module whose output is read in place of the stage's own.
    read_from: str | None = None

    def together_with(self, other: "Change") -> "Change":
        is_placed = all(side.patched is not None or not side.patches for side in (self, other))
        first, second = self.output, other.output
        return Change(
            _nested(self.modules, other.modules),
            _nested(self.functions, other.functions),
            [*self.patches, *other.patches],
            (lambda tensor: second(first(tensor))) if first and second else first or second,
            [*(self.patched or ()), *(other.patched or ())] if is_placed else None,
            self.read_from or other.read_from,
        )


def _nested(inner: dict[str, Around], outer: dict[str, Around]) -> dict[str, Around]:
    def both(name: str) -> Around:
        def call(real: Any, *args: Any, **kwargs: Any) -> Any:
            return outer[name](lambda *args, **kwargs: inner[name](real, *args, **kwargs), *args, **kwargs)

        return call

    return inner | outer | {name: both(name) for name in inner.keys() & outer.keys()}
