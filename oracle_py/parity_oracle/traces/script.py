"""The script of a trace: its forward calls, with a tap at each of its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..instrument import Instrumented
from ..passes import Pass
from ..precision import is_rotary
from ..processing import Request
from ..stages import Role, Stage, TokenMargin
from ..states import CROSS_PREFIX, has_token_rows
from ..taps import Step, Tap, View
from ..wire import Offered, read
from . import inputs
from .calls import ABOUT_THE_CACHE, Call, as_argument, follow_cache, token_prefix
from .continuity import forgotten_caches
from .driver import Driver
from .media import Media
from .names import Name, Place, parse
from .positions import Positions
from .processors import Processors
from .tokens import Choices
from .views import CacheRows, LastRows, Logits, Padded


class Stream(Enum):
    """Whose tokens a tensor's rows are, and so whose padding applies."""

    CACHED = auto()
    ENCODER = auto()
    NEITHER = auto()


@dataclass
class Dumped:
    """A trace, and what its map and the flags say of it."""

    tensors: dict[str, Offered]
    # The names of inputs that need not be what transformers would derive.
    trusted: set[str] = field(default_factory=set)
    # The names of tensors that hold only their last tokens.
    last_rows: set[str] = field(default_factory=set)
    request: Request | None = None


class TraceScript:
    exact_rotary = False

    def __init__(self, oracle: Instrumented, dumped: Dumped, processors: Processors) -> None:
        self.oracle, self.dumped, self.processors = oracle, dumped, processors
        self._model, self._prefix = oracle.model, token_prefix(oracle.model)
        self._head = getattr(self._model, "get_output_embeddings", lambda: None)()
        names = parse(list(dumped.tensors))
        self.calls = [Call() for _ in range(max(name.step for name in names) + 1)]
        # By step, the tensors that the model computes.
        self.names: list[dict[Place, Name]] = [{} for _ in self.calls]
        self._token_names = sorted(
            (name for name in names if name.place.role == Role.TOKENS), key=lambda name: name.step
        )
        for name in names:
            self._file(name)
        self._refuse_missing_inputs()
        # The survey fills in the first. It sets the second if the model does not run on the inputs.
        self.streams: dict[Place, Stream] = {}
        self.refusal: InputError | None = None
        self.requested = inputs.against_request(processors, dumped.request, self.calls) if dumped.request else None
        if self.requested:
            self.calls[0].given |= self.requested.left_out
        self._has_states = any(place.role == Role.STATE for places in self.names for place in places)
        self._follow_calls()

    def _file(self, name: Name) -> None:
        if name.place.role == Role.INPUT:
            call, argument = self.calls[name.step], name.place.select
            call.given[argument] = as_argument(self._model, argument, read(self.dumped.tensors[name.text]))
            call.texts[argument] = name.text
        elif name.place.role != Role.TOKENS:
            twin = self.names[name.step].setdefault(name.place, name)
            if twin is not name:
                raise InputError(f"the trace names one tensor twice, as `{twin.text}` and `{name.text}`. Keep one.")

    def _refuse_missing_inputs(self) -> None:
        for step, call in enumerate(self.calls):
            if not call.given.keys() - {*ABOUT_THE_CACHE, *inputs.SWITCHES}:
                first = getattr(self._model, "main_input_name", "input_ids")
                where = f"later step {step}" if step else "the first call"
                raise InputError(
                    f"the trace has no input for {where}. Dump the model's arguments, as `input.{first}` and so on."
                )

    def add_decode_steps(self, count: int) -> None:
        """Their ids are zeros, for the caller to fill in as it chooses them."""
        for _ in range(count):
            self.calls.append(Call({f"{self._prefix}input_ids": torch.zeros(self.calls[0].batch, 1, dtype=torch.long)}))
            self.names.append({})
        self._follow_calls()

    def _follow_calls(self) -> None:
        """Derives all that follows from the calls' tensors."""
        follow_cache(self._model, self.calls)
        self._keeps_history = self._has_states or any(call.dropped for call in self.calls)
        self.media = Media(self._model, self.calls)
        positions = Positions(self._model, self.calls, self.media)
        self._driver = Driver(self.oracle, self.calls, self.media, positions)
        derived = inputs.derived(self._model, self.calls, self.media, positions, self.dumped.trusted)
        # By step: what the model returns, or else its head's output.
        self.logits_names = {
            name.step: name.text
            for places in self.names
            for name in sorted(places.values(), key=lambda name: name.place.role == Role.OUTPUT)
            if self._is_logits(name.place)
        }
        logits: dict[int, Callable[[], Tensor]] = {
            step: partial(read, self.dumped.tensors[name]) for step, name in self.logits_names.items()
        }
        self.choices = self._choices(logits) if self._token_names else None
        fed_back = self.choices.fed_back() if self.choices else {}
        checks = forgotten_caches(self._model, self.calls, logits, fed_back)
        for place, check in self.requested.checks.items() if self.requested else ():
            checks.setdefault(place, check)
        for step, (given, chosen) in fed_back.items():
            checks.setdefault((step, f"{self._prefix}input_ids"), inputs.Check(given, chosen))
        for place, check in derived.items():
            checks.setdefault(place, check).own = check.own
        # By step and argument.
        self.checks: list[dict[str, inputs.Check]] = [{} for _ in self.calls]
        for (step, argument), check in checks.items():
            if self.calls[step].texts.get(argument) not in self.dumped.trusted:
                self.checks[step][argument] = check
        # The oracle keeps its own of a derived input, so all that follows a wrong one inherits the fault.
        wrong = (place for place, check in derived.items() if not check.is_equal())
        self._first_wrong = next(wrong, None)

    def _choices(self, logits: dict[int, Callable[[], Tensor]]) -> Choices:
        parts = [read(self.dumped.tensors[name.text]).long() for name in self._token_names]
        batch = max(self.calls[-1].batch, 1)
        if any(part.numel() % batch for part in parts):
            raise InputError(f"`tokens` must have a row of ids for each of the {batch} rows of the batch.")
        self._token_counts = [part.numel() // batch for part in parts]
        tokens = torch.cat(
            [part.reshape(batch, count) for part, count in zip(parts, self._token_counts, strict=True)], 1
        )
        return Choices(self._model, self.calls, tokens, logits)

    def input_stage(self, step: int, argument: str) -> Stage:
        return Stage.named(Role.INPUT, self.calls[step].texts[argument], step)

    def stage(self, name: Name) -> Stage:
        return Stage.named(Role.HEAD if self._is_logits(name.place) else name.place.role, name.text, name.step)

    def _is_logits(self, place: Place) -> bool:
        if place.role != Role.MODULE:
            return place.role == Role.OUTPUT and place.select == "logits"
        is_head = self._head is not None and self.oracle.modules.get(place.module) is self._head
        return place.select == "output" and (is_head or place.module.endswith("lm_head"))

    def checked_inputs(self) -> set[tuple[int, str]]:
        checked = {(step, argument) for step, checks in enumerate(self.checks) for argument in checks}
        return checked | {(step, "inputs_embeds") for step in range(len(self.calls)) if self.embeddings_tap(step)}

    def input_stages(self, step: int) -> list[tuple[Tap, Tensor]]:
        stages = []
        for argument, check in self.checks[step].items():
            # A port may hold its pixels in its own dtype, whatever it dumps them in.
            tap = Tap(self.input_stage(step, argument), "", substitute=False, dtype=_stored_narrow(check.given))
            stored = tuple(self.dumped.tensors[tap.stage.name].shape)
            stages.append(
                (tap, check.expected.reshape(stored) if check.expected.shape == check.given.shape else check.expected)
            )
        return stages

    def token_stages(self, expected: Tensor | None = None) -> list[tuple[Tap, Tensor]]:
        if self.choices is None:
            return []
        parts = (self.choices.expected() if expected is None else expected).split(self._token_counts, dim=1)
        return [
            (Tap(self.stage(name), "", substitute=False), part.reshape(self.dumped.tensors[name.text].shape))
            for name, part in zip(self._token_names, parts, strict=True)
        ]

    def token_margins(self, stage: Stage) -> list[TokenMargin]:
        at = [name.text for name in self._token_names].index(stage.name)
        start = sum(self._token_counts[:at])
        return self.choices.margins(range(start, start + self._token_counts[at])) if self.choices else []

    def embeddings_tap(self, step: int) -> Tap | None:
        """Embeddings that come with their ids are judged where the model makes them."""
        call = self.calls[step]
        embeddings = call.given.get("inputs_embeds")
        if embeddings is None or "input_ids" not in call.given or call.texts["inputs_embeds"] in self.dumped.trusted:
            return None
        is_merged = inputs.has_merged_embeddings(self._model, call, embeddings)
        owner = self._model.get_decoder() if is_merged else self._model.get_input_embeddings()
        path = next(path for path, module in self.oracle.modules.items() if module is owner)
        view = Padded(tuple(embeddings.shape), call.mask, call.length)
        select = "argument.inputs_embeds" if is_merged else "output"
        return Tap(self.input_stage(step, "inputs_embeds"), path, select, view=view)

    def prepare(self, run: Pass) -> dict[str, Any]:
        return {}

    def step(self, index: int, carried: dict[str, Any]) -> Step | None:
        if index >= len(self.calls):
            return None
        embeddings_tap = self.embeddings_tap(index)
        arguments = self._driver.arguments(index, self.checks[index], from_ids=embeddings_tap is not None)
        step = Step(arguments, [], before=self.input_stages(index), keeps_history=self._keeps_history)
        step.carried = {"features": dict(carried.get("features", {})), "encoded": carried.get("encoded")}
        call = partial(self._driver.call, index, carried.get("cache"), step.carried)
        step.call = self._refuse if self.refusal else call
        step.after = self.token_stages() if index + 1 == len(self.calls) else []
        step.taps += filter(None, [embeddings_tap])
        tables = self.tables(index)
        for name in sorted(
            self.names[index].values(), key=lambda name: (name.place.select != "output", name.place.select)
        ):
            place, tap = name.place, self._tap(name, tables)
            (step.cache_taps.setdefault(place.layer, []) if place.role == Role.STATE else step.taps).append(tap)
        return step

    def _refuse(self, arguments: dict[str, Any]) -> None:
        assert self.refusal
        raise self.refusal

    def _is_table(self, place: Place) -> bool:
        return (
            place.module in self.oracle.modules
            and place.role == Role.MODULE
            and is_rotary(self.oracle.modules[place.module])
        )

    def depends(self, name: Name, tables: list[Name]) -> tuple[Stage, ...]:
        place, wrong = name.place, self._first_wrong
        # A table serves the layers that share its parent.
        serving = [
            table
            for table in tables
            if name not in tables
            and (place.role == Role.STATE or place.module.startswith(table.place.module.rpartition(".")[0]))
        ]
        inherits = (
            wrong is not None and wrong[0] <= name.step and (self._stream(place) == Stream.CACHED or name in tables)
        )
        return (*([self.input_stage(*wrong)] if wrong and inherits else []), *map(self.stage, serving))

    def tables(self, step: int) -> list[Name]:
        return [name for name in self.names[step].values() if self._is_table(name.place)]

    def _tap(self, name: Name, tables: list[Name]) -> Tap:
        place = name.place
        # Rotary tables are the oracle's own, and nothing is computed from what the model returns.
        substitute = name not in tables and place.role != Role.OUTPUT
        return Tap(
            self.stage(name),
            place.module,
            place.select,
            place.call,
            self._view(name),
            substitute,
            self.depends(name, tables),
        )

    def _stream(self, place: Place) -> Stream:
        if place.role == Role.STATE:
            return Stream.ENCODER if place.select.startswith(CROSS_PREFIX) else Stream.CACHED
        return self.streams.get(place, Stream.NEITHER)

    def _view(self, name: Name) -> View:
        call, place, shape = self.calls[name.step], name.place, tuple(self.dumped.tensors[name.text].shape)
        mask, length = (call.mask if self._stream(place) == Stream.CACHED else None), call.length
        if self._stream(place) == Stream.ENCODER:
            mask = self._driver.encoder_mask(name.step)
            length = 0 if mask is None else mask.shape[1]
        if place.role == Role.STATE:
            return CacheRows(shape, mask, length) if has_token_rows(place.select) else View()
        kind = Logits if self._is_logits(place) else LastRows if name.text in self.dumped.last_rows else Padded
        return kind(shape, mask, length)


def _stored_narrow(tensor: Tensor) -> torch.dtype | None:
    return tensor.dtype if tensor.is_floating_point() and tensor.dtype.itemsize == 2 else None
