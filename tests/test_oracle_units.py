"""The oracle's engine, evidence and conclusion, without the command."""

import re
from types import SimpleNamespace

import msgspec
import pytest
import torch
import transformers
from torch import nn

from helpers import ROOT
from parity_oracle.backends.base import Backend, nested
from parity_oracle.backends.transformers import hooks
from parity_oracle.diagnosis.conclusion import Candidate, Ending, Verdicts, in_common
from parity_oracle.diagnosis.hypothesis import Hypothesis
from parity_oracle.engine import structure
from parity_oracle.engine.activations import activation_key, is_activation
from parity_oracle.engine.change import Change
from parity_oracle.engine.instrument import InstrumentedModel
from parity_oracle.engine.replay import replay
from parity_oracle.engine.reuse import KeptProducts
from parity_oracle.engine.session import Session
from parity_oracle.engine.taps import Step, Tap
from parity_oracle.evidence.shares import NoiseMetric
from parity_oracle.protocol import messages, wire
from parity_oracle.protocol.errors import MissingError
from parity_oracle.protocol.limits import CauseLimits, Limits, NoiseModel
from parity_oracle.protocol.shares import Share
from parity_oracle.protocol.stages import Role, Stage

NOISE = NoiseModel(1 << 22, 4096, 8, 0.4, 4, 0.5)
CAUSES = CauseLimits(0.15, 3.0, 0.1, 1.5, 1.25, 4.0, 0.02, 0.005)


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class TwoTaps:
    exact_modules = frozenset()

    def __init__(self):
        torch.manual_seed(0)
        self.oracle = InstrumentedModel(Backend(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))))

    def prepare(self, run):
        return {}

    def step(self, index, carried, is_truth):
        taps = [Tap(Stage.named(Role.MODULE, path, 0), path) for path in "01"]
        return None if index else Step({"input": seeded(4, 8)}, self.oracle.backend.call, taps)


@pytest.mark.parametrize(("dtype", "truth"), [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)])
def test_the_truth_and_the_baseline_go_on_from_the_port_and_the_chained_pass_does_not(dtype, truth):
    session = Session(TwoTaps(), dtype, messages.Passes(chained=True))
    first = session.advance()
    assert (first["truth"].tensor.dtype, first["baseline"].tensor.dtype) == (truth, dtype)
    session.supply(torch.zeros(4, 8))
    second = session.advance()
    assert [bool(second[side].tensor.any()) for side in ("truth", "baseline", "chained")] == [False, False, True]
    assert session.advance() == {}
    session.close()


def test_a_replay_feels_its_change_and_leaves_the_model_as_it_was():
    session = Session(TwoTaps(), torch.float32, messages.Passes())
    truth = session.advance()["truth"].tensor
    assert replay(session, Change({"0": lambda forward, x: 2 * forward(x)}), is_truth=True).equal(2 * truth)
    assert replay(session, Change(), is_truth=True).equal(truth)
    session.close()


def test_parts_are_found_by_what_they_do():
    class Vision(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(x)

    assert (is_activation(Vision()), activation_key(Vision())) == (True, "silu")
    assert not any(map(is_activation, [nn.Identity(), nn.Softmax(-1), nn.LayerNorm(4, elementwise_affine=False)]))
    parts = {"layers": nn.ModuleList([nn.Linear(2, 2)]), "top": nn.ModuleDict({"out": nn.Linear(2, 9)})}
    modules = dict(nn.ModuleDict(parts).named_modules())
    assert structure.heads(modules, [modules["top.out"]], ["layers.0"]) == {"top", "top.out"}


def test_dotted_arguments_become_lists_and_dicts():
    assert nested({"a.10": 3, "a.2": 2, "b.c.0": 4, "d": 5}) == {"a": [2, 3], "b": {"c": [4]}, "d": 5}


def test_a_renamed_hook_of_transformers_is_refused(monkeypatch):
    hooks.check_library.__wrapped__()
    monkeypatch.delattr(transformers.PreTrainedModel, "_get_dtype_plan")
    with pytest.raises(MissingError, match="_get_dtype_plan"):
        hooks.check_library.__wrapped__()


def test_rust_and_python_know_the_same_messages():
    sources = "".join((ROOT / f"src/references/oracle/{name}.rs").read_text() for name in ("messages", "served"))
    lists = re.findall(r"^\w+! \{(.*?)^\}", sources, re.M | re.S)
    assert set(re.findall(r"^ +(\w+)", "".join(lists), re.M)) == {
        kind.__name__ for kind in messages.Message.__subclasses__()
    }
    assert wire.decode('{"type": "Token", "token": 7}', []) == messages.Token(7)
    with pytest.raises(msgspec.ValidationError):
        wire.decode('{"type": "Token", "token": "seven"}', [])


TRUTH, FAULT = seeded(256, 64), seeded(256, 64, seed=1)


def metric_of(port):
    return NoiseMetric(port.bfloat16(), TRUTH, TRUTH.bfloat16(), torch.bfloat16, NOISE)


@pytest.mark.parametrize("share", [0, 1])
def test_a_share_sees_a_fault_that_is_smaller_than_rounding(share):
    fault = 1e-3 * FAULT * TRUTH
    metric = metric_of(TRUTH + share * fault)
    found = metric.share(metric.between(metric.port, TRUTH), metric.between(TRUTH + fault, TRUTH))
    assert metric.distance(TRUTH) < 1.5
    assert found.value == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize(
    ("port", "baseline", "shows"),
    [(1, 0, True), (1.45, 0.45, True), (1, 0.7, False), (0.3, -0.7, False), (2, 0, False)],
)
def test_a_fault_shows_beside_the_bias_that_rounding_has_too(port, baseline, shows):
    limits = Limits.__new__(Limits)
    vars(limits).update(misfit=0.35, least_share=0.5, standard_errors=6)
    assert limits.shows(Share(port, baseline, energy=1, variance=1e-4)) == shows


def cause_among(ending, **truths):
    limits = SimpleNamespace(causes=CAUSES)
    verdicts = Verdicts(metric_of(TRUTH + 0.1 * FAULT), TRUTH, limits, is_end_to_end=False, is_in_the_model=True)
    candidates = [Candidate(Hypothesis(name, name, Change()), truth) for name, truth in truths.items()]
    cause = verdicts.cause(verdicts.holding(candidates), ending)
    return cause and (cause.name, cause.confirmed)


@pytest.mark.parametrize("ending", Ending)
def test_only_a_search_that_met_every_rival_confirms(ending):
    is_whole = ending not in (Ending.OUT_OF_TIME, Ending.EXCEPTION)
    assert cause_among(ending, half=TRUTH + 0.05 * FAULT, right=TRUTH + 0.1 * FAULT) == ("right", is_whole)


def test_an_edit_that_explains_too_little_or_has_a_rival_is_not_confirmed():
    assert cause_among(Ending.EXHAUSTED, half=TRUTH + 0.05 * FAULT) is None
    near = TRUTH + 0.1 * FAULT + 1e-4 * TRUTH * seeded(256, 64, seed=2)
    assert cause_among(Ending.EXHAUSTED, one=TRUTH + 0.1 * FAULT, other=near) == ("one", False)


def test_rivals_of_one_name_are_said_in_one_sentence():
    assert (
        in_common(["it is erf GELU; not SiLU", "it is tanh GELU; not SiLU"])
        == "it is either erf or tanh GELU; not SiLU"
    )


@pytest.fixture
def counted_linear():
    kept, calls = KeptProducts(), []
    kept.is_on = True

    def linear(*operands):
        calls.append(operands)
        return torch.nn.functional.linear(*operands)

    return kept, kept.around(linear), calls


def test_a_product_is_reused_only_for_equal_operands(counted_linear):
    kept, linear, calls = counted_linear
    rows, weight = torch.rand(3, 4), torch.rand(5, 4)

    def loaded(stored):
        return kept.mark(stored, stored)

    linear(rows, loaded(weight)).zero_()
    assert torch.equal(linear(rows.clone(), loaded(weight.clone())), rows @ weight.T)
    assert len(calls) == 1

    one_bit = weight.clone()
    one_bit.view(torch.int32)[4, 3] ^= 1
    linear(rows, loaded(one_bit))
    linear(rows.flip(0), loaded(weight))
    linear(rows, loaded(weight), torch.ones(5))
    linear(rows.double(), kept.mark(weight.double(), weight))
    linear(rows, weight.clone())
    linear(rows, loaded(weight).mul_(2))
    assert len(calls) == 7


def test_products_beyond_the_budget_leave_the_first_ones_kept(counted_linear, monkeypatch):
    kept, linear, calls = counted_linear
    weight, inputs = torch.rand(5, 4), torch.rand(3, 1, 4)
    monkeypatch.setattr("parity_oracle.engine.reuse.KEPT_BYTES", 2 * 5 * 4)
    for _ in range(2):
        kept.begin_run()
        for rows in inputs:
            linear(rows, kept.mark(weight, weight))
    assert len(calls) == 3 + 1
