"""The worker extension's refusals, on a mock of a worker. `./dev qualify-vllm` runs it in real vLLM."""

import sys
from types import SimpleNamespace as Fields

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from parity_recorder.vllm import WorkerExtension, recording


class Layer(nn.Module):
    def __init__(self, is_whole):
        super().__init__()
        self.mlp, self.is_whole = nn.Linear(4, 4), is_whole

    def forward(self, hidden):
        return (hidden + self.mlp(hidden) if self.is_whole else self.mlp(hidden)), hidden


class Engine(WorkerExtension):
    """Its own one worker."""

    def __init__(self, is_whole=False):
        parallel = Fields(worker_extension_cls="given", pipeline_parallel_size=1)
        self.vllm_config = Fields(model_config=Fields(enforce_eager=True), parallel_config=parallel)
        self.llm_engine, self.model = self, nn.Sequential(Layer(is_whole))
        self.model.compute_logits = lambda hidden: hidden
        rows = {"input_ids": torch.tensor([5, 6, 0]), "positions": torch.tensor([2, 3, 0])}
        self.batch = Fields(
            req_ids=["a"], query_start_loc=torch.tensor([0, 2]), cu_num_logits=torch.tensor([0, 1]), **rows
        )
        self.model_runner = Fields(prepare_inputs=lambda scheduled: self.batch)

    def get_model(self):
        return self.model

    def collective_rpc(self, method, args):
        return [getattr(self, method)(*args)]

    def step(self, **extras):
        request = Fields(req_id="a", prefill_token_ids=[3, 4, 5, 6], num_computed_tokens=2, **extras)
        self.model_runner.prepare_inputs(Fields(scheduled_new_reqs=[request]))
        return self.model.compute_logits(self.model(torch.ones(3, 4))[0][1:2])


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", Fields(__version__="9.9"))
    monkeypatch.setitem(sys.modules, "vllm.distributed", Fields(get_tp_group=lambda: Fields(rank_in_group=0)))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_residual_is_recorded_only_where_the_model_adds_it(tmp_path, is_whole):
    with recording(engine := Engine(is_whole), tmp_path / "trace"):
        engine.step()
    trace = load_file(tmp_path / "trace")
    assert ("0:1" in trace) != is_whole
    assert (trace["input.request"].tolist(), trace["input.prefix_ids.0"].tolist()) == ([0, 0, -1], [3, 4])
    assert "forward" not in vars(engine.model[0])


CHANGES = {
    "9.9 has no `SimpleNamespace.prepare_inputs`": lambda engine: delattr(engine.model_runner, "prepare_inputs"),
    "enforce_eager=True": lambda engine: setattr(engine.vllm_config.model_config, "enforce_eager", False),
    "pipeline_parallel_size": lambda engine: setattr(engine.vllm_config.parallel_config, "pipeline_parallel_size", 2),
}


@pytest.mark.parametrize("words", CHANGES)
def test_an_engine_that_cannot_be_recorded_says_why_at_once(tmp_path, words):
    CHANGES[words](engine := Engine())
    with pytest.raises(RuntimeError, match=words), recording(engine, tmp_path / "trace"):
        pytest.fail("the block ran")


@pytest.mark.parametrize("words", ["cu_num_logits", "lora_request"])
def test_a_problem_in_a_later_step_leaves_the_engine_running_and_no_half_trace(tmp_path, words):
    engine, results = Engine(), []

    def serve():
        engine.step()
        vars(engine.batch).pop(words, None)
        results.append(engine.step(lora_request=words == "lora_request" or None))

    with pytest.raises(RuntimeError, match=words), recording(engine, tmp_path / "trace"):
        serve()
    assert (len(results), list(tmp_path.iterdir())) == (1, [])
