"""Measures errors in units of a stage's rounding, and the share of one that lies along a fault.

Let `e` be the port less the truth, and `d` the truth under a hypothesis less the truth. Rounding is
unrelated to `d`, so the share `<e, d> / <d, d>` is near 0 without that fault and near 1 with it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..protocol.limits import NoiseModel
from ..protocol.shares import Share


def dot(one: Tensor, other: Tensor) -> float:
    return float(torch.dot(one.flatten(), other.flatten()))


class NoiseMetric:
    """Divides each element by its rounding noise, which is taken as a row's level times a channel's."""

    def __init__(self, port: Tensor, truth: Tensor, baseline: Tensor, dtype: torch.dtype, model: NoiseModel) -> None:
        self.port, self._model = port, model
        # Integers, and a tensor of another size, are only ever equal or not.
        self.is_exact = not truth.is_floating_point() or port.numel() != truth.numel()
        self.roundoff = torch.finfo(dtype).eps / 2
        self.is_f32 = dtype.itemsize > 2
        self._whole_width = max(1, truth.shape[-1]) if truth.ndim and not self.is_exact else 1
        self._stride = 1 if self.is_exact else max(1, math.ceil(truth.numel() / model.most_elements))
        self._scale, self.noise = torch.ones(()), 1.0
        if self.is_exact:
            return
        error = self.between(baseline, truth).nan_to_num_(0, 0, 0)
        squared, self._width = error.square(), error.shape[1]
        rounding = (self._rows(truth) * self.roundoff).float().square_().div_(8).nan_to_num_(0, 0, 0)
        level = torch.maximum(squared.mean(1, keepdim=True), rounding.mean(1, keepdim=True))
        is_real = level > 0
        self.real_rows = max(1, int(is_real.sum()))
        doubt = model.doubting_rows
        channels = (squared.div_(level.clamp(min=1e-37)).sum(0) + doubt) / (self.real_rows + doubt)
        # Where the truth is all zeros, so is an honest port. The noisiest row's level is then used.
        level = torch.where(is_real, level, level.max().clamp(min=1e-30))
        self._scale = rounding.addcmul_(level, channels).rsqrt_()
        self.baseline_error = error.mul_(self._scale)
        # The norm of an honest error.
        self.noise = max(float(self.baseline_error.norm()), model.least_noise * math.sqrt(self.real_rows * self._width))

    @property
    def element_noise(self) -> float:
        """The size of an honest error in one weighed element."""
        return self.noise / math.sqrt(self.real_rows * self._width)

    def kept_rows(self, count: int) -> Tensor:
        """Which of the stage's rows are measured."""
        return torch.arange(0, count, self._stride)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, self._whole_width)[:: self._stride]

    def weighed(self, tensor: Tensor) -> Tensor:
        return self._rows(tensor).float() * self._scale

    def between(self, one: Tensor, other: Tensor) -> Tensor:
        """`one - other`, weighed, as `[rows, width]`."""
        dtype = torch.float64 if self.is_exact or torch.float64 in (one.dtype, other.dtype) else torch.float32
        one, other = self._rows(one).to(dtype), self._rows(other).to(dtype)
        difference = one - other
        # Both sides may mask with an infinity.
        if not difference.sum().isfinite():
            difference.masked_fill_(one == other, 0)
        return difference.float().mul_(self._scale)

    def floors(self, difference: Tensor) -> float:
        size = float(difference.norm()) / self.noise
        return size if math.isfinite(size) else math.inf

    def distance(self, tensor: Tensor) -> float:
        """From the port, in floors."""
        return self.floors(self.between(self.port, tensor)) if tensor.numel() == self.port.numel() else math.inf

    def least_variance(self, energy: float, concentration: float) -> float:
        """Of an honest error's product with a direction. `concentration` sums the squares of its rows' energies."""
        row_noise, model = self.noise**2 / self.real_rows, self._model
        in_few_rows = model.chance_cosine**2 * min(1.0, model.few_rows * concentration / energy**2)
        return energy * row_noise * max(in_few_rows, 1 / self._width)

    def share(self, error: Tensor, direction: Tensor, habits: Sequence[Tensor] = (), row_scatter: float = 0) -> Share:
        """All are weighed. Each of `habits` is one standard deviation of something that an honest port may do.

        `row_scatter` is how far the share of a single honest row may stray.
        """
        probe, rest, habit = direction, error, 0.0
        if habits:
            # Only the part of the fault that no habit can mimic counts as evidence.
            basis = torch.stack([one.flatten() for one in habits]).double()
            plain = self.share(error, direction)
            looseness = max(1.0, plain.variance / plain.energy) if plain.energy > 0 else 1.0
            gram = basis @ basis.T + looseness * torch.eye(len(basis), dtype=torch.float64)

            def without_habits(tensor: Tensor) -> Tensor:
                mimicked = torch.linalg.solve(gram, basis @ tensor.flatten().double()) @ basis
                return tensor - mimicked.reshape(tensor.shape).float()

            probe = without_habits(direction)
            habit = float((basis @ probe.flatten().double()).norm())
        along, energy = dot(error, probe), dot(direction, probe)
        if not (energy > 0 and math.isfinite(energy + along)):
            return Share()
        rest = torch.add(error, direction, alpha=-along / energy)
        products = (without_habits(rest) if habits else rest).mul_(probe)
        # In units of f32's rounding, a wide row's energy squared is beyond f32's range.
        by_row = probe.square().sum(1).double()
        total, concentration = float(by_row.sum()), dot(by_row, by_row)
        scatters = [float(products.sum(axis).double().square().sum()) for axis in (0, 1)]
        variance = max(*scatters, self.least_variance(total, concentration)) + row_scatter**2 * concentration
        return Share(along, dot(self.baseline_error, probe), energy, variance, habit)


class OutputMetric(NoiseMetric):
    """For the end of many blocks, where each row is evidence and its channels' noise has few sources.

    So it keeps every row and thins out the channels. It centres each row, since most noise moves all logits alike.
    """

    def _rows(self, tensor: Tensor) -> Tensor:
        stride = max(1, self._whole_width // self._model.enough_channels)
        rows = tensor.reshape(-1, self._whole_width)[:, ::stride].float().nan_to_num(0, 0, 0)
        return rows - rows.mean(1, keepdim=True)
