"""A model that transformers loads, or that is built of its parts."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..base import Backend, Function, FunctionKind, nested
from . import handover, hooks, masks
from .caches import TransformersCaches
from .config import OFTEN_UNNAMED, text_config
from .generation import Generation
from .processors import Processors


def _set_to(config: Any, dtype: torch.dtype) -> Any:
    """A tower is built in the dtype of its own config."""
    config.dtype = dtype
    for part in vars(config).values():
        if isinstance(part, transformers.PretrainedConfig):
            _set_to(part, dtype)
    return config


def _declared_head(module: Any) -> object:
    try:
        return module.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


class TransformersBackend(Backend):
    block_lists = (nn.ModuleList,)
    has_tokens = True
    is_known_sound = True

    def __init__(self, model: Any, processors: Processors, absent: list[str] | None = None) -> None:
        hooks.check_library()
        handover.follow(model)
        super().__init__(model, absent)
        self._processors = processors
        self.config = model.config
        self.caches = TransformersCaches(handover.generating_member(model) or model)
        self.generation = Generation(model)
        self.token_prefix = "decoder_" if getattr(model.config, "is_encoder_decoder", False) else ""
        # A model that parity assembles is a plain module, which cannot say.
        self.can_generate = bool(model.can_generate() if hasattr(model, "can_generate") else self.caches.argument)
        is_remote = type(model).__module__.startswith("transformers_modules")
        is_whole = isinstance(model, transformers.PreTrainedModel)
        self.origin = "remote code" if is_remote else "native" if is_whole else "assembled"
        for module in model.modules():
            # Where layers differ in a setting, transformers would refuse to say the usual value.
            if getattr(getattr(module, "config", None), "is_heterogeneous", False):
                module.config.allow_global_per_layer_attribute_access = True

    @property
    def processors(self) -> Processors:
        return self._processors

    @property
    def tokenizer(self) -> Any:
        return self._processors.tokenizer

    @property
    def main_input(self) -> str:
        return str(getattr(self.model, "main_input_name", "input_ids"))

    def output_embeddings(self) -> list[nn.Module]:
        """Those that the model or a member declares, or else a last linear layer as wide as the vocabulary."""
        declared = map(_declared_head, self.model.modules())
        if found := [head for head in declared if isinstance(head, nn.Module)]:
            return found
        *_, last = self.model.modules()
        width = getattr(last, "out_features", None)
        return [last] if width and width == getattr(text_config(self.config), "vocab_size", None) else []

    def route_functions(self, route: Callable[[FunctionKind, Function], Function]) -> None:
        hooks.route_functions(self.model, route)

    def defer_masks(self, should_defer: Callable[[int], bool]) -> None:
        masks.defer_masks(should_defer)

    def dtypes_when_loaded(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """torch's default dtype must be `dtype` meanwhile, as it is while transformers loads."""
        if not isinstance(self.model, transformers.PreTrainedModel):
            return {}
        try:
            with torch.device("meta"):
                outline = type(self.model)(_set_to(copy.deepcopy(self.config), dtype))
        except (RuntimeError, TypeError):
            # Older modelling code reads values as it is built. It keeps nothing in f32 but what it computes so.
            return {}
        tensors = [*outline.named_parameters(remove_duplicate=False), *outline.named_buffers(remove_duplicate=False)]
        dtypes = {name: tensor.dtype for name, tensor in tensors}
        for pattern, kept in {}.items() if hooks.IS_OLDER else outline._get_dtype_plan(dtype).items():
            matches = re.compile(pattern.replace("*", ".*")).search
            dtypes |= {name: kept for name in outline.state_dict() if matches(name)}
        return dtypes

    def parameter_name(self, stored: str) -> str:
        for change in getattr(self.model, "_weight_conversions", None) or ():
            if isinstance(change, transformers.core_model_loading.WeightRenaming):
                stored = change.rename_source_key(stored)[0]
        return stored

    def call(self, arguments: dict[str, Any]) -> Any:
        return self.model(**nested(arguments))

    def takes(self, argument: str) -> bool:
        return argument.partition(".")[0] in self.arguments or (
            argument.removeprefix(self.token_prefix) in OFTEN_UNNAMED and super().takes(argument)
        )

    def as_argument(self, name: str, tensor: Tensor) -> Tensor | float:
        return tensor.item() if tensor.ndim == 0 else tensor

    def follows_dtype(self, name: str, tensor: Tensor) -> bool:
        return tensor.ndim >= 2
