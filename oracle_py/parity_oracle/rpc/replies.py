"""What Rust asks of one case's replies: the server's side of each stage, and the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from unittest.mock import patch

import torch
from torch import Tensor

from ..diagnosis.conclusion import Candidate, Cause, Ending, Verdicts
from ..diagnosis.findings import Finding, Shares
from ..diagnosis.hypotheses.differences import Difference
from ..diagnosis.hypothesis import Hypothesis
from ..diagnosis.served import hypotheses, places, prompts
from ..diagnosis.served.context import ServedContext
from ..diagnosis.served.inquiry import ServedInquiry, Setting
from ..diagnosis.served.likely_faults import LikelyFaults
from ..engine.change import Change
from ..engine.instrument import InstrumentedModel
from ..engine.passes import MixedPrecision, TappedTensor
from ..engine.precision import Precision, truth_for
from ..engine.replay import replay
from ..engine.routing.chooser import Chooser, choosing
from ..engine.session import Session
from ..engine.watcher import Watcher
from ..evidence.served.formats import Recognised, recognise
from ..evidence.served.greedy import margins
from ..evidence.served.metric import LogprobMetric
from ..evidence.served.near_ties import DoubtingChooser
from ..evidence.served.reading import TRUTH, own_prompt
from ..evidence.shares import NoiseMetric
from ..protocol import messages, served
from ..protocol.roundings import Roundings
from ..protocol.served import Arithmetic, Reply, ServerLimits
from ..protocol.stages import PlannedStage, Role, Stage
from ..protocol.wire import Endpoint
from ..scripts.served.cases import SHORT, Case
from ..scripts.served.queries import Queries
from ..scripts.served.script import LOGPROBS, ServedScript, Transcript, unrounded
from ..scripts.served.weight_formats import WeightFormat
from .inquiry import Pair
from .session import Arrival, Totals

TOKENS = Stage.named(Role.TOKENS, "tokens", 0)
COARSEST = Arithmetic(torch.bfloat16)


@dataclass
class Examination:
    """What all of a server's cases share."""

    oracle: InstrumentedModel
    queries: Queries
    limits: ServerLimits
    faults: LikelyFaults
    recognised: Recognised = field(default_factory=lambda: Recognised(None, None))
    # The format that the reference has its own weights in.
    adopted: WeightFormat | None = None
    # The cases so far. Only a run's first breach is explained, so by then these have passed.
    cases: list[Case] = field(default_factory=list)
    first_logprobs: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))

    def script_of(self, transcripts: list[Transcript]) -> ServedScript:
        return ServedScript(self.oracle, transcripts, self.limits.lowest_logprob, self.adopted, self.first_logprobs)


@dataclass
class Given:
    stages: list[tuple[PlannedStage, Tensor]]


@dataclass
class Named:
    title: str
    bits: int


@dataclass
class Located:
    sentences: list[str]
    suspect: Cause | None


def _mixed(arithmetic: Arithmetic) -> MixedPrecision:
    inputs: list[tuple[str, str | None]] = [("*", arithmetic.inputs)] if arithmetic.inputs else []
    return MixedPrecision(roundings=Roundings(inputs, attention=arithmetic.attention, decoded_rows=SHORT))


class Replies(Endpoint):
    def __init__(self, shared: Examination, case: Case, replies: list[Reply], transcripts: list[Transcript]) -> None:
        self.shared, self.case, self._replies = shared, case, replies
        self.earlier, shared.cases = shared.cases, [*shared.cases, case]
        self.script = shared.script_of(transcripts) if transcripts else None
        if self.script and not len(shared.first_logprobs):
            shared.first_logprobs = self.script.logprobs
        self._truths: dict[Precision, tuple[Tensor, Chooser]] = {}
        self._pairs: dict[Arithmetic, Pair] = {}
        # Set once the case is judged.
        self.located = Located([], None)

    def handle(self, message: messages.Message) -> object:
        match message:
            case served.AskGiven():
                return self.given()
            case served.UnderArithmetic(arithmetic):
                return self._under(arithmetic)
            case served.RecogniseWeights(adopts):
                return self._recognise(adopts)
            case served.OpenReplies(arithmetic):
                return RepliesInStep(self, arithmetic)
            case served.ExplainPrompt():
                return self._explain_prompt()
            case served.Locate():
                return self.located
        raise self.unexpected(message)

    @cached_property
    def prompt_stage(self) -> tuple[Stage, Tensor, Tensor] | None:
        """With the server's side and the checkpoint's, as far as the server tells what it made of the prompts."""
        pairs = list(zip(self.case.queries, self._replies, strict=True))
        own = [own_prompt(query, reply) or query.prompts[0] for query, reply in pairs]
        if all(reply.prompt_ids for reply in self._replies):
            sides = [reply.prompt_ids or [] for reply in self._replies], own
            port, reference = (torch.tensor([token for ids in side for token in ids]) for side in sides)
            return Stage.named(Role.INPUT, "input.input_ids", 0), port, reference
        if all(reply.prompt_tokens for reply in self._replies):
            counts = torch.tensor([reply.prompt_tokens for reply in self._replies])
            return Stage.named(Role.INPUT, "prompt_tokens", 0), counts, torch.tensor([len(ids) for ids in own])
        return None

    def given(self) -> Given:
        stages = [(self.prompt_stage[0], self.prompt_stage[1])] if self.prompt_stage else []
        if self.script and self.script.is_listed.any():
            stages.append((LOGPROBS, self.script.port))
        if self.script and (chosen := [row.chosen for _, row in self.script.rows if row.chosen is not None]):
            stages.append((TOKENS, torch.tensor(chosen)))
        ids = [stage for stage, _ in stages]
        return Given([(PlannedStage(stage, tuple(ids[:at])), tensor) for at, (stage, tensor) in enumerate(stages)])

    def _under(self, arithmetic: Arithmetic) -> Pair:
        assert self.script
        precision = truth_for(torch.float32) if arithmetic.dtype == torch.float32 else TRUTH
        if precision not in self._truths:
            with choosing(chooser := Chooser()):
                self._truths[precision] = self.script.computed(precision).tensor, chooser
        truth, chooser = self._truths[precision]
        if arithmetic not in self._pairs:
            # Logprobs with few digits fit any arithmetic, and so are no evidence of a fine one.
            written = self.script.written if arithmetic.dtype == COARSEST.dtype else unrounded
            with choosing(Chooser(leader=chooser.made)), patch.object(self.script, "written", written):
                baseline = self.script.computed(Precision(arithmetic.dtype), _mixed(arithmetic)).tensor
            self._pairs[arithmetic] = Pair(truth, baseline)
        return self._pairs[arithmetic]

    def _coarse_metric(self) -> tuple[LogprobMetric, Tensor]:
        assert self.script
        pair, model = self._under(COARSEST), self.shared.faults.limits_for(COARSEST.dtype).noise
        return LogprobMetric(self.script, pair.truth, pair.baseline, COARSEST.dtype, model), pair.truth

    def _recognise(self, adopts: bool) -> Named | None:
        assert self.script
        shared, limits = self.shared, self.shared.faults.limits_for(COARSEST.dtype)
        shared.recognised = recognise(self.script, *self._coarse_metric(), limits, shared.limits.format_reach)
        found = shared.recognised.weight_format
        if found and adopts:
            shared.adopted = self.script.weight_format = found
            self._truths, self._pairs = {}, {}
        return Named(found.title, found.bits) if found else None

    def _by_logprobs(self) -> Iterator[Difference]:
        """The other prompts that have the server's lengths, and under which its logprobs are right."""
        script, queries = self.script, self.case.queries
        if not (script and script.is_listed.any()):
            return
        counts, limits = [reply.prompt_tokens for reply in self._replies], self.shared.faults.limits_for(COARSEST.dtype)
        for other in prompts.other_prompts(self.shared.queries, queries):
            if [len(ids) for ids in other.prompts] != counts:
                continue
            by_query = {id(query): ids for query, ids in zip(queries, other.prompts, strict=True)}
            changed = [replace(one, prompt=by_query[id(one.query)]) for one in script.transcripts]
            with patch.object(script, "transcripts", changed):
                self._truths, self._pairs = {}, {}
                metric, truth = self._coarse_metric()
            if metric.distance(truth) <= 2 * limits.causes.honest_half:
                yield Difference(other.name, other.detail)

    def _explain_prompt(self) -> Cause | None:
        """The stage is exact, so a description that is true of it needs no other proof."""
        assert self.prompt_stage
        for query, reply in zip(self.case.queries, self._replies, strict=True):
            if reply.prompt_ids and reply.prompt_ids not in query.prompts:
                found = prompts.by_ids(self.shared.queries, query, reply.prompt_ids)
                break
            if reply.prompt_tokens and reply.prompt_tokens not in map(len, query.prompts):
                is_known = any(case.name == "tokenisation" for case in self.earlier)
                found = next(self._by_logprobs(), None) or prompts.by_count(query, reply.prompt_tokens, is_known)
                break
        else:
            return None
        limits, (_, port, reference) = self.shared.faults.limits_for(COARSEST.dtype), self.prompt_stage
        metric = NoiseMetric(port, reference, reference, COARSEST.dtype, limits.noise)
        verdicts = Verdicts(metric, reference, limits, is_end_to_end=False, is_in_the_model=False)
        return verdicts.cause([Candidate(Hypothesis(found.name, found.detail, Change()), port)], Ending.EXHAUSTED)


class RepliesInStep(Endpoint):
    """The reference's side of each stage in turn, and the inquiry into the logprobs."""

    _baseline: TappedTensor
    _context: ServedContext

    def __init__(self, replies: Replies, arithmetic: Arithmetic) -> None:
        self._replies, self._shared, self._arithmetic = replies, replies.shared, arithmetic
        self._limits = replies.shared.faults.limits_for(arithmetic.dtype)
        self._stages = iter(replies.given().stages)
        self._session: Session | None = None
        self._findings: list[Finding] = []
        self._inquiry: ServedInquiry | None = None

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Advance():
                planned = next(self._stages, None)
                return self._arrival(planned[0].id, planned[1]) if planned else None
            case messages.AskTotals():
                return Totals(None, None)
            case messages.Supply():
                return None
            case messages.Inquire():
                return self
            case messages.AskShares():
                return self._shares()
            case messages.Search(seconds):
                self._inquiry = self._inquiry or self._open_inquiry()
                return self._inquiry.search(seconds)
            case messages.Evaluate(index) if self._inquiry:
                return Pair(*self._inquiry.evaluate(index))
            case messages.Conclude(passing) if self._inquiry:
                conclusion = self._inquiry.conclude(passing)
                conclusion.notes += self._if_quantised() if conclusion.cause is None else []
                return conclusion
            case messages.Close():
                self._close()
                return None
        raise self.unexpected(message)

    def _run(self, script: ServedScript) -> Session:
        if self._session is None:
            mixed, dtype = _mixed(self._arithmetic), self._arithmetic.dtype
            self._session = session = Session(script, dtype, messages.Passes(), mixed)
            self._watcher = Watcher(session)
            self._baseline = session.advance()["baseline"]
            if session.routing.open:
                with choosing(DoubtingChooser(session.routing.open, self._shared.limits.router_tie)):
                    self._baseline = script.computed(Precision(dtype), mixed)
        return self._session

    def _arrival(self, stage: Stage, port: Tensor) -> Arrival:
        script, dtype = self._replies.script, self._arithmetic.dtype
        if stage.role == Role.INPUT and self._replies.prompt_stage:
            reference = self._replies.prompt_stage[2]
            return Arrival(stage, [], dtype, 0, None, reference, reference)
        assert script
        session = self._run(script)
        truth, baseline = session.offers["truth"], self._baseline
        if stage == TOKENS:
            return Arrival(stage, [], dtype, 0, None, port, port, margins=margins(script, truth, baseline, dtype))
        metric = LogprobMetric(script, truth.tensor, baseline.tensor, dtype, self._limits.noise)
        honest = self._limits.causes.honest_f32 if metric.is_f32 else self._limits.causes.honest_half
        suspect = self._replies.case.suspect if self._replies.earlier else None
        sentences = places.sentences(script, metric, truth.tensor, honest)
        self._replies.located = Located(sentences, Cause(*suspect, confirmed=False) if suspect else None)
        # In f32 the honest error is the order of a sum, which is never the baseline's.
        metric.narrow_to(1.0 if metric.is_f32 else max(metric.distance(truth.tensor), self._shared.limits.least_noise))
        self._context = ServedContext(session, self._watcher, metric)
        return Arrival(stage, [], dtype, baseline.longest_sum, None, truth.tensor, baseline.tensor, truth.tensor)

    def _unadopted(self) -> list[Hypothesis]:
        found = self._shared.recognised.weight_format
        return [hypotheses.quantised(self._context, found)] if found and not self._shared.adopted else []

    def _shares(self) -> Shares:
        context, metric = self._context, self._context.own_metric
        if not self._replies.case.is_sample:
            return Shares()
        try:
            for hypothesis in self._unadopted():
                direction = metric.between(context.truth_under(hypothesis.change), context.truth)
                self._findings.append(
                    Finding(hypothesis, metric.share(metric.between(metric.port, context.truth), direction))
                )
            self._findings = self._findings or self._shared.faults.test(
                context, self._limits, self._replies.case.is_dense
            )
        except Exception as error:  # Rust then counts the stage as not judged.
            return Shares(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
        if self._findings:
            # The evidence may be of all cases together, and so says nothing of this one.
            self._replies.located.suspect = None
        return Shares(self._findings[0].reported() if self._findings else None)

    def _both_sides(self, change: Change) -> tuple[Tensor, Tensor]:
        session = self._context.session
        with choosing(chooser := Chooser()):
            truth = replay(session, change, is_truth=True)
        with choosing(DoubtingChooser(chooser.made, self._shared.limits.router_tie)):
            return truth, replay(session, change, is_truth=False)

    def _open_inquiry(self) -> ServedInquiry:
        case, shared = self._replies.case, self._shared
        is_of_prompts = case.name in ("tokenisation", "chat_template")
        facts = shared.limits.least_noise, bool(self._replies.earlier), is_of_prompts
        setting = Setting(shared.queries, self._unadopted(), self._both_sides, *facts)
        return ServedInquiry(self._context, self._limits, self._findings, setting)

    def _if_quantised(self) -> list[str]:
        bits = self._shared.recognised.bits
        if bits is None or self._replies.earlier or self._shared.recognised.weight_format or not 2.5 < bits < 8.5:
            return []
        return [
            f"If the server's weights are quantised, an error of this size means a precision of about {bits:.0f} bits. "
            "Give its file as --artifact, to judge it on its own weights."
        ]

    def _close(self) -> None:
        if self._session:
            self._watcher.close()
            self._session.close()
        vars(self).clear()
