"""What the engine and the scripts may ask about a model. The answers here are those of a plain torch module."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..protocol.errors import InputError

if TYPE_CHECKING:
    from .transformers.generation import Generation
    from .transformers.processors import Processors

Function = Callable[..., Any]
# The calls within a module that a hypothesis or a rounding can stand in for.
FunctionKind = Literal["attention", "rotation", "cache"]


@dataclass
class Slot:
    """The place of one tensor: an entry of a list, of a dict, or of an object's attributes."""

    holder: Any
    key: Any

    def get(self) -> Tensor:
        tensor: Tensor = self.holder[self.key]
        return tensor

    def set(self, tensor: Tensor) -> None:
        if isinstance(self.holder, tuple):
            self.get().copy_(tensor)
        else:
            self.holder[self.key] = tensor


class Caches:
    """How a model keeps what one call leaves for the next. This one keeps nothing."""

    # The argument of `forward` that takes the cache.
    argument: str | None = None

    def is_cache(self, value: object) -> bool:
        return False

    def is_argument(self, name: object, value: object) -> bool:
        """Whether this argument of some module holds a cache, or a part of one."""
        return False

    def returned(self, output: object) -> Any:
        return None

    def states_of(self, cache: Any, layer: int) -> dict[str, Slot]:
        """By the name that a trace gives each."""
        return {}

    def all_states(self, cache: Any) -> Iterator[tuple[int, str, Slot]]:
        return iter(())

    def keep_history(self, cache: Any) -> None:
        """Makes sliding layers hold every token, though they attend to no more than before."""


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        outer, _, inner = name.partition(".")
        groups.setdefault(outer, {})[inner] = value

    def joined(members: dict[str, Any]) -> Any:
        if "" in members:
            return members[""]
        inner = nested(members)
        return [inner[at] for at in sorted(inner, key=int)] if all(map(str.isdecimal, inner)) else inner

    return {outer: joined(members) for outer, members in groups.items()}


@dataclass
class Addition:
    """Modules that follow the model. They need a library of their own, so they are loaded only if traced."""

    # The model's new member, and the field that it adds to the model's result.
    member: str
    field: str
    paths: list[str]
    load: Callable[[], nn.Module]


class Backend:
    # For the report: how the model came to be.
    origin = "torch module"
    # The containers whose members are a model's repeated layers.
    block_lists: ClassVar[tuple[type[nn.Module], ...]] = (nn.ModuleList, nn.Sequential)
    # Whether `input_ids`, `attention_mask` and `position_ids` mean what they do in transformers.
    has_tokens = False
    # What the arguments about the cached tokens start with.
    token_prefix = ""
    can_generate = False
    # Whether its models are known to be deterministic, and to run in any precision.
    is_known_sound = False
    # What the library's own wrappers put before each module's path.
    path_prefix = ""

    def __init__(self, model: Any, absent: list[str] | None = None) -> None:
        self.model = model
        # The weights that the checkpoint lacks, which are NaN.
        self.absent = absent or []
        self.config: Any = SimpleNamespace()
        self.caches = Caches()
        self.generation: Generation | None = None
        self.notes: list[str] = []
        # None once it has been loaded.
        self.addition: Addition | None = None
        self._signature = inspect.signature(model.forward)
        self.arguments = self._signature.parameters

    @property
    def processors(self) -> "Processors":
        raise InputError(
            "a torch module has no processor, so --prompt, --image and --audio check nothing. Leave them out."
        )

    @property
    def tokenizer(self) -> Any:
        return None

    @property
    def main_input(self) -> str:
        return next(iter(self.arguments), "input")

    def output_embeddings(self) -> list[nn.Module]:
        """The layers that give a score for each token of the vocabulary."""
        return []

    def route_functions(self, route: Callable[[FunctionKind, Function], Function]) -> None:
        """Puts what `route` makes of each attention, rotation and cache update in that function's place."""

    def defer_masks(self, should_defer: Callable[[int], bool]) -> None:
        """Has a mask made a block of queries at a time, if `should_defer` says so of its number of scores."""

    def dtypes_when_loaded(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The parameters and buffers that are known to have some dtype in a model loaded in `dtype`."""
        return {name: dtype for name, _ in self.model.named_buffers(remove_duplicate=False)}

    def parameter_name(self, stored: str) -> str:
        """What became of a tensor's name in the checkpoint as it was loaded."""
        return stored

    def call(self, arguments: dict[str, Any]) -> Any:
        """A name with dots, such as `features.0` or `extras.scale`, is a member of a list or a dict."""
        given = nested(arguments)
        named = {name: given.pop(name) for name in self.arguments if name in given}
        bound = inspect.BoundArguments(self._signature, OrderedDict(named))
        return self.model(*bound.args, **bound.kwargs, **given)

    def takes(self, argument: str) -> bool:
        return argument.partition(".")[0] in self.arguments or any(
            one.kind is one.VAR_KEYWORD for one in self.arguments.values()
        )

    def as_argument(self, name: str, tensor: Tensor) -> Tensor | float:
        """A trace holds a number as a tensor with no axes. Most code takes either, unless it declares a number."""
        declared = self.arguments.get(name)
        numbers = (bool, int, float)
        is_number = declared and (declared.annotation in numbers or isinstance(declared.default, numbers))
        return tensor.item() if tensor.ndim == 0 and is_number else tensor

    def follows_dtype(self, name: str, tensor: Tensor) -> bool:
        """Whether an input has the dtype of the pass. Other vectors are rates, sizes and times."""
        return tensor.ndim >= 2 or name == self.main_input
