"""Fits the numbers of a change by L-BFGS, a few runs at a time."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...engine.change import Change
from .objective import Objective


class Fitted(ABC):
    numbers: Tensor

    def __init__(self) -> None:
        # In floors, on what was held out.
        self.left = math.inf
        self.has_settled = False
        self._solver: torch.optim.LBFGS | None = None

    @abstractmethod
    def change(self, numbers: Tensor) -> Change: ...

    @abstractmethod
    def start(self, objective: Objective) -> list[Tensor]:
        """The solver's variables, scaled so that each moves the loss alike."""

    @abstractmethod
    def numbers_of(self, variables: list[Tensor], objective: Objective) -> Tensor: ...

    def fit(self, objective: Objective, runs: int) -> None:
        if self._solver is None:
            start = [variable.requires_grad_() for variable in self.start(objective)]
            self._solver = torch.optim.LBFGS(start, tolerance_change=1e-12, line_search_fn="strong_wolfe")
        settings = self._solver.param_groups[0]
        settings["max_iter"] = settings["max_eval"] = runs
        least, left_before = math.inf, self.left

        def loss() -> Tensor:
            nonlocal least
            numbers = self.numbers_of(settings["params"], objective)
            residual = objective.residual(self.change(numbers))
            value = objective.loss(residual)
            if not (value.isfinite() and value.requires_grad):
                raise FloatingPointError
            for variable, slope in zip(settings["params"], torch.autograd.grad(value, settings["params"]), strict=True):
                variable.grad = slope.nan_to_num(0, 0, 0).contiguous()
            if value < least:
                least, self.numbers, self.left = float(value.detach()), numbers.detach(), objective.left(residual)
            return value.detach()

        try:
            self._solver.step(loss)
        except FloatingPointError:
            self.has_settled = True
        self.has_settled |= self.left > 0.97 * left_before
