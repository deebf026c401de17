"""Hooks that feed a recorder from a running torch or MLX model."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ._arrays import dtype_name, first_array, is_array
from ._modules import blocks_among, matching, numbered_by_name

if TYPE_CHECKING:
    from ._recorder import Recorder


OUTPUT = "output."
EMBEDDING = "sentence_embedding"
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# They choose what a call returns, and change none of its values.
_ABOUT_THE_RESULT = ("use_cache", "return_dict", "output_")
_ABOUT_THE_TOKENS = ("input_ids", "attention_mask", "position_ids", "cache_position")
_LISTED = "`model.named_modules()` lists them."
_NO_MODULE_RAN = (
    "the model ran, and attach recorded none of its modules: a compiled model does not call hooks. Record it under "
    '`torch.compiler.set_stance("force_eager")`, or judge the compiled code end to end with modules=["output.*"].'
)


@contextmanager
def attach(recorder: "Recorder", model: Any, modules: Iterable[str] | None) -> Iterator[None]:
    # `torch.compile` wraps the model, which would put `_orig_mod.` before every path.
    wrapper, model = model, getattr(model, "_orig_mod", model)
    adapted = hasattr(model, "peft_config") and hasattr(model, "get_base_model")
    model = model.get_base_model() if adapted else model
    sentences, model = (model, model[0].auto_model) if hasattr(model, "_first_module") else (None, model)
    named = dict(model.named_modules())
    is_compiled = hasattr(wrapper, "_orig_mod") or "_torchdynamo_orig_callable" in dir(getattr(model, "forward", None))
    is_compiled |= bool(getattr(model, "_compiled_call_impl", None))
    is_plain = not (is_compiled or hasattr(model, "main_input_name"))
    if modules is None:
        chosen = blocks_among(named, numbered_by_name(named) if is_plain else ())
        heads = [path for path in named if path.endswith("lm_head")]
        chosen += heads
        # A port with a head may return its logits in any form.
        fields = [] if heads and not hasattr(model, "main_input_name") else ["*"]
    else:
        patterns = [modules] if isinstance(modules, str) else list(modules)
        is_field = {pattern: pattern.startswith(OUTPUT) and "output" not in named for pattern in patterns}
        chosen = [path for pattern in patterns if not is_field[pattern] for path in matching(pattern, named, _LISTED)]
        fields = [pattern.removeprefix(OUTPUT) for pattern in patterns if is_field[pattern]]

    unseen = set(chosen)

    def output(path: str, value: Any) -> None:
        unseen.discard(path)
        calls.notice_a_module()
        if (array := first_array(value)) is not None:
            recorder.record(path, array)

    def embedding(features: dict[str, Any]) -> None:
        recorder.record(OUTPUT + EMBEDDING, features[EMBEDDING])

    def check_step(_: Any) -> None:
        # The modules that a user names, such as a tower's, need not run in every step.
        if modules is None and chosen and not any(map(recorder._has, chosen)):
            raise RuntimeError(_NO_MODULE_RAN)

    with ExitStack() as undo:
        calls = _Calls(recorder, model, fields, undo)
        calls.watch(model if chosen or adapted or sentences else wrapper)
        if adapted or sentences or is_plain:
            calls.watch_forward()
        if is_plain:
            calls.watch_methods()
        if sentences and any(fnmatchcase(EMBEDDING, pattern) for pattern in fields):
            _watch(sentences[-1], undo, after=embedding)
        _watch(wrapper, undo, after=check_step)
        for path in dict.fromkeys(chosen):
            _watch(named[path], undo, after=lambda value, path=path: output(path, value))
        yield
    if chosen and unseen == set(chosen) and is_compiled:
        raise RuntimeError(_NO_MODULE_RAN)


class _Calls:
    """Follows the model's forward calls, and what `generate` does around them: it runs the tower or the encoder
    first, reorders the cache for beams, and turns a mask into a static cache's.
    """

    def __init__(self, recorder: "Recorder", model: Any, fields: list[str], undo: ExitStack) -> None:
        self._recorder, self._model, self._fields, self._undo = recorder, model, fields, undo
        self._parameters = inspect.signature(getattr(model, "forward", model)).parameters
        self._is_transformers = hasattr(model, "main_input_name")
        self._is_torch = hasattr(model, "register_forward_hook")
        self._is_in_forward = False
        self._has_step_ended = False
        self._tower_depth = 0
        # What the last call left, and what has happened to that since.
        self._cached_tokens = 0
        self._beam_order: Any = None
        self._plain_masks: dict[str, Any] = {}
        self._given_encoded = False
        # The model's other methods that are running, the innermost last, each with its arguments.
        self._methods: list[dict[str, Any]] = []
        self._method_of_step: dict[str, Any] | None = None

    def watch_forward(self) -> None:
        """Another library may call `forward` itself, past any hook."""

        def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._begin(args, kwargs)
            result = forward(*args, **kwargs)
            self._end(result)
            return result

        self._wrap(self._model, "forward", around)

    def watch_methods(self) -> None:
        """A port may have a `prefill` and a `decode` for a `forward`. A method is a step if it runs a module itself."""

        def around(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._methods.append(given := _bound(method, args, kwargs))
            try:
                result = method(*args, **kwargs)
            finally:
                self._methods.pop()
            if self._method_of_step is given:
                self._end(result)
            return result

        own = [
            kind for kind in type(self._model).__mro__ if not kind.__module__.startswith(("torch.", "mlx.", "builtins"))
        ]
        for name in {name for kind in own for name, member in vars(kind).items() if inspect.isfunction(member)}:
            if not name.startswith("_") and name != "forward":
                self._wrap(self._model, name, around)

    def notice_a_module(self) -> None:
        if self._methods and not self._is_in_forward:
            self._open_step()
            self._is_in_forward, self._method_of_step = True, self._methods[-1]
            for name, value in self._method_of_step.items():
                if is_array(value):
                    self._record_input(name, value)

    def watch(self, called: Any) -> None:
        """`called` is the model, or what wraps it."""
        model = self._model
        _watch(called, self._undo, before=self._begin, after=self._end)
        if not self._is_transformers:
            return
        if getattr(model.config, "is_encoder_decoder", False):
            encoder = model.get_encoder()
            _watch(encoder, self._undo, before=lambda args, kwargs: self._ahead(encoder.forward, args, kwargs))
        for name in ("get_image_features", "get_video_features"):
            self._wrap(model.base_model, name, self._run_tower)
        self._wrap(model, "prepare_inputs_for_generation", self._prepare)
        if any(hasattr(member, "generate") for member in model.children()):
            self._wrap(model, "generate", self._generate)
        self._wrap(sys.modules["transformers.cache_utils"].Cache, "reorder_cache", self._reorder)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any], undo: ExitStack | None = None) -> None:
        if original := getattr(owner, name, None):
            wrapped = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
            (undo or self._undo).enter_context(patch.object(owner, name, wrapped))

    def _generate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A `generate` may never call the model's `forward`: BLIP's runs the tower and hands over to a member's."""
        self._open_step()
        asked = {name: value for name, value in _by_name(function, args, kwargs).items() if name in self._parameters}
        with ExitStack() as undo:
            # The member may get only embeddings, of ids that `generate` has made up itself.
            embeddings = self._model.get_input_embeddings()
            _watch(embeddings, undo, before=lambda args, _: asked.update(input_ids=args[0]))
            for member in self._model.children():
                self._wrap(member, "generate", functools.partial(self._hand_over, member, asked), undo)
            return function(*args, **kwargs)

    def _hand_over(
        self, member: Any, asked: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_forward or self._has_step_ended:
            return function(*args, **kwargs)
        prompt = dict(asked)

        def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # At first, all else that the member gets is computed from the prompt.
            inputs = {*_ABOUT_THE_TOKENS, *(() if prompt else self._parameters)}
            given = {
                name: value
                for name, value in _by_name(member.forward, args, kwargs).items()
                if not is_array(value) or name.removeprefix("decoder_") in inputs
            }
            if member.config.is_encoder_decoder:
                given |= prompt
            elif "decoder_input_ids" in self._parameters and "encoder_hidden_states" in kwargs:
                # It answers a question, which the model has encoded.
                given = {
                    f"decoder_{name}" if name in _ABOUT_THE_TOKENS else name: value
                    for name, value in given.items()
                    if name != "cache_position"
                }
            elif prompt and given.get("input_ids") is None:
                beams = len(kwargs["inputs_embeds"]) // len(prompt["input_ids"])
                given["input_ids"] = prompt["input_ids"].repeat_interleave(beams, dim=0)
            self._begin((), prompt | given)
            prompt.clear()

        with ExitStack() as undo:
            _watch(member, undo, before=begin, after=self._end)
            self._wrap(member, "prepare_inputs_for_generation", self._prepare, undo)
            return function(*args, **kwargs)

    def _open_step(self) -> None:
        if self._has_step_ended:
            self._recorder.next_step()
            self._has_step_ended = False

    def _record_input(self, name: str, value: Any) -> None:
        if not self._recorder._has(f"input.{name}"):
            self._recorder.record(f"input.{name}", value)

    def _ahead(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A tower or an encoder that runs before `forward` belongs to the same step."""
        if self._is_in_forward or self._tower_depth:
            return
        self._open_step()
        for name, value in _by_name(function, args, kwargs).items():
            if is_array(value) and name in self._parameters:
                self._record_input(name, value)

    def _run_tower(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._ahead(function, args, kwargs)
        self._tower_depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._tower_depth -= 1

    def _prepare(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        prepared = function(*args, **kwargs)
        names = ("attention_mask", "decoder_attention_mask")
        expanded = [name for name in names if getattr(prepared.get(name), "ndim", 0) != 2]
        self._plain_masks = {name: kwargs.get(name) for name in expanded if getattr(kwargs.get(name), "ndim", 2) == 2}
        return prepared

    def _reorder(self, function: Callable[..., Any], cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An encoder-decoder model reorders two caches alike.
        self._beam_order = next(iter((*args, *kwargs.values())))
        return function(cache, *args, **kwargs)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open_step()
        given = _by_name(getattr(self._model, "forward", self._model), args, kwargs) | self._plain_masks
        self._is_in_forward, self._plain_masks = True, {}
        self._given_encoded = given.get("encoder_outputs") is not None
        # The other arguments of a language model's port mean nothing to transformers.
        is_any_model = not self._is_transformers and "input_ids" not in self._parameters
        takes_all = self._is_torch and is_any_model
        if is_any_model:
            given = dict(_leaves("", _bound(getattr(self._model, "forward", self._model), args, kwargs)))
        elif self._is_transformers:
            # XLNet's memories are such a list. The oracle keeps a cache and an encoder's output for itself.
            lists = [name for name in given.keys() & self._parameters.keys() if isinstance(given[name], list | tuple)]
            given |= dict(
                _leaves("", {name: given[name] for name in sorted({*lists} - {*CACHE_NAMES, "encoder_outputs"})})
            )
        for name, value in given.items():
            is_number = isinstance(value, bool | int | float)
            is_nested = is_number and takes_all and name not in self._parameters
            if is_array(value) or is_nested or ((self._is_transformers or takes_all) and self._is_setting(name, value)):
                self._record_input(name, value)
        if self._is_transformers:
            self._describe_cache(given)

    def _is_setting(self, name: str, value: Any) -> bool:
        is_number = isinstance(value, bool | int | float) and name in self._parameters
        return is_number and value != self._parameters[name].default and not name.startswith(_ABOUT_THE_RESULT)

    def _describe_cache(self, given: dict[str, Any]) -> None:
        tokens = _tokens_in(next((given[name] for name in CACHE_NAMES if given.get(name) is not None), None))
        if given.get("use_cache") is False:
            self._record_input("use_cache", False)
        if tokens is not None and tokens < self._cached_tokens:
            self._record_input("cache_length", tokens)
        if self._beam_order is not None and tokens:
            self._record_input("beam_idx", self._beam_order)
        self._beam_order = None

    def _end(self, result: Any) -> None:
        # A call may be seen both by its hook and by `watch_forward`.
        if not self._is_in_forward:
            return
        self._is_in_forward, self._has_step_ended = False, True
        fields = _fields(result)
        cache = next((fields[name] for name in CACHE_NAMES if name in fields), None)
        # Even a call that returns no cache is followed by one that starts anew.
        self._cached_tokens = _tokens_in(cache) or int(any(name in self._parameters for name in CACHE_NAMES))
        for name, value in fields.items():
            is_passed_through = self._given_encoded and name.startswith("encoder_")
            is_wanted = any(fnmatchcase(name, pattern) for pattern in self._fields) and not is_passed_through
            if is_wanted and is_array(value) and "float" in dtype_name(value.dtype):
                self._recorder.record(OUTPUT + name, value)


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


def _bound(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`*args` is one argument, and each of `**kwargs` is one."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs).arguments
    keywords = [name for name, one in signature.parameters.items() if one.kind is one.VAR_KEYWORD]
    return {name: value for name, value in bound.items() if name not in keywords} | kwargs


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | tuple):
        yield name, value
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(f"{name}.{key}".lstrip("."), member)


def _fields(result: Any) -> dict[str, Any]:
    """What a model returns, by name. Where there is none, by position."""
    if isinstance(result, dict):
        return {str(name): value for name, value in result.items()}
    if hasattr(result, "_asdict") or dataclasses.is_dataclass(result):
        return dict(result._asdict() if hasattr(result, "_asdict") else vars(result))
    return {str(at): value for at, value in enumerate(result if isinstance(result, list | tuple) else [result])}


def _tokens_in(cache: Any) -> int | None:
    """`None` for a cache that does not count them."""
    if cache is None:
        return 0
    if not hasattr(cache, "get_seq_length"):
        return None
    # The first layer may be one that keeps its state elsewhere.
    layers = [layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length")]
    return int(cache.get_seq_length()) or max((int(layer.get_seq_length()) for layer in layers), default=0)


def _watch(
    module: Any, undo: ExitStack, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    if hasattr(module, "register_forward_hook"):
        if before:
            undo.enter_context(
                module.register_forward_pre_hook(lambda _, args, kwargs: before(args, kwargs), with_kwargs=True)
            )
        if after:
            undo.enter_context(module.register_forward_hook(lambda _, args, output: after(output)))
        return

    # MLX has no hooks, and Python looks `__call__` up on the class, so the module gets a subclass.
    original = type(module)

    @functools.wraps(original.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if before:
            before(args, kwargs)
        output = original.__call__(self, *args, **kwargs)
        if after:
            after(output)
        return output

    object.__setattr__(module, "__class__", type(original.__name__, (original,), {"__call__": call}))
    undo.callback(object.__setattr__, module, "__class__", original)
