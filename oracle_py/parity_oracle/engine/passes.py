"""One run of the model in one precision, which offers each tapped tensor as it appears."""

import math
from collections import Counter
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..protocol.roundings import Roundings
from ..protocol.stages import KEYS_AND_VALUES, Role
from .instrument import Forward, InstrumentedModel, listening
from .precision import Precision, cast_floats, computing_in, current, keeping_f32_casts
from .rounding import HALVES, attend, felt_in, rounded
from .states import snapshot
from .taps import Step, Tap, selected, with_selected


@dataclass
class TappedTensor:
    tap: Tap
    tensor: Tensor
    masked_rows: Tensor | None
    # The modules that ended since the last offer, and the narrowest dtype used among them.
    span: list[str]
    dtype: torch.dtype
    # The most terms that one of those modules adds up: a linear layer's inputs, or attention's keys.
    longest_sum: int
    # The tensor as the model holds it.
    whole: Tensor
    is_quantised: bool = False
    # The integers that its module returns beside it, such as the picks of a sparse attention.
    handed_on: list[Tensor] = field(default_factory=list)


@dataclass
class MixedPrecision:
    """Where a port departs from its own dtype."""

    modules: dict[str, torch.dtype] = field(default_factory=dict)
    cache: torch.dtype | None = None
    roundings: Roundings = field(default_factory=Roundings)


class Script(Protocol):
    """What every pass of one request does."""

    oracle: InstrumentedModel
    # The modules that a truth computes in f64 even when it is otherwise f32.
    exact_modules: frozenset[str]

    def prepare(self, run: "Pass") -> dict[str, Any]:
        """Offers the stages before the model, and returns what the first step starts from."""

    def step(self, index: int, carried: dict[str, Any], is_truth: bool) -> Step | None:
        """`carried` comes from `prepare`, and after that from the step before."""


def arguments_by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """Those without a name go by their position."""
    return dict([*enumerate(args), *kwargs.items()])


def fan_in(module: torch.nn.Module) -> int:
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return module.in_channels // module.groups * math.prod(module.kernel_size)
    # `nx` is GPT-2's name.
    return int(getattr(module, "in_features", getattr(module, "nx", 0)))


def _shared_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [value for one in (*args, *kwargs.values()) if isinstance(one, MutableMapping) for value in one.values()]


class Pass:
    """`answer` gets each offer, and may return the port's tensor to go on with."""

    def __init__(
        self,
        script: Script,
        precision: Precision,
        answer: Callable[[TappedTensor], Tensor | None],
        *,
        is_truth: bool = False,
        mixed: MixedPrecision | None = None,
    ) -> None:
        self.script = script
        self.caches = script.oracle.backend.caches
        self.precision = precision
        self.answer = answer
        self.is_truth = is_truth
        self.mixed = mixed or MixedPrecision()
        # The step under way, and what it started from. -1 is the preparation.
        self.step_index = -1
        self.step_start: dict[str, Any] = {}
        self.cache_from: Callable[[Any], Any] = lambda left: left
        # The outputs of this step's tapped modules, less the tapped tensor: a replay need not run them.
        self.outlines: dict[tuple[str, int], tuple[Any, Tensor]] = {}
        self._taps: dict[tuple[str, int], list[Tap]] = {}
        self._cache_taps: dict[int, list[Tap]] = {}
        self._calls: Counter[str] = Counter()
        # This step's cache once it has been seen, and how each awaited state stood as the step began.
        self._cache: Any = None
        self._stamps: dict[tuple[int, str], tuple[Tensor, int]] = {}
        self._keeps_history = False
        self.span: list[str] = []
        self._narrowest = self._last_dtype = precision.dtype
        self._longest_sum = self._most_keys = 0
        self._is_quantised = False

    def run(self) -> None:
        carried: dict[str, Any] | None = self.script.prepare(self)
        while carried is not None:
            carried = self.run_step(self.step_index + 1, carried)

    def run_step(self, index: int, carried: dict[str, Any]) -> dict[str, Any] | None:
        step = self.script.step(index, carried, self.is_truth)
        if step is None:
            return None
        carried = step.starts_from or carried
        self.step_index, self.step_start = index, {**carried, "cache": snapshot(self.caches, carried.get("cache"))}
        self._taps, self._cache_taps, self._calls, self.outlines = {}, dict(step.cache_taps), Counter(), {}
        for tap in step.taps:
            self._taps.setdefault((tap.module, tap.call), []).append(tap)
        inputs = {name: self._as_input(name, value) for name, value in step.inputs.items()}
        self._cache, self._stamps, self._keeps_history = None, {}, step.keeps_history
        self.cache_from = step.cache_from
        self._watch_cache(carried.get("cache"))
        self.script.oracle.states.write(carried.get("states"))
        for tap, reference in step.before:
            self.offer(tap, reference)
        with computing_in(self.precision), listening(self):
            output = step.call(inputs)
        for tap, reference in step.after:
            self.offer(tap, reference)
        # A model may fill a cache and not return it.
        cache = self._cache if (returned := self.caches.returned(output)) is None else returned
        return {**step.carried, "cache": cache, "states": self.script.oracle.states.read()}

    def _as_input(self, name: str, value: Any) -> Any:
        is_cast = not isinstance(value, Tensor) or self.script.oracle.backend.follows_dtype(name, value)
        cast = cast_floats(value, self.precision.dtype) if is_cast else value
        # A model may write into its input, which every pass shares.
        return cast.clone() if cast is value and isinstance(value, Tensor) and value.is_floating_point() else cast

    def offer(self, tap: Tap, reference: Tensor, output: Any = None) -> Tensor:
        """Returns the tensor to go on with."""
        masked = tap.view.masked_rows(reference)
        # What follows the last module, such as a cap on the logits, is computed in that module's dtype.
        if tap.stage.role == Role.OUTPUT:
            self._note_dtype(self._last_dtype)
        sums = [fan_in(self.script.oracle.modules[path]) for path in self.span]
        # A layer's cache is offered after its output, and was computed within it.
        self._longest_sum = max([self._longest_sum if self._is_state(tap) else 0, *sums])
        longest_sum = max(self._longest_sum, self._most_keys)
        offer = TappedTensor(
            tap, tap.view.show(reference), masked, self.span, tap.dtype or self._narrowest, longest_sum, reference
        )
        if isinstance(output, tuple):
            offer.handed_on = [one for one in output if isinstance(one, Tensor) and not one.is_floating_point()]
        offer.is_quantised, self._is_quantised = self._is_quantised, False
        self.span, self._narrowest, self._most_keys = [], self.precision.dtype, 0
        self._last_dtype = offer.dtype
        # Other passes run while this one waits for its answer.
        states = self.script.oracle.states.read()
        port = self.answer(offer)
        self.script.oracle.states.write(states)
        return reference if port is None or not tap.substitute else self.restored(tap, reference, port)

    def _is_state(self, tap: Tap) -> bool:
        return tap.stage.role == Role.STATE or tap.select in KEYS_AND_VALUES

    def restored(self, tap: Tap, reference: Tensor, port: Tensor) -> Tensor:
        masked = tap.view.masked_rows(reference)
        if masked is not None:
            # Padding may hold NaN on either side, which a weight of zero would not keep out.
            shown = tap.view.show(reference)
            port = torch.where(
                masked[..., None], shown.nan_to_num(0, 0, 0), port.reshape(shown.shape).to(reference.dtype)
            )
        # A copy, since a model may write into its activations.
        return tap.view.restore(reference, port.to(reference.dtype, copy=True))

    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = (path, self._calls[path])
        self._calls[path] += 1
        taps = self._taps.get(call, ())
        if self._cache is None:
            self._watch_cache(next(filter(self.caches.is_cache, (*args, *kwargs.values())), None))
        if taps and path:
            self._offer_cached()
        for tap in taps:
            if tap.select == "input":
                given = arguments_by_key(args, kwargs)
                key = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
                if key is not None:
                    given[key] = self.offer(tap, given[key])
                    args, kwargs = tuple(given.pop(at) for at in range(len(args))), given
            elif tap.is_before_call:
                name = tap.select.removeprefix("argument.")
                if isinstance(kwargs.get(name), Tensor):
                    kwargs = kwargs | {name: self.offer(tap, kwargs[name])}
                elif kwargs.get(name) is not None:
                    self.offer(tap, torch.cat(kwargs[name], dim=-1))

        shared = _shared_values(args, kwargs) if taps else []
        output = self.compute(call, forward, args, kwargs)
        # A replay cannot skip a layer that leaves something for later ones, as keys that they share.
        can_be_skipped = not taps or list(map(id, shared)) == list(map(id, _shared_values(args, kwargs)))
        if not path:
            self._cache = self._cache if self._cache is not None else self.caches.returned(output)
            self._offer_cached(has_ended=True)
        self.span.append(path)
        for tap in taps:
            reference = None if tap.is_before_call else selected(output, tap.select)
            if reference is not None:
                if can_be_skipped:
                    self._keep_outline(call, tap, output, reference)
                kept = self.offer(tap, reference, output)
                output = output if kept is reference else with_selected(output, tap.select, kept)
        return output

    def _keep_outline(self, call: tuple[str, int], tap: Tap, output: Any, reference: Tensor) -> None:
        if tap.select == "output" and tap.substitute and reference.is_floating_point():
            # The port's tensor replaces all but the padding, which a convolution or a Fourier layer still reads.
            blank = (
                reference.new_zeros(()).expand(reference.shape)
                if tap.view.masked_rows(reference) is None
                else reference
            )
            if isinstance(output, Tensor):
                self.outlines[call] = (None, blank)
            elif type(output) is tuple and output[0] is reference and all(rest is None for rest in output[1:]):
                self.outlines[call] = ((None,) * (len(output) - 1), blank)

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_truth and call[0] in self.script.exact_modules:
            with computing_in(Precision(torch.float64, throughout=True)):
                return forward(*args, **kwargs)
        # These pick rows of a table by comparing floats, and f64 could pick other rows.
        if current().throughout and call[0] in self.script.oracle.float_pickers:
            with keeping_f32_casts():
                return forward(*args, **kwargs)
        if self.mixed.roundings.inputs or self.mixed.roundings.weights or self.mixed.roundings.sums:
            forward = partial(self._rounding, call[0], forward)
        outer = current().dtype
        dtype = next((dtype for pattern, dtype in self.mixed.modules.items() if fnmatchcase(call[0], pattern)), outer)
        if dtype == outer:
            self._note_dtype(outer)
            return forward(*args, **kwargs)
        with computing_in(replace(current(), dtype=dtype)):
            output = forward(*cast_floats(args, dtype), **cast_floats(kwargs, dtype))
        self._note_dtype(dtype)
        return cast_floats(output, outer)

    def _rounding(self, path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        roundings = self.mixed.roundings
        precision = replace(current(), inputs=roundings.inputs_of(path), weights=roundings.weights, sums=roundings.sums)
        with computing_in(precision):
            output = forward(*args, **kwargs)
        self._note_roundings(*felt_in(roundings, path, self.script.oracle.modules[path]))
        return output

    def _note_roundings(self, *names: str | None) -> None:
        for name in filter(None, names):
            self._is_quantised |= name not in HALVES
            self._note_dtype(HALVES.get(name, torch.float16))

    def _note_dtype(self, dtype: torch.dtype) -> None:
        if dtype != self._narrowest and torch.finfo(dtype).eps > torch.finfo(self._narrowest).eps:
            self._narrowest = dtype

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        roundings = self.mixed.roundings
        if kind == "attention":
            self._note_roundings(roundings.attention, roundings.queries)
            if len(args) > 3 and args[2].ndim == 4:
                self._most_keys = max(self._most_keys, args[2].shape[-2])
            return attend(roundings, function, args, kwargs)
        if kind != "cache":
            return function(*args, **kwargs)
        cache, key, value, *rest = args
        if roundings.cache:
            key, value = (rounded(state, roundings.cache, roundings.cache_scale) for state in (key, value))
            self._note_roundings(roundings.cache)
        if self.mixed.cache:
            key, value = (state.to(self.mixed.cache).to(state.dtype) for state in (key, value))
            self._note_dtype(self.mixed.cache)
        if self._cache is None:
            self._watch_cache(cache)
        return cast_floats(function(cache, key, value, *rest, **kwargs), key.dtype)

    def _watch_cache(self, cache: Any) -> None:
        self._cache = cache
        if self._keeps_history:
            self.caches.keep_history(cache)
        for layer in self._cache_taps:
            for name, slot in self.caches.states_of(cache, layer).items():
                self._stamps[layer, name] = (slot.get(), slot.get()._version)

    def _offer_cached(self, has_ended: bool = False) -> None:
        """Offers the states that have been written since the last tap and, at the end, those that were left alone."""
        for layer in sorted(self._cache_taps):
            slots, waiting = self.caches.states_of(self._cache, layer), []
            for tap in self._cache_taps.pop(layer):
                slot, (before, version) = slots.get(tap.select), self._stamps.get((layer, tap.select), (None, 0))
                if slot and (has_ended or slot.get() is not before or slot.get()._version != version):
                    self._note_dtype(self.mixed.cache or self.precision.dtype)
                    self._note_roundings(*self.mixed.roundings.behind_a_cache())
                    slot.set(self.offer(tap, slot.get()))
                else:
                    waiting.append(tap)
            if waiting:
                self._cache_taps[layer] = waiting
