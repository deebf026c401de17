"""One run of the model in one precision, which offers each tapped tensor as it appears."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import Tensor

from .instrument import Forward, Instrumented, listening
from .precision import Precision, cast_floats, computing_in, current, is_rotary, keeping_f32_casts
from .taps import Step, Tap, selected, with_selected


@dataclass
class Offer:
    tap: Tap
    tensor: Tensor
    masked_rows: Tensor | None
    # The modules that ended since the last offer, and the narrowest dtype used among them.
    span: list[str]
    dtype: torch.dtype
    # The most products that one of those modules adds up.
    longest_sum: int


@dataclass
class MixedPrecision:
    """Where a port departs from its own dtype."""

    modules: dict[str, torch.dtype] = field(default_factory=dict)
    cache: torch.dtype | None = None


class Script(Protocol):
    """What every pass of one request does."""

    oracle: Instrumented
    # Whether a truth pass computes a tower's rotary table in f64 even when it is otherwise f32.
    exact_rotary: bool

    def prepare(self, run: "Pass") -> dict[str, Any]:
        """Offers the stages before the model, and returns what the first step starts from."""

    def step(self, index: int, carried: dict[str, Any]) -> Step | None:
        """`carried` comes from `prepare`, and after that from the step before."""


def cache_argument(model: Any) -> str | None:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


def arguments_by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """Those without a name go by their position."""
    return dict([*enumerate(args), *kwargs.items()])


def fan_in(module: torch.nn.Module) -> int:
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return module.in_channels // module.groups * math.prod(module.kernel_size)
    # `nx` is GPT-2's name.
    return int(getattr(module, "in_features", getattr(module, "nx", 0)))


def snapshot(cache: Any) -> Any:
    """A cache never writes into its tensors, so a copy may share them."""
    parts = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    held = [value for part in parts for layer in getattr(part, "layers", ()) for value in vars(layer).values()]
    return copy.deepcopy(cache, {id(value): value for value in held if isinstance(value, Tensor)})


def cast_cache(cache: Any, dtype: torch.dtype) -> None:
    for name in ("self_attention_cache", "cross_attention_cache"):
        for layer in getattr(getattr(cache, name, cache), "layers", ()):
            layer.keys, layer.values = cast_floats((layer.keys, layer.values), dtype)


class Pass:
    """`answer` gets each offer, and may return the port's tensor to go on with."""

    def __init__(
        self,
        script: Script,
        precision: Precision,
        answer: Callable[[Offer], Tensor | None],
        *,
        is_truth: bool = False,
        mixed: MixedPrecision | None = None,
    ) -> None:
        self.script = script
        self.precision = precision
        self.answer = answer
        self.is_truth = is_truth
        self.mixed = mixed or MixedPrecision()
        # The step under way, and what it started from. -1 is the preparation.
        self.step_index = -1
        self.step_start: dict[str, Any] = {}
        # The outputs of this step's tapped modules, less the tapped tensor: a replay need not run them.
        self.outlines: dict[tuple[str, int], tuple[Any, torch.Size]] = {}
        self._taps: dict[tuple[str, int], list[Tap]] = {}
        self._cache_taps: dict[int, list[Tap]] = {}
        self._calls: Counter[str] = Counter()
        self._cached: list[tuple[Any, int]] = []
        self.span: list[str] = []
        self._narrowest = precision.dtype
        self._longest_sum = 0

    def run(self) -> None:
        carried: dict[str, Any] | None = self.script.prepare(self)
        while carried is not None:
            carried = self.run_step(self.step_index + 1, carried)

    def run_step(self, index: int, carried: dict[str, Any]) -> dict[str, Any] | None:
        step = self.script.step(index, carried)
        if step is None:
            return None
        self.step_index, self.step_start = index, {**carried, "cache": snapshot(carried.get("cache"))}
        self._taps, self._cache_taps, self._calls, self.outlines = {}, dict(step.cache_taps), Counter(), {}
        for tap in step.taps:
            self._taps.setdefault((tap.module, tap.call), []).append(tap)
        # Vectors are rates and sizes, not activations.
        inputs = {
            name: value if isinstance(value, Tensor) and value.ndim < 2 else cast_floats(value, self.precision.dtype)
            for name, value in step.inputs.items()
        }
        with computing_in(self.precision), listening(self):
            output = self.script.oracle.model(**inputs)
            self._offer_cached()
        fields = dict(output) if isinstance(output, dict) else {}
        cache = fields.get("cache", fields.get("past_key_values"))
        return {"cache": cache, "encoded": fields.get("encoder_last_hidden_state", carried.get("encoded"))}

    def offer(self, tap: Tap, own: Tensor) -> Tensor:
        """Returns the tensor to go on with."""
        masked = tap.view.masked_rows(own)
        sums = [fan_in(self.script.oracle.modules[path]) for path in self.span]
        # A layer's cache is offered after its output, and was computed within it.
        self._longest_sum = max([self._longest_sum if tap.select in ("keys", "values") else 0, *sums])
        offer = Offer(tap, tap.view.show(own), masked, self.span, tap.dtype or self._narrowest, self._longest_sum)
        self.span, self._narrowest = [], self.precision.dtype
        port = self.answer(offer)
        return own if port is None or not tap.substitute else self.restored(tap, own, port)

    def restored(self, tap: Tap, own: Tensor, port: Tensor) -> Tensor:
        masked = tap.view.masked_rows(own)
        if masked is not None:
            # Padding may hold NaN on either side, which a weight of zero would not keep out.
            shown = tap.view.show(own)
            port = torch.where(masked[..., None], shown.nan_to_num(0, 0, 0), port.reshape(shown.shape).to(own.dtype))
        # A copy, since a model may write into its activations.
        return tap.view.restore(own, port.to(own.dtype, copy=True))

    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = (path, self._calls[path])
        self._calls[path] += 1
        taps = self._taps.get(call, ())
        if taps:
            self._offer_cached()
        for tap in taps:
            if tap.select == "input":
                given = arguments_by_key(args, kwargs)
                key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
                if key is not None:
                    given[key] = self.offer(tap, given[key])
                    args, kwargs = tuple(given.pop(at) for at in range(len(args))), given
            elif tap.is_before_call:
                self.offer(tap, torch.cat(kwargs[tap.select.removeprefix("argument.")], dim=-1))

        output = self.compute(call, forward, args, kwargs)
        self.span.append(path)
        for tap in taps:
            own = None if tap.is_before_call else selected(output, tap.select)
            if own is not None:
                self._keep_outline(call, tap, output, own)
                kept = self.offer(tap, own)
                output = output if kept is own else with_selected(output, tap.select, kept)
        return output

    def _keep_outline(self, call: tuple[str, int], tap: Tap, output: Any, own: Tensor) -> None:
        if tap.select == "output" and tap.substitute and own.is_floating_point():
            if isinstance(output, Tensor):
                self.outlines[call] = (None, own.shape)
            elif type(output) is tuple and output[0] is own and all(rest is None for rest in output[1:]):
                self.outlines[call] = ((None,) * (len(output) - 1), own.shape)

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.script.oracle.modules[call[0]]
        if self.is_truth and self.script.exact_rotary and is_rotary(module) and "Vision" in type(module).__name__:
            with computing_in(Precision(torch.float64, throughout=True)):
                return forward(*args, **kwargs)
        # These pick rows of a table by comparing floats, and f64 could pick other rows.
        if current().throughout and type(module).__name__.endswith("VisionEmbeddings"):
            with keeping_f32_casts():
                return forward(*args, **kwargs)
        outer = current().dtype
        dtype = next((dtype for pattern, dtype in self.mixed.modules.items() if fnmatchcase(call[0], pattern)), outer)
        if dtype == outer:
            self._note_dtype(outer)
            return forward(*args, **kwargs)
        with computing_in(replace(current(), dtype=dtype)):
            output = forward(*cast_floats(args, dtype), **cast_floats(kwargs, dtype))
        self._note_dtype(dtype)
        return cast_floats(output, outer)

    def _note_dtype(self, dtype: torch.dtype) -> None:
        if dtype != self._narrowest and torch.finfo(dtype).eps > torch.finfo(self._narrowest).eps:
            self._narrowest = dtype

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kind != "cache":
            return function(*args, **kwargs)
        cache, key, value, *rest = args
        if self.mixed.cache:
            key, value = (state.to(self.mixed.cache).to(state.dtype) for state in (key, value))
            self._note_dtype(self.mixed.cache)
        self._cached.append((cache, rest[0] if rest else kwargs["layer_idx"]))
        return function(cache, key, value, *rest, **kwargs)

    def _offer_cached(self) -> None:
        """Offers what was cached since the last tap. A layer's first update is its self-attention's."""
        cached, self._cached = self._cached, []
        for cache, layer in cached:
            for tap in self._cache_taps.pop(layer, ()):
                self._note_dtype(self.mixed.cache or self.precision.dtype)
                setattr(cache.layers[layer], tap.select, self.offer(tap, getattr(cache.layers[layer], tap.select)))
