"""The script of a trace: its forward calls, with a tap at each of its tensors."""

import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.instrument import InstrumentedModel
from ..engine.precision import is_rotary
from ..engine.taps import Step, Tap, View
from ..protocol.errors import InputError
from ..protocol.request import Request
from ..protocol.stages import CROSS_PREFIX, Part, Role, Stage, TokenMargin, has_token_rows
from ..protocol.tensors import HeldTensor, read
from . import inputs
from .base import CallScript
from .calls import ABOUT_THE_CACHE, Call, as_argument
from .continuity import forgotten_caches
from .driver import Driver
from .held import Sum
from .names import Name, Place, parse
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

    tensors: dict[str, HeldTensor]
    # The names of inputs that need not be what transformers would derive.
    trusted: set[str] = field(default_factory=set)
    # The names of tensors that hold only their last tokens.
    last_rows: set[str] = field(default_factory=set)


class TraceScript(CallScript):
    calls: list[Call]

    def __init__(self, oracle: InstrumentedModel, dumped: Dumped, request: Request | None = None) -> None:
        super().__init__(oracle, request)
        self.dumped = dumped
        names = parse(list(dumped.tensors), self.backend.path_prefix)
        # The names of tensors that are only part of a module's output, each with that of the other part.
        self.addends: dict[str, str] = {}
        self._token_names = sorted(
            (name for name in names if name.place.role == Role.TOKENS), key=lambda name: name.step
        )
        self._lay_out(names)
        # The survey fills in the first. It sets the second if the model does not run on the inputs.
        self.streams: dict[Place, Stream] = {}
        self.refusal: InputError | None = None
        self.requested = inputs.against_request(self.backend, request, self.calls) if request else None
        if self.requested:
            self.calls[0].given |= self.requested.left_out
        self.driver = Driver(self.backend, self.calls)
        self.calls = self.driver.calls
        has_states = any(place.role == Role.STATE for places in self.names for place in places)
        self._keeps_history = has_states or any(call.dropped for call in self.calls)
        self._check_inputs()

    def _lay_out(self, names: list[Name]) -> None:
        self.calls = [Call() for _ in range(max(name.step for name in names) + 1)]
        # By step, the tensors that the model computes.
        self.names: list[dict[Place, Name]] = [{} for _ in self.calls]
        for name in names:
            self._file(name)
        self._refuse_missing_inputs()

    def held(self, step: int, text: str) -> HeldTensor:
        """The port's tensor for the stage of that name."""
        tensor, addend = self.dumped.tensors[text], self.addends.get(text)
        return tensor if addend is None else Sum(tensor, self.dumped.tensors[addend])

    def part(self, step: int, text: str) -> Part | None:
        """Set where a stage is only some rows of the trace's tensor."""
        return None

    def calls_for_steps(self) -> list[int]:
        """The call that stands for each step of the trace."""
        return list(range(len(self.calls)))

    def chunks(self) -> set[int]:
        """The calls that need not reach the output, as the chunks of a prompt that a later step goes on from."""
        pairs = enumerate(itertools.pairwise(self.calls))
        return {step for step, (call, after) in pairs if call.length > 1 and after.past > 0}

    def unstated(self) -> list[str]:
        """The inputs that the trace lacks, and that were taken from its values."""
        return []

    def notes(self) -> list[str]:
        return []

    def add_up(self, second: Place) -> None:
        """For a module that returns one tensor. An engine returns two, and leaves their sum to the next norm."""
        for names in self.names:
            pair = [names[place].text for place in (replace(second, select="output"), second) if place in names]
            tensors = [self.dumped.tensors[text] for text in pair]
            if len(pair) == 2 and tensors[0].shape == tensors[1].shape and all("float" in one.dtype for one in tensors):
                self.addends[pair[0]] = pair[1]
                del names[second]

    def _file(self, name: Name) -> None:
        if name.place.role == Role.INPUT:
            call, argument = self.calls[name.step], name.place.select
            call.given[argument] = as_argument(self.backend, argument, read(self.dumped.tensors[name.text]))
            call.texts[argument] = name.text
        elif name.place.role != Role.TOKENS:
            twin = self.names[name.step].setdefault(name.place, name)
            if twin is not name:
                raise InputError(f"the trace names one tensor twice, as `{twin.text}` and `{name.text}`. Keep one.")

    def _refuse_missing_inputs(self) -> None:
        for step, call in enumerate(self.calls):
            if not call.given.keys() - {*ABOUT_THE_CACHE, *inputs.SWITCHES}:
                first = self.backend.main_input
                where = f"later step {step}" if step else "the first call"
                raise InputError(
                    f"the trace has no input for {where}. Dump the model's arguments, as `input.{first}` and so on."
                )

    def add_decode_step(self, ids: Tensor, **switches: Tensor) -> None:
        super().add_decode_step(ids, **switches)
        self.names.append({})
        self.checks.append({})

    def _check_inputs(self) -> None:
        driver, trusted = self.driver, self.dumped.trusted
        derived = inputs.derived(self.backend, self.calls, driver.media, driver.positions, trusted)
        # By step: what the model returns, or else its head's output.
        self.logits_names = {
            name.step: name.text
            for places in self.names
            for name in sorted(places.values(), key=lambda name: name.place.role == Role.OUTPUT)
            if self._is_logits(name.place)
        }
        logits: dict[int, Callable[[], Tensor]] = {
            step: partial(read, self.held(step, name)) for step, name in self.logits_names.items()
        }
        self.choices = self._choices(logits) if self._token_names else None
        fed_back = self.choices.fed_back() if self.choices else {}
        checks = self._lost_caches(logits, fed_back)
        for place, check in self.requested.checks.items() if self.requested else ():
            checks.setdefault(place, check)
        for step, (given, chosen) in fed_back.items():
            checks.setdefault((step, f"{self.backend.token_prefix}input_ids"), inputs.Check(given, chosen))
        for place, check in derived.items():
            checks.setdefault(place, check).derived = check.derived
        # By step and argument.
        self.checks: list[dict[str, inputs.Check]] = [{} for _ in self.calls]
        for (step, argument), check in checks.items():
            if self.calls[step].texts.get(argument) not in self.dumped.trusted:
                self.checks[step][argument] = check
        # The oracle keeps its own of a derived input, so all that follows a wrong one inherits the fault.
        wrong = (place for place, check in derived.items() if not check.is_equal())
        self._first_wrong = next(wrong, None)

    def _lost_caches(self, logits: dict[int, Callable[[], Tensor]], fed_back: Container[int]) -> inputs.Checks:
        return forgotten_caches(self.backend, self.calls, logits, fed_back)

    def _choices(self, logits: dict[int, Callable[[], Tensor]]) -> Choices:
        parts = [read(self.dumped.tensors[name.text]).long() for name in self._token_names]
        batch = max(self.calls[-1].batch, 1)
        if any(part.numel() % batch for part in parts):
            raise InputError(f"`tokens` must have a row of ids for each of the {batch} rows of the batch.")
        self._token_counts = [part.numel() // batch for part in parts]
        tokens = torch.cat(
            [part.reshape(batch, count) for part, count in zip(parts, self._token_counts, strict=True)], 1
        )
        return Choices(self.backend, self.calls, tokens, logits)

    def input_stage(self, step: int, argument: str) -> Stage:
        return Stage.named(Role.INPUT, self.calls[step].texts[argument], step)

    def stage(self, name: Name) -> Stage:
        return Stage.named(Role.HEAD if self._is_logits(name.place) else name.place.role, name.text, name.step)

    def _is_logits(self, place: Place) -> bool:
        if place.role != Role.MODULE:
            return place.role == Role.OUTPUT and place.select == "logits"
        return place.select == "output" and place.module in self.oracle.heads

    def checked_inputs(self) -> set[tuple[int, str]]:
        checked = {(step, argument) for step, checks in enumerate(self.checks) for argument in checks}
        return checked | {(step, "inputs_embeds") for step in range(len(self.calls)) if self.embeddings_tap(step)}

    def _input_stages(self, step: int, is_truth: bool) -> list[tuple[Tap, Tensor]]:
        stages = []
        for argument, check in self.checks[step].items():
            # A port may hold its pixels in its own dtype, whatever it dumps them in.
            tap = Tap(self.input_stage(step, argument), "", substitute=False, dtype=_stored_narrow(check.given))
            stored = tuple(self.held(step, tap.stage.name).shape)
            expected = check.expected if is_truth or check.baseline is None else check.baseline
            stages.append((tap, expected.reshape(stored) if expected.shape == check.given.shape else expected))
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
        if (
            embeddings is None
            or call.ids is None
            or "input_ids" not in call.given
            or call.texts["inputs_embeds"] in self.dumped.trusted
        ):
            return None
        is_merged = inputs.has_merged_embeddings(self.backend, call, embeddings)
        owner = self.oracle.model.get_decoder() if is_merged else self.oracle.model.get_input_embeddings()
        path = next(path for path, module in self.oracle.modules.items() if module is owner)
        view = Padded(tuple(embeddings.shape), call.mask, call.length)
        select = "argument.inputs_embeds" if is_merged else "output"
        return Tap(self.input_stage(step, "inputs_embeds"), path, select, view=view)

    def arguments(self, index: int) -> dict[str, Any]:
        return self.driver.arguments(index, self.checks[index], from_ids=self.embeddings_tap(index) is not None)

    def add_taps(self, step: Step, index: int, is_truth: bool) -> None:
        step.before, step.keeps_history = self._input_stages(index, is_truth), self._keeps_history
        step.call = self._refuse if self.refusal else step.call
        step.after = self.token_stages() if index + 1 == len(self.calls) else []
        step.taps += filter(None, [self.embeddings_tap(index)])
        tables = self.tables(index)
        for name in sorted(
            self.names[index].values(), key=lambda name: (name.place.select != "output", name.place.select)
        ):
            place, tap = name.place, self._tap(name, tables)
            (step.cache_taps.setdefault(place.layer, []) if place.role == Role.STATE else step.taps).append(tap)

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
            mask = self.driver.encoder_mask(name.step)
            length = 0 if mask is None else mask.shape[1]
        if place.role == Role.STATE:
            return CacheRows(shape, mask, length) if has_token_rows(place.select) else View()
        kind = Logits if self._is_logits(place) else LastRows if name.text in self.dumped.last_rows else Padded
        return kind(shape, mask, length)


def _stored_narrow(tensor: Tensor) -> torch.dtype | None:
    return tensor.dtype if tensor.is_floating_point() and tensor.dtype.itemsize == 2 else None
