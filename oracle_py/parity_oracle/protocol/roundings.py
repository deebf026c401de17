"""`src/plan/roundings.rs` has the same type, and `engine/rounding.py` the arithmetic."""

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase


@dataclass
class Roundings:
    """Where a port rounds, other than by computing in a narrower dtype."""

    # What matrix products round their activations to, by module pattern, the most specific first.
    inputs: list[tuple[str, str | None]] = field(default_factory=list)
    cache: str | None = None
    attention: str | None = None
    weights: str | None = None
    # What attention's queries are quantised to, and the running sums of a matrix product rounded to.
    queries: str | None = None
    sums: str | None = None
    # For `fp8_fixed` in the cache.
    cache_scale: float | None = None

    # How many of a call's last rows the port computed as decode steps.
    decoded_rows: int = 0

    def __post_init__(self) -> None:
        self._found: dict[str, str | None] = {}

    def inputs_of(self, path: str) -> str | None:
        """A rule holds for all that is inside its module."""
        if path not in self._found:
            rules = (name for rule, name in self.inputs if fnmatchcase(path, rule) or fnmatchcase(path, f"{rule}.*"))
            self._found[path] = next(rules, None)
        return self._found[path]

    def toward_zero(self) -> "Roundings":
        """The same formats, with bits cut off in place of rounding to the nearest."""

        def cut(name: str | None) -> str | None:
            return re.sub(r"^(tf32|b?f16)(_inputs)?$", r"\1_rz\2", name) if name else None

        return replace(self, inputs=[(rule, cut(name)) for rule, name in self.inputs], attention=cut(self.attention))

    def behind_a_cache(self) -> list[str | None]:
        """A layer's cache is offered after its output, when the roundings within the layer have been counted."""
        return [self.cache, self.weights, self.sums, *(name for _, name in self.inputs)]
