"""Finds a dump's inputs and its forward calls, and pairs each call's tensors."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backends.refusals import some_of
from ...engine.instrument import InstrumentedModel
from ...engine.taps import Step
from ...protocol.errors import InputError
from ...protocol.request import Request
from ...protocol.stages import Role
from ...protocol.tensors import HeldTensor, read
from ...scripts.base import CallScript
from ...scripts.calls import ABOUT_THE_CACHE, Call, as_argument
from ...scripts.driver import Driver
from ...scripts.names import Name, parse, without_step
from ..alignment.planning import BAD_ARGUMENTS
from .assignment import Assignment, complete_by_names, complete_head
from .inputs import Guess, Guesser
from .map_text import as_map
from .pieces import Cutter, Piece
from .pool import SAMPLES, Pool
from .step import StepPairer, Walked
from .walk import Terms, are_probabilities

# By the port's dtype: the error within which a tensor is taken for the model's. The contract then judges it.
NEAR = {torch.bfloat16: 0.025, torch.float16: 0.005, torch.float32: 0.001}
# No limit of the contract comes near this many times that.
SURELY_WRONG = 10
# Of the guesses at the inputs, and of those on which the model runs.
MOST_GUESSES, MOST_WALKED = 400, 12


@dataclass
class Pairing:
    map: str
    notes: list[str]


class _Untapped(CallScript):
    def __init__(self, oracle: InstrumentedModel, given: dict[str, Tensor]) -> None:
        super().__init__(oracle, None)
        self.driver = Driver(self.backend, [Call(given, {name: f"input.{name}" for name in given})])

    def add_taps(self, step: Step, index: int, is_truth: bool) -> None:
        pass


def is_foreign(oracle: InstrumentedModel, name: Name) -> bool:
    place = name.place
    if place.role == Role.INPUT:
        return not (oracle.backend.takes(place.select) or place.select in ABOUT_THE_CACHE)
    # A language model's results have names. A port's that have only their places may be anything.
    if place.role == Role.OUTPUT:
        return oracle.backend.has_tokens and place.select.isdigit()
    return place.role == Role.MODULE and place.module not in oracle.modules


class _Pairer:
    def __init__(
        self, oracle: InstrumentedModel, tensors: dict[str, HeldTensor], request: Request | None, dtype: torch.dtype
    ) -> None:
        self._oracle, self._backend, self._tensors, self._near = oracle, oracle.backend, tensors, NEAR[dtype]
        self._names = parse(list(tensors), self._backend.path_prefix)
        self.foreign = [name for name in self._names if is_foreign(oracle, name)]
        # A rule for a name of the first step holds in the later ones, if they have its names.
        later = {without_step(name.text) for name in self._names if name.step and name.place.role != Role.INPUT}
        self._is_stepped = any(name.step for name in self._names) and (not later or not later.isdisjoint(tensors))
        self._request, self.assignment = request, Assignment()
        self._ids = f"input.{self._backend.token_prefix}input_ids"

    def _walk_from(self, guess: Guess) -> tuple[StepPairer, Walked] | None:
        try:
            script = _Untapped(self._oracle, guess.arguments)
        except (*BAD_ARGUMENTS, InputError):
            return None
        shapes = [ids.shape for name, ids in guess.arguments.items() if name.endswith("input_ids")]
        self._pool.cut_for({count for shape in shapes for count in (shape[-1], shape.numel())})
        step = StepPairer(script, 0, {}, self._pool)
        return (step, walked) if (walked := step.past_faults(Terms(self._near))) else None

    def _proves_its_inputs(self, walked: Walked) -> bool:
        """Under wrong inputs, the first block of some list is far off."""
        later_blocks = {block for block in self._oracle.blocks if not block.endswith(".0")}
        return walked.walk.is_result_near and len(walked.far) <= 1 and set(walked.far) <= later_blocks

    def _first_call(self) -> tuple[StepPairer, Walked] | None:
        backend, inputs = self._backend, [name for name in self._names if name.place.role == Role.INPUT]
        named = {
            name.place.select: as_argument(backend, name.place.select, read(self._tensors[name.text]))
            for name in inputs
            if not name.step and name not in self.foreign
        }
        made = backend.processors.run(self._request) if self._request else {}
        guesses = itertools.islice(Guesser(backend, self._pool, named, made).guesses(), MOST_GUESSES)
        walks = ((guess, *found) for guess in guesses if (found := self._walk_from(guess)))
        tried = []
        for guess, step, walked in itertools.islice(walks, MOST_WALKED):
            # A lone result that is far off may come of any input.
            is_told = not guess.sources or (len(self._pool.integers) == 1 and guess.sources.keys() == {"input_ids"})
            if walked.near_count or any(is_told or one.match.error < 0.5 for one in walked.pairs.values()):
                tried.append((guess, step, walked))
            if self._proves_its_inputs(walked):
                break
        if not tried:
            return None
        guess, step, walked = max(tried, key=lambda one: one[2].score)
        self.assignment.inputs |= {f"input.{argument}": (name, []) for argument, name in guess.sources.items()}
        if "input_ids" in made and "input_ids" not in guess.sources | named:
            self.assignment.given["input.input_ids"] = made["input_ids"].tolist()
        return step, step.with_inner_suspects(step.loosened(walked), {})

    def _next_ids(self, index: int, prompt: Call, logits: Tensor) -> list[tuple[Tensor, str | None]]:
        """The port's likeliest token first, and then any that the dump holds."""
        likeliest = logits.reshape(prompt.batch, -1, logits.shape[-1])[:, -1].argmax(-1)
        used = self.assignment.sources()
        own = [
            (ids.flatten(), name)
            for name, ids in self._pool.integers.items()
            if ids.numel() == prompt.batch and name not in used
        ]
        rows = [ids.reshape(prompt.batch, -1) for ids in self._pool.integers.values() if not ids.numel() % prompt.batch]
        listed = [row[:, at] for row in rows for at in (index - 1, prompt.length + index - 1) if at < row.shape[1]]
        options: dict[tuple[int, ...], tuple[Tensor, str | None]] = {}
        for ids, name in [
            *sorted(own, key=lambda one: not one[0].equal(likeliest)),
            *((ids, None) for ids in (likeliest, *listed)),
        ]:
            options.setdefault(tuple(ids.tolist()), (ids, name))
        return list(options.values())

    def _later_calls(self, script: CallScript, first: Walked) -> None:
        """Of a dump that does not mark its steps."""
        prompt, walked = script.driver.calls[0], first
        while (
            (logits := walked.walk.logits) is not None and self._backend.caches.argument and self._unexplained(logits)
        ):
            index, ids = len(script.driver.calls), torch.zeros(prompt.batch, 1, dtype=torch.long)
            script.add_decode_step(ids)
            step, tries = StepPairer(script, index, walked.carried, self._pool), []
            terms = Terms(first.walk.terms.near, self.assignment.pieces(), frozenset(first.pairs))
            for tokens, name in self._next_ids(index, prompt, logits):
                ids.copy_(tokens[:, None])
                if (tried := step.past_faults(terms)) and tried.near_count:
                    tries.append((tried, tokens, name))
                    if tried.is_whole:
                        break
            if not tries:
                return
            # Under other ids the first block is far off, and the later ones may still fit.
            walked, tokens, name = max(tries, key=lambda one: one[0].score)
            ids.copy_(tokens[:, None])
            walked = step.with_inner_suspects(step.loosened(walked), first.pairs)
            if name:
                self.assignment.inputs[f"step.{index}.{self._ids}"] = name, [prompt.batch, 1]
            else:
                self.assignment.given[f"step.{index}.{self._ids}"] = ids.tolist()
            self.assignment.pairs |= {f"step.{index}.{name}": paired for name, paired in walked.pairs.items()}

    def _unexplained(self, logits: Tensor) -> list[str]:
        """The tensors in the shape of logits that are not paired, and are no copy of rows that are."""
        width, used = logits.shape[-1], self.assignment.sources()
        paired = {name: one for name, one in self.assignment.pairs.items() if one.shape[-1] == width}
        is_hidden_too = any(
            not without_step(name).startswith("output.") and without_step(name) not in self._oracle.heads
            for name in paired
        )
        if is_hidden_too and self._is_stepped:
            return []
        known = torch.cat(
            [self._pool.tensor(one.match).reshape(-1, width) for one in paired.values()]
            or [logits[:0].reshape(0, width)]
        )
        # A port may pad its vocabulary, or give each rank a part of it.
        stored = {
            self._pool.shapes[Piece(one.match.pieces[0].source)][-1]
            for one in paired.values()
            if list(one.match.order) == sorted(one.match.order)
        }
        names = []
        for piece, shape in self._pool.shapes.items():
            if (
                piece == Piece(piece.source)
                and piece.source not in used
                and shape[-1:]
                and shape[-1] in {width, *stored}
            ):
                rows = self._pool.values(piece).reshape(-1, shape[-1])[:, :width]
                if not (are_probabilities(rows) or _are_copies(rows, known)):
                    names.append(piece.name)
        return names

    def _ids_of_marked_steps(self, batch: int) -> None:
        """A later step's ids may have another name than the prompt's."""
        renamed = {name for target, (name, _) in self.assignment.inputs.items() if target == self._ids}
        for step in sorted({name.step for name in self._names} - {0}):
            names = [name.text for name in self._names if name.step == step]
            held = {name.text: self._tensors[name.text] for name in self.foreign if name.step == step}
            lone = [name for name, one in held.items() if "int" in one.dtype and torch.Size(one.shape).numel() == batch]
            if not any(without_step(name) in (*renamed, self._ids) for name in names) and len(lone) == 1:
                self.assignment.inputs[lone[0].removesuffix(without_step(lone[0])) + self._ids] = lone[0], [batch, 1]

    def run(self) -> Pairing | None:
        first = [name for name in self._names if not (name.step and self._is_stepped)]
        foreign = set(self.foreign)
        named = {name.text for name in first if name not in foreign and name.place.role in (Role.MODULE, Role.OUTPUT)}
        texts = [*named, *(name.text for name in first if name in foreign)]
        self._pool = Pool({text: self._tensors[text] for text in texts}, Cutter(self._oracle))
        if not (found := self._first_call()):
            return None
        step, walked = found
        rival = step.rival(walked)
        complete_by_names(walked.pairs, self._pool, set(self._oracle.modules))
        self.assignment.pairs |= walked.pairs
        if self._is_stepped:
            self._ids_of_marked_steps(step.script.driver.calls[0].batch)
        else:
            self._later_calls(step.script, walked)
        if len(step.script.driver.calls) == 1:
            complete_head(self.assignment.pairs, self._pool, list(self._oracle.heads))
        is_surely_wrong = any(one.match.error > SURELY_WRONG * self._near for one in self.assignment.pairs.values())
        logits = walked.walk.logits
        if rival:
            _refuse_rivals(walked, rival)
        doubts = [] if logits is None or is_surely_wrong else sorted(set(self._unexplained(logits)) - named)
        # A tensor that has a name of the model's keeps it, whatever its values.
        self.assignment.pairs = {
            target: one
            for target, one in self.assignment.pairs.items()
            if target not in self._tensors and named.isdisjoint(piece.source for piece in one.match.pieces)
        }
        if not (self.assignment.pairs or self.assignment.inputs):
            return None
        return self._pairing(doubts, logits)

    def _pairing(self, doubts: list[str], logits: Tensor | None) -> Pairing:
        sources, count = self.assignment.sources(), len(self.assignment.pairs)
        left = [name.text for name in self.foreign if not {name.text, without_step(name.text)} & sources]
        widths = () if logits is None or not self._is_stepped else (logits.shape[-1],)
        only_later = [name for name in left if without_step(name) not in self._tensors]
        doubts += [name for name in only_later if tuple(self._tensors[name].shape[-1:]) == widths != ()]
        if doubts:
            raise InputError(
                f"{count} tensors were paired with the model's by their values. But {some_of(doubts)} may be "
                "logits too, and no step gives those values. Dump their step's ids, or leave them out."
            )
        ignored = list(dict.fromkeys(map(without_step, left) if self._is_stepped else left))
        foreign = set(self.foreign)
        kept = {name.text for name in self._names if name not in foreign}
        notes = [f"{count} tensors were paired with the model's by their values"]
        notes += [f"{some_of(ignored)} matched nothing, and are not judged"] if ignored else []
        return Pairing(as_map(self.assignment, self._pool, ignored, kept, self._is_stepped), notes)


def _are_copies(rows: Tensor, known: Tensor) -> bool:
    """Of rows that are judged, or of one rank's part of them; perhaps stored in fewer bits."""
    if not len(known) or known.shape[1] % rows.shape[1]:
        return False
    parts = known.reshape(-1, rows.shape[1])[:, :SAMPLES]
    gaps = torch.cdist(
        rows[:, :SAMPLES].nan_to_num(0, 0, 0), parts.nan_to_num(0, 0, 0), compute_mode="donot_use_mm_for_euclid_dist"
    )
    sources = known.reshape(-1, rows.shape[1])[gaps.argmin(1)]
    return any(torch.equal(rows, sources.to(dtype).float()) for dtype in NEAR)


def _refuse_rivals(walked: Walked, rival: Walked) -> None:
    name = rival.far[0]
    right, wrong = (one.pairs[name].match for one in (walked, rival))
    raise InputError(
        f"the dump fits the model in two ways that disagree. `{right.pieces[0].name}` may be {name}, and is right; "
        f"so may `{wrong.pieces[0].name}`, which is {wrong.error:.1%} off. Leave out the tensors that are not the "
        "port's, or ignore them in a map."
    )


def pair(
    oracle: InstrumentedModel, tensors: dict[str, HeldTensor], request: Request | None, dtype: torch.dtype
) -> Pairing | None:
    """None if the trace needs no pairing, or has names of the model's and gains nothing by one."""
    pairer = _Pairer(oracle, tensors, request, dtype)
    if not pairer.foreign or oracle.backend.absent:
        return None
    pairing = pairer.run()
    if pairing is None and len(pairer.foreign) == len(tensors):
        raise InputError(
            f"none of the trace's {len(tensors)} tensors has a name of the model's, and no input among them makes "
            "the model give any other. Check that --model is the port's, and dump its inputs or give --prompt."
        )
    return pairing
