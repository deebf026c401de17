"""What Rust asks while it judges a server: the next case, and what all cases so far have shown."""

from collections import deque
from dataclasses import dataclass, replace

from ..diagnosis.findings import BelowFloor
from ..diagnosis.served.likely_faults import LikelyFaults
from ..engine.instrument import InstrumentedModel
from ..evidence.served.reading import Reader
from ..protocol import served
from ..protocol.errors import InputError
from ..protocol.messages import Message
from ..protocol.wire import Endpoint
from ..scripts.served.cases import Case, Cases, Demand, trial_prompts
from ..scripts.served.queries import Queries, Query
from .replies import Examination, Replies


@dataclass
class ServedCase:
    name: str
    purpose: str
    questions: list[served.Question]
    is_together: bool
    demand: Demand


@dataclass
class Standing:
    tested: BelowFloor
    shortfall: str | None
    unexercised: list[str]
    tokens: int
    scored_tokens: int


class ServerOracle(Endpoint):
    _cases: Cases
    _case: Case

    def __init__(self, oracle: InstrumentedModel, opening: served.OpenServer) -> None:
        backend = oracle.backend
        is_decoder = backend.can_generate and not backend.token_prefix and "input_ids" in backend.arguments
        if not (is_decoder and backend.output_embeddings()):
            raise InputError("--port openai judges a model that goes on from a prompt, and this one does not.")
        limits, server = opening.limits, opening.server_limits
        self._shared = Examination(oracle, Queries(backend), server, LikelyFaults(limits, server))
        self._reader = Reader(oracle, self._shared.queries, server.spelling_lead, self._shared.script_of)
        self._waiting: deque[Case] = deque()
        self._budget = self._spent = self._rounds = self._tokens = self._scored_tokens = 0

    def handle(self, message: Message) -> object:
        match message:
            case served.TrialPrompts():
                return trial_prompts(self._shared.queries)
            case served.PlanServer(abilities, request, new_tokens, most_tokens, budget):
                self._cases = Cases(self._shared.oracle.backend, self._shared.queries, abilities, most_tokens)
                self._waiting, self._budget = deque(self._cases.planned(request, new_tokens)), budget
                return None
            case served.NextCase(may_sample_on):
                return self._next(may_sample_on)
            case served.ReadReplies(replies):
                transcripts = self._reader.transcripts(self._case.queries, replies)
                self._tokens += sum(len(one.prompt) + len(one.generated) for one in transcripts)
                self._scored_tokens += sum(bool(row.logprobs) for one in transcripts for row in one.rows)
                return Replies(self._shared, self._case, replies, transcripts)
            case served.ReadChosen(questions, replies):
                queries = [Query(question, [list(map(int, question.prompt))]) for question in questions]
                case, apart = Case("chosen", "", queries, is_sample=False), replace(self._shared, cases=[])
                return Replies(apart, case, replies, self._reader.transcripts(queries, replies))
            case served.AskStanding():
                return self._standing()
        raise self.unexpected(message)

    def _is_worth_more(self) -> bool:
        needed = self._shared.faults.standing(self._cases.short).more_needed
        return needed is not None and self._spent < self._budget and needed * self._spent <= self._budget

    def _next(self, may_sample_on: bool) -> ServedCase | None:
        if not self._waiting and may_sample_on and self._is_worth_more():
            self._rounds += 1
            self._waiting.append(self._cases.more(self._rounds))
        if not self._waiting or not self._waiting[0].queries:
            return None
        case = self._case = self._waiting.popleft()
        # A prompt that has to pass a long window is no sampling.
        self._spent += sum(query.length for query in case.queries if not case.name.startswith("past_"))
        return ServedCase(
            case.name, case.purpose, [one.question for one in case.queries], case.is_together, case.demand
        )

    def _standing(self) -> Standing:
        standing = self._shared.faults.standing(self._cases.short)
        shortfall = standing.shortfall and (
            f"the logprobs of {self._scored_tokens} tokens are too few to rule out {standing.shortfall}. "
            f"Raise --token-budget from {self._budget}, or have the server list more logprobs"
        )
        return Standing(standing.tested, shortfall, self._cases.unexercised, self._tokens, self._scored_tokens)
