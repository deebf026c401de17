"""How much of an error lies along a fault. `evidence/shares.py` measures it."""

import math
from dataclasses import astuple, dataclass, replace


@dataclass
class Share:
    """Sums, so that the evidence of several stages adds up."""

    along: float = 0.0
    baseline_along: float = 0.0
    energy: float = 0.0
    variance: float = 0.0
    # What an honest port's own habits could add to `along`. It is the same in every stage, so it never averages out.
    habit: float = 0.0

    def __add__(self, other: "Share") -> "Share":
        return Share(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def stretched(self, factor: float) -> "Share":
        """For a fault `factor` times as large."""
        square = factor * factor
        along, baseline_along = self.along * factor, self.baseline_along * factor
        return Share(along, baseline_along, self.energy * square, self.variance * square, self.habit * abs(factor))

    @property
    def beyond_the_baseline(self) -> "Share":
        """Rounding has a bias of its own, as where GELU's result rounds back to its input. The baseline has it too."""
        return replace(self, along=self.along - self.baseline_along, baseline_along=0.0)

    @property
    def value(self) -> float:
        return self.along / self.energy if self.energy > 0 else 0.0

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance + self.habit**2) / self.energy if self.energy > 0 else math.inf

    @property
    def explained(self) -> float:
        """By how much the fault lowers the squared error."""
        return 2 * self.along - self.energy
