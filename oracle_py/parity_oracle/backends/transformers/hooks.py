"""The names of transformers that parity relies on and that it does not promise to keep.

Most are read with a default, since not every model has them. A rename would then move a floor or
lose a hypothesis in silence, so each is checked before a model is used.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
import transformers
from torch import nn

from ...protocol.errors import MissingError
from ..base import Function, FunctionKind

IS_OLDER = int(transformers.__version__.partition(".")[0]) < 5
# By module of transformers.
PRIVATE_NAMES = {
    "modeling_utils": ["PreTrainedModel._get_dtype_plan", "PreTrainedModel._finalize_model_loading"],
    "core_model_loading": [
        "spawn_materialize",
        "WeightConverter.convert",
        "WeightConverter.materialize_tensors",
        "WeightRenaming.rename_source_key",
    ],
    "cache_utils": ["Cache.update", "DynamicSlidingWindowLayer"],
    "masking_utils": ["AttentionMaskInterface.register"],
    "vision_utils": ["get_vision_cu_seqlens", "get_vision_window_index"],
    "generation.configuration_utils": ["GenerationConfig._get_default_generation_params"],
    "generation.utils": [
        "_slice_mm_encoder_output",
        "GenerationMixin._get_logits_processor",
        "GenerationMixin._prepare_special_tokens",
        "GenerationMixin._supports_mm_encoder_outputs",
        "GenerationMixin._prepare_multimodal_encoder_kwargs_for_generation",
    ],
}
# A module that names one of these looks its attention function up, and gives its eager one as the default.
ATTENTION_REGISTRY = ("ALL_ATTENTION_FUNCTIONS", "get_interface")
EAGER_ATTENTION = "eager_attention_forward"


def _moved(what: str) -> MissingError:
    return MissingError(
        f"transformers {transformers.__version__} has changed {what}, which parity relies on. "
        "Install a version that docs/python.md lists."
    )


def keep_sliding_history(layer: object) -> None:
    if type(layer) is transformers.cache_utils.DynamicSlidingWindowLayer:
        vars(layer)["record_past"] = True


def _check_sliding_history() -> None:
    layer, tokens = transformers.cache_utils.DynamicSlidingWindowLayer(sliding_window=2), torch.zeros(1, 1, 4, 1)
    keep_sliding_history(layer)
    layer.update(tokens, tokens)
    if layer.keys.shape != tokens.shape:
        raise _moved("`DynamicSlidingWindowLayer.record_past`")


@functools.cache
def check_library() -> None:
    """transformers 4 runs only a checkpoint's own code, which needs none of these."""
    if IS_OLDER:
        return
    for module, names in PRIVATE_NAMES.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), importlib.import_module(f"transformers.{module}"))
            except (AttributeError, ImportError):
                raise _moved(f"`{module}.{name}`") from None
    _check_sliding_history()


def _sources(model: nn.Module) -> Iterator[ModuleType]:
    names = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    return filter(None, map(sys.modules.get, names))


def route_functions(model: nn.Module, route: Callable[[FunctionKind, Function], Function]) -> None:
    def replace(owner: object, name: str, kind: FunctionKind) -> None:
        function = vars(owner)[name]
        if not hasattr(function, "is_routed"):
            routed = route(kind, function)
            vars(routed)["is_routed"] = True
            setattr(owner, name, routed)

    for source in _sources(model):
        for name in list(vars(source)):
            if name == EAGER_ATTENTION:
                replace(source, name, "attention")
            elif name.startswith("apply_") and "rotary" in name:
                replace(source, name, "rotation")
    replace(transformers.cache_utils.Cache, "update", "cache")
    for kind in {type(module) for module in model.modules()}:
        names = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
        if set(ATTENTION_REGISTRY) <= set(names) and not any(name.endswith(EAGER_ATTENTION) for name in names):
            raise _moved(f"the name `{EAGER_ATTENTION}` in {kind.__name__}")
