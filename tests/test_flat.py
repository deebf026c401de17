"""A serving engine's trace: rows of several requests in each step."""

import copy
import random

import pytest
import torch
import transformers

import parity as package
import tracing
from helpers import assert_passes, assert_refused, breach, stages
from paged_engine import PagedEngine


def ids(seed, count):
    return random.Random(seed).choices(range(3, 256), k=count)


def busy_engine(folder, dtype=torch.float32, states_prefixes=True):
    """Chunks beside decoding, padding, two prefix hits, rejected drafts, preemption, and pages used again."""
    engine = PagedEngine(folder, dtype)
    engine.records_cache = True
    engine.step({0: ids(0, 9), 1: ids(1, 14)[:10]}, padding=3)
    engine.step({0: [7], 1: ids(1, 14)[10:], 5: ids(5, 6)}, logits={5: 0})
    for request, donor in ((2, 1), (3, 0)):
        engine.share(request, donor, 8)
    engine.step({2: ids(2, 5), 0: [8, 20, 21, 22], 3: ids(3, 2), 5: ids(6, 3)}, padding=1, logits={0: 4})
    for request, donor in ((2, 1), (3, 0)) if states_prefixes else ():
        engine.recorder.record(f"input.prefix_ids.{request}", ids(donor, 8))
    engine.sequences[0].length -= 2
    engine.release(5)
    engine.step({0: [30], 1: [31], 4: ids(4, 7)})
    engine.step({5: [*ids(5, 6), *ids(6, 3), 9], 2: [32], 4: [33]})
    return engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_honest_engine_passes_under_the_traces_names(judge_trace, tiny, tmp_path, dtype):
    trace = tracing.tensors_of(busy_engine(tiny("llama"), dtype).recorder, tmp_path)
    result = judge_trace(tiny("llama"), trace)
    assert_passes(result)
    judged = [stage["name"] for stage in result.report["cases"][0]["stages"]]
    assert sorted(judged) == sorted(
        name for name in trace if name.endswith("position_ids") or ("input." not in name and ":" not in name)
    )
    assert "prefix hits on another request: 2; rows taken back, as drafts or by preemption: 11" in str(
        result.report["notes"]
    )
    assert result.report["uncovered"] == []


def test_an_unstated_prefix_is_found_by_value_and_taken_on_trust(judge_trace, tiny):
    result = judge_trace(tiny("llama"), busy_engine(tiny("llama"), states_prefixes=False).recorder)
    assert_passes(result)
    assert {"input.prefix_ids.2", "input.prefix_ids.3"} <= set(result.report["trusted"])


def test_a_prefix_from_before_the_recording_needs_its_ids(judge_trace, tiny):
    engine = PagedEngine(tiny("llama"), torch.bfloat16)
    engine.step({0: ids(0, 12)})
    engine.recorder, engine._steps = package.Recorder(), 0
    engine.share(1, 0, 8)
    engine.step({1: ids(1, 3)})
    assert_refused(judge_trace(tiny("llama"), engine.recorder), "begins at position 8", "input.prefix_ids.1")
    engine.recorder.record("input.prefix_ids.1", ids(0, 8))
    assert_passes(judge_trace(tiny("llama"), engine.recorder))


@pytest.mark.parametrize("seed", range(4))
def test_any_wrong_row_is_a_breach_of_its_request_and_position(judge_trace, tiny, tmp_path, seed):
    trace, chance = tracing.tensors_of(busy_engine(tiny("llama")).recorder, tmp_path), random.Random(seed)
    step = chance.choice(["", "step.1.", "step.2.", "step.3.", "step.4."])
    name = step + ["model.layers.0", "model.layers.1:1", "kv.0.key", "kv.1.value"][seed]
    row = chance.choice((trace[f"{step}input.request"] >= 0).nonzero().flatten().tolist())
    trace[name][row] *= 1.01
    found = breach(judge_trace(tiny("llama"), trace, "--no-diagnosis"), name.removesuffix(":1"))
    request, position = (int(trace[f"{step}input.{one}"][row]) for one in ("request", "position_ids"))
    assert (found["request"], found["position"], found["coordinates"][0]) == (request, position, row)
    assert f"request {request}, position {position}" in found["message"]


def other_requests_page(engine):
    engine.sequences[1].pages[1] = engine.sequences[2].pages[0]


def stale_page(engine):
    engine.sequences[1].pages[2] = engine.sequences[0].pages[3]


def beyond_the_end(engine):
    engine.sequences[1].overread = 1


def undropped_drafts(engine):
    engine.sequences[1].overread = 2
    engine.sequences[1].length -= 3
    engine.sequences[1].pages.append(engine.free.pop())


FAULTS = {
    "other-request-cache": (
        other_requests_page,
        "own positions 4 to 7, request 1 attends to what request 2 cached for positions 0 to 3",
    ),
    "stale-page": (
        stale_page,
        "own positions 8 to 11, request 1 attends to what request 0 left for positions 12 to 15",
    ),
    "keys-beyond-end": (
        beyond_the_end,
        "request 1 attends to 1 key beyond its end: what request 0 left for position 14",
    ),
    "drafts-not-dropped": (undropped_drafts, "request 1 attends to its rejected drafts of positions 11 to 12"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_between_requests_is_named(judge_trace, tiny, fault, dtype):
    engine, (plant, detail) = PagedEngine(tiny("llama"), dtype), FAULTS[fault]
    engine.step({0: ids(0, 16), 2: ids(2, 11)})
    last_page = engine.sequences[0].pages[3]
    engine.step({1: ids(1, 9), 2: [5]})
    if fault == "keys-beyond-end":
        engine.sequences[1].pages.append(last_page)
    engine.step({1: ids(7, 4)}, logits={1: 4})
    plant(engine)
    position = engine.sequences[1].length
    engine.step({2: [6], 1: [9]})
    found = breach(judge_trace(tiny("llama"), engine.recorder), "step.3.model.layers.0")
    assert (found["request"], found["position"]) == (1, position)
    assert (found["cause"]["name"], found["cause"]["confirmed"]) == (fault, True), found
    assert detail in found["cause"]["detail"]


def test_a_hit_on_the_wrong_prefix_is_named(judge_trace, tiny):
    engine = PagedEngine(tiny("llama"))
    engine.step({0: ids(0, 9), 1: ids(1, 9)})
    engine.share(2, 1, 8)
    engine.step({2: ids(2, 5), 1: [4]})
    engine.recorder.record("input.prefix_ids.2", ids(0, 8))
    cause = breach(judge_trace(tiny("llama"), engine.recorder), "step.1.model.layers.0")["cause"]
    assert (cause["name"], cause["confirmed"]) == ("other-request-cache", True)


def test_a_fault_of_the_model_keeps_its_cause(judge_trace, tiny):
    engine = PagedEngine(tiny("llama"))
    engine.weights["model.layers.1.mlp.down_proj.weight"] *= 1.1
    engine.step({0: ids(0, 9), 1: ids(1, 7)})
    result = judge_trace(tiny("llama"), engine.recorder, "--keep-going")
    assert breach(result, "model.layers.1")["cause"]["confirmed"]
    assert "1.1" in breach(result)["cause"]["detail"]
    assert (list(stages(result, "fail")), stages(result, "not_run"), result.report["later_breaches"]) == (
        ["model.layers.1"],
        {},
        [],
    )


@pytest.mark.parametrize("slip", [-1, 1, -9])
def test_a_decode_position_that_slips_is_no_draft_and_no_new_request(judge_trace, tiny, slip):
    engine = PagedEngine(tiny("llama"))
    chosen = engine.step({0: ids(0, 5), 1: ids(1, 9)}).argmax(-1).tolist()
    engine.sequences[1].length += slip
    engine.step({0: chosen[:1], 1: chosen[1:]})
    assert breach(judge_trace(tiny("llama"), engine.recorder), "step.1.input.position_ids")["request"] == 1


def test_logits_of_another_row_do_not_pass_for_those_of_some_rows(judge_trace, tiny, tmp_path):
    engine = PagedEngine(tiny("llama"))
    engine.step({0: ids(0, 5), 1: ids(1, 9), 2: ids(2, 4)}, logits={0: 2, 1: 0})
    trace = tracing.tensors_of(engine.recorder, tmp_path)
    assert_passes(judge_trace(tiny("llama"), trace | {"input.logits_to_keep": torch.tensor([3, 4, 17])}))
    trace["output.logits"] = trace["output.logits"][[0, 2]]
    assert breach(judge_trace(tiny("llama"), trace, "--no-diagnosis"), "output.logits")["request"] == 0


def test_a_step_that_lacks_a_tensor_is_incomplete_and_a_misfit_is_refused(judge_trace, tiny, tmp_path):
    trace = tracing.tensors_of(busy_engine(tiny("llama")).recorder, tmp_path)
    result = judge_trace(tiny("llama"), {name: one for name, one in trace.items() if name != "step.3.output.logits"})
    assert (result.code, list(stages(result, "not_run"))) == (2, ["step.3.output.logits"])
    assert_refused(judge_trace(tiny("llama"), trace | {"kv.0.key": trace["kv.0.key"][:7]}), "kv.0.key", "22 rows")
    del trace["step.2.input.request"]
    assert_refused(judge_trace(tiny("llama"), trace), "later step 2 has no `input.request`")


def test_two_outputs_of_an_ordinary_trace_add_up(judge_trace, tiny, tmp_path):
    trace = tracing.tensors_of(tracing.record_calls(tracing.load(tiny("llama")), tracing.prompt_and_steps()), tmp_path)
    for name in [name for name in trace if "layers" in name]:
        trace[f"{name}:1"] = torch.randn_like(trace[name])
        trace[name] = trace[name] - trace[f"{name}:1"]
    assert_passes(judge_trace(tiny("llama"), trace))
    trace["step.1.model.layers.0:1"] *= 1.01
    breach(judge_trace(tiny("llama"), trace, "--no-diagnosis"), "step.1.model.layers.0")


class PerRequestEngine:
    """Any of transformers' models, with a cache object for each request."""

    def __init__(self, folder):
        self.model, self.caches, self.lengths, self.steps = tracing.load(folder), {}, {}, []

    def step(self, new, scratch):
        parts = []
        for request, tokens in new.items():
            recorder, start = package.Recorder(), self.lengths.get(request, 0)
            with torch.no_grad(), recorder.attach(self.model):
                output = self.model(input_ids=torch.tensor([tokens]), cache=self.caches.get(request))
            self.caches[request], self.lengths[request] = output.get("cache"), start + len(tokens)
            part = {name: one[0] for name, one in tracing.tensors_of(recorder, scratch).items() if one.ndim}
            places = torch.arange(start, start + len(tokens))
            parts.append(part | {"input.position_ids": places, "input.request": torch.full_like(places, request)})
        prefix = f"step.{len(self.steps)}." if self.steps else ""
        self.steps.append({prefix + name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def trace(self):
        return {name: tensor for step in self.steps for name, tensor in step.items()}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    kinds = {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
    config = transformers.Qwen3_5TextConfig(**tracing.DECODER, **sizes, **kinds, initializer_range=0.1)
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


@pytest.mark.parametrize("name", ["gemma2", "mixture", "hybrid"])
def test_windows_experts_and_recurrent_states_follow_their_requests(judge_trace, tiny, hybrid, tmp_path, name):
    folder = hybrid if name == "hybrid" else tiny(name)
    engine, apart = PerRequestEngine(folder), PerRequestEngine(folder)
    engine.step({0: ids(0, 20), 1: ids(1, 5)}, tmp_path)
    apart.step({2: ids(0, 11), 0: ids(0, 18)}, tmp_path)
    engine.caches |= apart.caches
    engine.lengths |= apart.lengths
    engine.step({1: ids(3, 6), 2: ids(2, 4), 0: [9]}, tmp_path)
    engine.step({0: [4], 1: [5], 2: [6]}, tmp_path)
    assert_passes(judge_trace(folder, engine.trace()))


@pytest.mark.parametrize(
    ("name", "fault"), [("hybrid", "stale-slot"), ("hybrid", "other-request-state"), ("gemma2", "other-request-cache")]
)
def test_another_requests_state_is_named(judge_trace, tiny, hybrid, tmp_path, name, fault):
    folder = hybrid if name == "hybrid" else tiny(name)
    engine = PerRequestEngine(folder)
    engine.step({0: ids(0, 12), 1: ids(1, 12)}, tmp_path)
    victim = 2 if fault == "stale-slot" else 1
    engine.caches[victim] = copy.deepcopy(engine.caches[0])
    engine.step({2: ids(2, 5)} if victim == 2 else {1: [4], 0: [5]}, tmp_path)
    found = breach(judge_trace(folder, engine.trace()), "step.1.model.layers.0")
    assert (found["request"], found["cause"]["name"], found["cause"]["confirmed"]) == (victim, fault, True), found


def test_an_encoders_requests_are_judged_apart(judge_trace, tiny, tmp_path):
    model, requests = tracing.load(tiny("roberta")), [ids(0, 12), ids(1, 7)]
    trace = {
        "input.request": torch.tensor([0] * 12 + [1] * 7),
        "input.input_ids": torch.tensor([*requests[0], *requests[1]]),
        "input.position_ids": torch.cat([torch.arange(12), torch.arange(7)]) + 2,
        "output.last_hidden_state": torch.cat([model(torch.tensor([one]))[0][0].detach() for one in requests]),
    }
    assert_passes(judge_trace(tiny("roberta"), trace))
