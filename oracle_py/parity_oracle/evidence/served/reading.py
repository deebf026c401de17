"""Turns a server's replies into transcripts. Where it is unsure which token was meant, a transcript ends there.

A transcript that went on from a wrong token would show a fault that the server does not have.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...backends.transformers.config import rope_switch
from ...engine.instrument import InstrumentedModel
from ...engine.precision import Precision, truth_for
from ...protocol.served import Position, Reply
from ...scripts.media import placeholder_types
from ...scripts.served.queries import Queries, Query
from ...scripts.served.script import Row, ServedScript, Transcript
from .spelling import Spellings

MOST_PASSES = 16
TRUTH = truth_for(torch.bfloat16)


@dataclass
class _Slot:
    """One new token."""

    # Those that the server may mean, the likeliest first.
    candidates: list[int]
    logprob: float | None = None
    others: dict[int, float] = field(default_factory=dict)
    is_listed: bool = True
    is_settled: bool = False


@dataclass
class _Draft:
    transcript: Transcript
    slots: list[_Slot]

    def end_at(self, place: int, chosen: int | None = None) -> None:
        """That place keeps the other tokens that it lists."""
        last = replace(self.slots[place], candidates=[] if chosen is None else [chosen], is_settled=True)
        self.slots[place:] = [last]

    def as_guessed(self, has_every_row: bool) -> Transcript:
        rows = []
        for place, slot in enumerate(self.slots):
            chosen = slot.candidates[0] if slot.candidates and slot.is_listed else None
            own = {} if chosen is None or slot.logprob is None or not slot.is_settled else {chosen: slot.logprob}
            if has_every_row or slot.others or chosen is not None:
                rows.append(Row(place, slot.others | own, chosen))
        generated = [slot.candidates[0] for slot in self.slots if slot.candidates]
        return replace(self.transcript, generated=generated, rows=[*self.transcript.rows, *rows])


def own_prompt(query: Query, reply: Reply) -> list[int] | None:
    """The right tokenisation that the server says it has used. `None` if it could have been either."""
    fitting = [
        prompt
        for prompt in query.prompts
        if (prompt == reply.prompt_ids if reply.prompt_ids else reply.prompt_tokens in (None, len(prompt)))
    ]
    return None if len(fitting) > 1 else (fitting or query.prompts)[0]


class Reader:
    def __init__(
        self,
        oracle: InstrumentedModel,
        queries: Queries,
        lead: float,
        script_of: Callable[[list[Transcript]], ServedScript],
    ) -> None:
        self._config, self._tokenizer = oracle.backend.config, queries.tokenizer
        self._spellings = Spellings(queries.tokenizer, queries.vocabulary_size)
        self._lead, self._script_of = lead, script_of

    def _others(self, position: Position) -> dict[int, float]:
        named = ((self._spellings.candidates(token), token.logprob) for token in position.top)
        return {ids[0]: logprob for ids, logprob in named if len(ids) == 1 and logprob is not None}

    def _draft(self, query: Query, reply: Reply, prompt: list[int]) -> _Draft:
        draft = _Draft(Transcript(query, prompt, query.media[0]), [])
        for place, position in list(enumerate(reply.prompt))[1:]:
            own = {} if position.token.logprob is None else {prompt[place]: position.token.logprob}
            if logprobs := self._others(position) | own:
                draft.transcript.rows.append(Row(place - len(prompt), logprobs))
        for position in reply.generated:
            unlisted = self._spellings.unlisted_before(position.token)
            if unlisted is None:
                break
            draft.slots += [_Slot([token], is_listed=False, is_settled=True) for token in unlisted]
            candidates = list(self._spellings.candidates(position.token))
            draft.slots.append(
                _Slot(candidates, position.token.logprob, self._others(position), True, len(candidates) < 2)
            )
            if not candidates:
                break
        return draft

    def _trim(self, draft: _Draft) -> None:
        """One forward call cannot go on past a picture's placeholder, nor across a switch of RoPE."""
        switch, start = rope_switch(self._config), len(draft.transcript.prompt)
        if switch and start <= switch:
            del draft.slots[switch - start + 1 :]
        guessed = torch.tensor([slot.candidates[0] for slot in draft.slots if slot.candidates], dtype=torch.long)
        for place in placeholder_types(self._config, guessed).nonzero().flatten().tolist()[:1]:
            del draft.slots[place + 1 :]
            draft.slots[place] = replace(draft.slots[place], candidates=[], is_settled=True)

    def _logprobs(self, drafts: list[_Draft], precision: Precision = TRUTH) -> list[Tensor]:
        """For each draft, `[slots, vocabulary]`."""
        script = self._script_of([draft.as_guessed(has_every_row=True) for draft in drafts])
        logprobs = script.computed(precision).whole[0].float().log_softmax(1)
        return list(logprobs.split([len(draft.slots) for draft in drafts]))

    def _settle(self, draft: _Draft, logprobs: Tensor) -> None:
        """As far as the guesses were right. Later ones are guessed anew."""
        error, is_right = 0.0, True
        for place, (slot, row) in enumerate(zip(draft.slots, logprobs, strict=True)):
            guess = slot.candidates[:1]
            if not slot.is_settled:
                slot.candidates = [slot.candidates[at] for at in row[slot.candidates].argsort(descending=True)]
            own = {slot.candidates[0]: slot.logprob} if slot.candidates and slot.logprob is not None else {}
            gaps = [abs(float(row[token]) - logprob) for token, logprob in (slot.others | own).items()]
            error = max([error, *gaps]) if is_right else error
            if is_right and not slot.is_settled:
                if row[slot.candidates[0]] - row[slot.candidates[1]] <= self._lead * error:
                    return draft.end_at(place)
                slot.is_settled = True
            is_right &= guess == slot.candidates[:1]

    def _resolve(self, drafts: list[_Draft]) -> None:
        """Greedy decoding takes the likeliest of the tokens that are spelt alike, so the reference can tell which."""
        for _ in range(MOST_PASSES):
            for draft in drafts:
                self._trim(draft)
            unsure = [draft for draft in drafts if not all(slot.is_settled for slot in draft.slots)]
            if not unsure:
                return
            for draft, logprobs in zip(unsure, self._logprobs(unsure), strict=True):
                self._settle(draft, logprobs)
        for draft in drafts:
            for place in [place for place, slot in enumerate(draft.slots) if not slot.is_settled][:1]:
                draft.end_at(place)
            self._trim(draft)

    def _from_texts(self, pairs: list[tuple[_Draft, str]]) -> None:
        """With only the answer's text, each token is the likeliest that the text allows. That favours the server."""
        for draft, text in pairs:
            ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
            known = [token for token in ids if self._spellings.own_bytes(token)]
            # The last may be cut short by a stop string, or trimmed.
            draft.slots = [
                _Slot([token], is_settled=True) for token in known[: draft.transcript.query.question.new_tokens]
            ]
            self._trim(draft)
        pairs = [(draft, text) for draft, text in pairs if draft.slots]
        drafts = [draft for draft, _ in pairs]
        truths, baselines = (
            self._logprobs(drafts, one) if drafts else [] for one in (TRUTH, Precision(torch.bfloat16))
        )
        for (draft, text), truth, baseline in zip(pairs, truths, baselines, strict=True):
            rest, errors = text.encode(), (truth - baseline).abs().amax(1)
            for place, slot in enumerate(draft.slots):
                options = self._spellings.may_start(rest, is_first=place == 0)
                ranked = truth[place, options].topk(min(2, len(options)))
                best = options[int(ranked.indices[0])] if options else None
                lead = float(ranked.values[0] - ranked.values[1]) if len(options) > 1 else torch.inf
                is_sure = best is not None and [best] == slot.candidates and lead > self._lead * errors[place] / 2
                if not (is_sure and rest.startswith(spelt := self._spellings.own_bytes(slot.candidates[0]))):
                    draft.end_at(place, best)
                    break
                rest = rest.removeprefix(spelt)
            self._trim(draft)

    def _with_nearest_media(self, transcript: Transcript) -> Transcript:
        """Either library's resize is right."""

        def distance(one: Transcript) -> float:
            script = self._script_of([one])
            return float((script.computed(TRUTH).tensor - script.port).norm())

        options = [replace(transcript, media=media) for media in transcript.query.media]
        return min(options, key=distance) if len(options) > 1 else transcript

    def transcripts(self, queries: list[Query], replies: list[Reply]) -> list[Transcript]:
        switch = rope_switch(self._config) or 0
        is_past_switch = max(len(query.prompts[0]) for query in queries) > switch
        drafts, texts = [], []
        for query, reply in zip(queries, replies, strict=True):
            prompt = own_prompt(query, reply)
            if prompt and (len(prompt) > switch) == is_past_switch:
                drafts.append(self._draft(query, reply, prompt))
                texts += [(drafts[-1], reply.text)] if reply.text and not reply.generated and self._tokenizer else []
        self._resolve(drafts)
        self._from_texts(texts)
        made = [draft.as_guessed(has_every_row=False) for draft in drafts]
        return [self._with_nearest_media(transcript) for transcript in made if transcript.rows]
