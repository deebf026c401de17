"""Shares among a server's listed logprobs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...protocol.limits import NoiseModel
from ...protocol.shares import Share
from ...scripts.served.script import ServedScript
from ..shares import NoiseMetric


class LogprobMetric(NoiseMetric):
    """All of a row's logprobs have the error of its normaliser, so that counts once and not for each of them."""

    def __init__(
        self, script: ServedScript, truth: Tensor, baseline: Tensor, dtype: torch.dtype, model: NoiseModel
    ) -> None:
        self._is_listed, self._counts = script.is_listed, script.is_listed.sum(1, keepdim=True).clamp(min=1)
        super().__init__(script.port, truth, baseline, dtype, model)
        # A row's few values give its level only roughly, so it is drawn towards the median row's.
        levels = self._rows(baseline.double() - truth.double()).square().sum(1, keepdim=True) / self._counts
        least = (torch.finfo(torch.float32).eps / 2) ** 2 * truth.square().sum(1, keepdim=True) / self._counts
        is_real = script.is_listed.any(1)
        levels = torch.maximum((levels + levels[is_real].median()) / 2, least)
        self._scale = levels.clamp(min=1e-30).rsqrt().float()
        self.baseline_error, self.real_rows = self.between(baseline, truth), max(1, int(is_real.sum()))
        least_noise = model.least_noise * math.sqrt(int(script.is_listed.sum()))
        self.noise = max(float(self.baseline_error.norm()), least_noise)
        transcripts, positions = script.places()
        # Rows of one answer share their context, and rows from one token share much of their rounding.
        self._groups = [transcripts, script.tokens()[transcripts, positions].unique(return_inverse=True)[1]]

    def _rows(self, tensor: Tensor) -> Tensor:
        rows = tensor.reshape(self._is_listed.shape) * self._is_listed
        mean = rows.sum(1, keepdim=True) / self._counts
        return (rows - mean * (1 - self._counts.to(rows.dtype).rsqrt())) * self._is_listed

    def between(self, one: Tensor, other: Tensor) -> Tensor:
        return self._rows(one.double() - other.double()).float() * self._scale

    def narrow_to(self, floors: float) -> None:
        """For a server whose own noise is known to be no more than this part of the baseline's."""
        if floors < 1:
            self._scale = self._scale / floors

    def share(self, error: Tensor, direction: Tensor, habits: Sequence[Tensor] = (), row_scatter: float = 0) -> Share:
        share = super().share(error, direction, habits, row_scatter)
        by_row = ((error - share.value * direction) * direction).sum(1).double()
        scatters = [torch.zeros_like(by_row).index_add_(0, groups, by_row).square().sum() for groups in self._groups]
        return replace(share, variance=max(share.variance, *map(float, scatters))) if share.energy > 0 else share
