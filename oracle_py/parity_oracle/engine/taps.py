"""What a pass stops at: a tensor of some module, and how it is shown to the judge."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..protocol.stages import Stage


class View:
    """Shows a tensor as the model holds it."""

    def show(self, reference: Tensor) -> Tensor:
        return reference

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        """The port's tensor as the model would hold it."""
        return port.reshape(reference.shape)

    def masked_rows(self, reference: Tensor) -> Tensor | None:
        """Which rows of the shown tensor are padding."""
        return None


class Rows(View):
    """One row for each token or patch."""

    def show(self, reference: Tensor) -> Tensor:
        return reference.reshape(-1, reference.shape[-1])


@dataclass
class NewCacheRows(View):
    """One row for each token that this step cached, with the heads side by side."""

    count: int

    def show(self, reference: Tensor) -> Tensor:
        return reference[0, :, -self.count :].transpose(0, 1).flatten(1)

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        new = port.reshape(self.count, reference.shape[1], -1).transpose(0, 1)[None]
        return torch.cat([reference[:, :, : -self.count], new], dim=2)


@dataclass(frozen=True)
class Tap:
    stage: Stage
    module: str
    # "output", "input", an index or field of the output, or "argument.NAME".
    select: str = "output"
    call: int = 0
    view: View = field(default_factory=View)
    # Positions and rotary tables are judged but never taken from the port.
    substitute: bool = True
    # The plans and tables that the oracle keeps its own of, so that a wrong one is inherited here.
    depends: tuple[Stage, ...] = ()
    # Set where every port computes the stage in this dtype, whatever its own.
    dtype: torch.dtype | None = None

    @property
    def is_before_call(self) -> bool:
        return self.select == "input" or self.select.startswith("argument.")


@dataclass
class Step:
    """One forward call."""

    inputs: dict[str, Any]
    # Calls the model on the inputs. It may fill `carried`, which the next step gets.
    call: Callable[[dict[str, Any]], Any]
    taps: list[Tap] = field(default_factory=list)
    # By layer. `select` names one of the layer's states, such as "keys".
    cache_taps: dict[int, list[Tap]] = field(default_factory=dict)
    # Stages that the model does not compute, each with its tensor.
    before: list[tuple[Tap, Tensor]] = field(default_factory=list)
    after: list[tuple[Tap, Tensor]] = field(default_factory=list)
    carried: dict[str, Any] = field(default_factory=dict)
    # What `call` makes of the last step's cache before the model gets it.
    cache_from: Callable[[Any], Any] = lambda left: left
    # Whether sliding layers must hold every token.
    keeps_history: bool = False
    # Set where it does not start from what the step before has left.
    starts_from: dict[str, Any] | None = None


def _first_key(value: Any) -> Any:
    keys = value.keys() if isinstance(value, dict) else range(len(value))
    return next((key for key in keys if isinstance(value[key], Tensor | tuple | list | dict)), None)


def _key(value: Any, select: str) -> Any:
    if select == "output":
        return _first_key(value)
    if select.isdigit():
        keys = list(value.keys() if isinstance(value, dict) else range(len(value)))
        return keys[int(select)] if int(select) < len(keys) else None
    return select if isinstance(value, dict) and select in value else None


def selected(value: Any, select: str) -> Tensor | None:
    """The tensor that `select` names within a module's output."""
    if isinstance(value, Tensor):
        return value if select in ("output", "0") else None
    key = _key(value, select) if isinstance(value, tuple | list | dict) else None
    return None if key is None else selected(value[key], "output")


def with_selected(value: Any, select: str, tensor: Tensor) -> Any:
    """A copy of `value` with that tensor swapped."""
    if isinstance(value, Tensor):
        return tensor
    key = _key(value, select)
    swapped = with_selected(value[key], "output", tensor)
    if isinstance(value, dict):
        return type(value)(**{**value, key: swapped})
    items = [*value[:key], swapped, *value[key + 1 :]]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def results_of(output: Any) -> dict[str, Tensor]:
    """The floats that a model returns, by the field that a trace names after `output.`."""
    if isinstance(output, dict):
        members = {str(name): value for name, value in output.items()}
    else:
        count = len(output) if isinstance(output, tuple | list) else 1
        members = {str(at): selected(output, str(at)) for at in range(count)}
    return {name: value for name, value in members.items() if isinstance(value, Tensor) and value.is_floating_point()}
