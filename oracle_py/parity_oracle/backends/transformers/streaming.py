"""Makes `from_pretrained` leave the weights in their files, so that a model may be larger than memory.

A weight that the model takes as it is stored stays mapped, in its stored dtype. One that transformers
would build, as it fuses experts, is built each time that it is read, and only the part that is read.
"""

import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...protocol.errors import InputError
from ..deferred import SLICE_ELEMENTS, DeferredWeight

# These only move elements, so they can be tried on shapes alone and repeated later.
REARRANGING = {"MergeModulelist", "Concatenate", "Transpose", "Chunk", "Split", "Interleave", "PermuteForRope"}

Sources = dict[str, list[Tensor]]


def _leave_mapped(pool: Any, stored: Any, device: Any = None, dtype: Any = None, **_: Any) -> Callable[[], Tensor]:
    def read() -> Tensor:
        tensor = stored[...]
        is_plain_float = tensor.is_floating_point() and tensor.dtype.itemsize > 1
        return tensor if dtype is None or (is_plain_float and dtype.is_floating_point) else tensor.to(dtype)

    return read


class _Recipe:
    """How transformers builds some parameters from the checkpoint's tensors."""

    def __init__(self, converter: Any, convert: Callable[[], dict[str, Any]], sources: Sources) -> None:
        self._converter, self._convert, self.sources = converter, convert, sources
        first, *later = converter.operations
        self._stacks_experts = (
            type(first).__name__ == "MergeModulelist"
            and first.dim == 0
            and all(type(step).__name__ == "Concatenate" and step.dim > 0 for step in later)
        )

    def build(self, sources: Sources) -> dict[str, Tensor]:
        self._converter.collected_tensors = defaultdict(list, {name: list(held) for name, held in sources.items()})
        return {name: built[0] if isinstance(built, list) else built for name, built in self._convert().items()}

    def part(self, name: str, start: int, stop: int) -> Tensor:
        if self._stacks_experts:
            return self.build({source: held[start:stop] for source, held in self.sources.items()})[name]
        return _built_whole(self)[name][start:stop]


# A weight's parts are read one after another.
@functools.lru_cache(maxsize=1)
def _built_whole(recipe: _Recipe) -> dict[str, Tensor]:
    return recipe.build(recipe.sources)


def _deferring(convert: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def deferred(converter: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        sources = converter.materialize_tensors()
        recipe = _Recipe(converter, lambda: convert(converter, *args, **kwargs), sources)
        elements = sum(tensor.numel() for held in sources.values() for tensor in held)
        if elements <= SLICE_ELEMENTS or any(type(step).__name__ not in REARRANGING for step in converter.operations):
            return recipe.build(sources)
        outlines = {
            name: [torch.empty_like(tensor, device="meta") for tensor in held] for name, held in sources.items()
        }
        return {
            name: DeferredWeight(outline.shape, outline.dtype, functools.partial(recipe.part, name))
            for name, outline in recipe.build(outlines).items()
        }

    return deferred


def _refusing_other_shapes(finalize: Callable[..., Any]) -> Callable[..., Any]:
    """transformers would first fill each such weight at random, in whatever size the config asks for."""

    def refusing(model: Any, load_config: Any, loading_info: Any) -> Any:
        if loading_info.mismatched_keys:
            name, stored, wanted = min(loading_info.mismatched_keys)
            raise InputError(
                f"`{name}` is {list(stored)}, and config.json makes it {list(wanted)}. Use the config of these weights."
            )
        return finalize(model, load_config, loading_info)

    return staticmethod(refusing)


@contextmanager
def leaving_weights_in_files() -> Iterator[None]:
    loader: Any = importlib.import_module("transformers.core_model_loading")
    base: Any = importlib.import_module("transformers").PreTrainedModel
    with (
        mock.patch.object(base, "_finalize_model_loading", _refusing_other_shapes(base._finalize_model_loading)),
        mock.patch.object(loader, "spawn_materialize", _leave_mapped),
        mock.patch.object(loader.WeightConverter, "convert", _deferring(loader.WeightConverter.convert)),
    ):
        yield
