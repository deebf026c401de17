"""Makes a port's `step` of a function or a model. The child process of `--port python` has this file too."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from parity_recorder._arrays import first_array, is_array
from parity_recorder._attach import CACHE_NAMES

Step = Callable[[dict[str, Any], Any], tuple[dict[str, Any], Any]]


def _counted_positions(inputs: dict[str, Any]) -> Any:
    """As `generate` gives them: the number of real tokens before each."""
    return (inputs["attention_mask"].cumsum(-1) - 1).clip(min=0)[:, -inputs["input_ids"].shape[1] :]


class _FunctionStep:
    """Positions are the port's to work out. One that asks for them is given them."""

    def __init__(self, function: Step) -> None:
        try:
            inspect.signature(function).bind(None, None)
        except TypeError:
            raise TypeError("`step` must take two arguments, as in `step(inputs, state)`.") from None
        self._function, self._wants_positions = function, False

    def __call__(self, inputs: dict[str, Any], state: Any) -> tuple[dict[str, Any], Any]:
        if self._wants_positions:
            return self._function(inputs | {"position_ids": _counted_positions(inputs)}, state)
        try:
            return self._function(dict(inputs), state)
        except KeyError as error:
            if error.args != ("position_ids",) or state is not None:
                raise
        self._wants_positions = True
        return self(inputs, state)


class _ModelStep:
    """Calls a torch model that takes transformers' arguments, as `generate` would."""

    def __init__(self, model: Any) -> None:
        self._model = model
        inner = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
        inner = getattr(inner, "_orig_mod", inner)
        self._arguments = inspect.signature(getattr(inner, "forward", inner)).parameters
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in self._arguments.values())
        self._modules = dict(inner.named_modules()) if hasattr(inner, "named_modules") else {}
        members = [path for path in self._modules if path.rpartition(".")[2].isdigit()]
        outermost = [path for path in members if not any(path.startswith(f"{other}.") for other in members)]
        # Only transformers' models are known to name their blocks as the reference does. Compiled ones skip hooks.
        self._blocks = outermost if hasattr(inner, "main_input_name") and not hasattr(model, "_orig_mod") else []
        self._cache = next((name for name in CACHE_NAMES if name in self._arguments), "past_key_values")
        self._with_deltas = [module for module in self._modules.values() if "rope_deltas" in vars(module)]
        self._generates = inner.can_generate() if hasattr(inner, "can_generate") else True

    def _as_generate_gives(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        if not self._generates or "input_ids" not in inputs or "decoder_input_ids" in inputs:
            return inputs
        # An M-RoPE model works out the positions of a prompt with pictures, and later tokens are shifted by those.
        has_pictures = any(name.startswith("pixel_values") for name in inputs)
        if "position_ids" in self._arguments and not (self._with_deltas and has_pictures):
            deltas = (module.rope_deltas for module in self._with_deltas if module.rope_deltas is not None)
            shift = next((delta.cpu().long().numpy() for delta in deltas), 0)
            inputs = inputs | {"position_ids": _counted_positions(inputs) + shift}
        # With no attention, nothing looks back at earlier tokens, and a model may not expect their mask.
        if all(getattr(state, "is_linear", [False])):
            inputs = inputs | {"attention_mask": inputs["attention_mask"][:, -inputs["input_ids"].shape[1] :]}
        return inputs

    def _arguments_for(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        import torch

        inputs = self._as_generate_gives(inputs, state)
        weight = next(self._model.parameters(), None) if hasattr(self._model, "parameters") else None
        given: dict[str, Any] = {}
        for name, array in inputs.items():
            tensor = torch.from_numpy(array)
            follows = weight is not None and weight.is_floating_point() and tensor.is_floating_point()
            given[name] = tensor if weight is None else tensor.to(weight.device, weight.dtype if follows else None)
        if self._generates:
            kept = {self._cache: state, "use_cache": True}
            given |= {name: value for name, value in kept.items() if self._takes_any or name in self._arguments}
        return given

    def __call__(self, inputs: dict[str, Any], state: Any) -> tuple[dict[str, Any], Any]:
        import torch

        tensors: dict[str, Any] = {}

        def keep(path: str, output: Any) -> None:
            calls = sum(name.partition("#")[0] == path for name in tensors)
            if (array := first_array(output)) is not None:
                tensors[f"{path}#{calls}" if calls else path] = array.clone()

        # An M-RoPE model remembers its last prompt, which `generate` makes it forget.
        for module in self._with_deltas if state is None else ():
            module.rope_deltas = None
        with ExitStack() as hooks, torch.no_grad():
            for path in self._blocks:
                hook = self._modules[path].register_forward_hook(lambda _, __, output, path=path: keep(path, output))
                hooks.enter_context(hook)
            output = self._model(**self._arguments_for(inputs, state))
        if is_array(output) or isinstance(output, tuple | list):
            output = dict(zip(("logits", self._cache), [output] if is_array(output) else output, strict=False))
        fields = output if hasattr(output, "items") else vars(output)
        for name, value in fields.items():
            if is_array(value) and value.is_floating_point() and not name.startswith("encoder_"):
                tensors[f"output.{name}"] = value
        return tensors, next((fields[name] for name in CACHE_NAMES if name in fields), None)


def as_step(port: Any, is_model: bool = False) -> Step:
    """A model is told from a function by its `forward`, or by taking `input_ids`."""
    if not callable(port):
        raise TypeError(f"`step` must be a function `step(inputs, state)` or a model, not {type(port).__name__}.")
    if is_model or hasattr(port, "forward") or "input_ids" in inspect.signature(port).parameters:
        return _ModelStep(port)
    return _FunctionStep(port)
