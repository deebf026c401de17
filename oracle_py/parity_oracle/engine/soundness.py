"""Checks that a module can give a noise floor at all. A user's own may not."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..protocol.errors import InputError
from .instrument import Forward
from .passes import Pass, Script
from .precision import Precision, truth_for


class _Outputs(Pass):
    """Keeps what the first step's tapped modules give, and the model itself, in the order that they end."""

    def __init__(self, script: Script, precision: Precision) -> None:
        super().__init__(script, precision, lambda _: None, is_truth=precision.port is not None)
        self.outputs: list[tuple[str, Tensor]] = []
        self.run_step(0, script.prepare(self))

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().compute(call, forward, args, kwargs)
        if not call[0] or call in self._taps:
            title = f"`{call[0]}`" if call[0] else "its result"
            self.outputs += [(title, leaf.clone()) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        return output


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _outputs(script: Script, precision: Precision, remedy: str) -> list[tuple[str, Tensor]]:
    try:
        return _Outputs(script, precision).outputs
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        said = " ".join(str(error).split())[:300]
        raise InputError(f"the reference does not run in {_name(precision.dtype)} ({said}). {remedy}") from error


def refuse_unsound(script: Script, dtype: torch.dtype) -> None:
    """`dtype` is the port's."""
    by_tolerance = "or save both sides' tensors and judge them by a tolerance with `parity compare`."
    in_own_dtype = f"The noise floor is its error in that dtype, so make it follow its input's dtype, {by_tolerance}"
    first, again = (_outputs(script, Precision(dtype), in_own_dtype) for _ in range(2))
    for (title, one), (_, other) in zip(first, again, strict=False):
        if one.shape != other.shape or not torch.equal(one.nan_to_num(), other.nan_to_num()):
            raise InputError(
                f"the reference is not deterministic: {title} differs between two runs on one input. Make its noise an "
                "argument of `forward`, or switch off what draws random numbers or keeps a state."
            )
    truth = truth_for(dtype)
    in_higher = f"The truth is computed in that dtype, so make it follow its input's dtype, {by_tolerance}"
    for title, output in _outputs(script, truth, in_higher):
        if output.is_floating_point() and output.dtype.itemsize < truth.dtype.itemsize:
            raise InputError(
                f"the reference gives {title} in {_name(output.dtype)} when run in {_name(truth.dtype)}. {in_higher}"
            )
