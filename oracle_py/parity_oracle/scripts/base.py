"""What every script is: forward calls, made by one driver. A family and a trace differ in their taps."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from torch import Tensor

from ..engine.instrument import InstrumentedModel
from ..engine.passes import Pass
from ..engine.taps import Step
from ..protocol.request import Request
from .calls import Call
from .driver import Driver


class CallScript(ABC):
    exact_modules = frozenset[str]()
    driver: Driver

    def __init__(self, oracle: InstrumentedModel, request: Request | None) -> None:
        self.oracle, self.backend, self.request = oracle, oracle.backend, request

    def add_decode_step(self, ids: Tensor, **switches: Tensor) -> None:
        """`ids` is `[batch, 1]`."""
        self.driver.add(Call({f"{self.backend.token_prefix}input_ids": ids, **switches}))

    def prepare(self, run: Pass) -> dict[str, Any]:
        return {}

    def step(self, index: int, carried: dict[str, Any], is_truth: bool) -> Step | None:
        if index >= len(self.driver.calls):
            return None
        encoded = {"features": dict(carried.get("features", {})), "encoded": carried.get("encoded")}
        call = partial(self.driver.call, index, carried.get("cache"), encoded)
        step = Step(self.arguments(index) | carried.get("arguments", {}), call, carried=encoded)
        step.cache_from = partial(self.driver.cache_for, index)
        self.add_taps(step, index, is_truth)
        return step

    def arguments(self, index: int) -> dict[str, Any]:
        return self.driver.arguments(index, {}, from_ids=False)

    @abstractmethod
    def add_taps(self, step: Step, index: int, is_truth: bool) -> None: ...
