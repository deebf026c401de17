"""Folders that SGLang's own dumper module writes, from a model in the form of SGLang's Llama."""

import importlib.util
import sys
from dataclasses import dataclass
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from helpers import assert_passes, assert_refused, breach, stages
from paged_engine import PagedEngine, Sequence
from runtimes.install import python_of


@dataclass
class ForwardBatch:
    input_ids: torch.Tensor
    positions: torch.Tensor
    seq_lens: torch.Tensor
    req_pool_indices: torch.Tensor
    rids: list[str]
    work: list


@dataclass
class LogitsProcessorOutput:
    next_token_logits: torch.Tensor


@pytest.fixture
def dumper_module(monkeypatch):
    """The rest of SGLang needs a GPU, so the classes that the dumper looks for are the two above."""
    names = {"ForwardBatch": ForwardBatch, "LogitsProcessorOutput": LogitsProcessorOutput}
    names |= {name: type(name, (), {}) for name in ("PPProxyTensors", "UnreducedOutput", "OwedOutput")}
    rest = MagicMock(**names, get_parallel=MagicMock(side_effect=RuntimeError), get_server_args=lambda: None)
    inner = ["managers.io_struct", "runtime_context", "utils", "layers", "layers.logits_processor"]
    inner += [
        "model_executor.forward_batch_info",
        "layers.layer_boundary.output",
        "layers.layer_boundary.residual.stream",
    ]
    for name in ("zmq", "sglang", "sglang.srt", *(f"sglang.srt.{name}" for name in inner)):
        monkeypatch.setitem(sys.modules, name, rest)
    (file,) = python_of("sglang").parents[1].glob("lib/*/site-packages/sglang/srt/debug_utils/dumper.py")
    spec = importlib.util.spec_from_file_location("sglangs_dumper", file)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


class Calls(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.forward = lambda *args, **kwargs: function(self, *args, **kwargs)
        for name, member in members.items():
            self.add_module(name, member)


def sglangs_llama(engine, returns_residual):
    """Its layers used to return the residual, and now leave it to the next norm."""
    stream = {}

    def norm(name):
        def fused(_, hidden, residual=None):
            if residual is None:
                return engine.norm(hidden, name)
            return engine.norm(hidden + residual, name), hidden + residual

        return Calls(fused)

    def layer(index):
        def forward(self, positions, hidden, batch):
            normed, residual = (
                self.input_layernorm(hidden, stream["residual"]) if index else (self.input_layernorm(hidden), hidden)
            )
            normed, stream["residual"] = self.post_attention_layernorm(
                engine.attention(index, normed, positions, batch.work), residual
            )
            return (self.mlp(normed), stream["residual"]) if returns_residual else self.mlp(normed)

        norms = {name: norm(f"model.layers.{index}.{name}") for name in ("input_layernorm", "post_attention_layernorm")}
        return Calls(forward, mlp=Calls(lambda _, hidden: engine.mlp(index, hidden)), **norms)

    def body(self, ids, positions, batch):
        hidden = engine.weights["model.embed_tokens.weight"][ids]
        for one in self.layers:
            hidden = one(positions, hidden, batch)
            hidden = hidden[0] if returns_residual else hidden
        return self.norm(hidden, stream["residual"])[0]

    def whole(self, ids, positions, batch):
        hidden = self.model(ids, positions, batch)[[rows.stop - 1 for rows, _ in batch.work]]
        return LogitsProcessorOutput(engine.linear(hidden, "lm_head"))

    return Calls(whole, model=Calls(body, layers=nn.ModuleList(map(layer, range(2))), norm=norm("model.norm")))


def dump(module, engine, folder, returns_residual=False, before_decoding=lambda: None, **settings):
    settings = {"non_intrusive_mode": "all", "enable_output_console": False} | settings
    dumper = module._Dumper(config=module.DumperConfig(enable=True, dir=str(folder), exp_name="dump_1", **settings))
    dumper.register_non_intrusive_dumper(model := sglangs_llama(engine, returns_residual))

    def step(**new):
        ids, positions, work = [], [], []
        for name, tokens in new.items():
            sequence = engine.sequences.setdefault(name, Sequence())
            work.append((slice(len(ids), len(ids) + len(tokens)), sequence))
            ids += tokens
            positions += range(sequence.length, sequence.length + len(tokens))
            sequence.length += len(tokens)
        lengths = torch.tensor([sequence.length for _, sequence in work])
        batch = ForwardBatch(torch.tensor(ids), torch.tensor(positions), lengths, torch.arange(len(new)), [*new], work)
        model.forward(batch.input_ids, batch.positions, batch)
        dumper.step()

    step(first=list(range(10, 19)), second=list(range(30, 36)))
    engine.share("third", "first", 8)
    step(third=[50, 51, 52])
    before_decoding()
    step(third=[7], first=[8], second=[9])
    return folder


@pytest.mark.parametrize("returns_residual", [False, True])
def test_the_dumpers_folder_is_judged_as_it_is(parity, tiny, tmp_path, dumper_module, returns_residual):
    engine = PagedEngine(tiny("llama"), torch.bfloat16)
    # With no norms in the dump, a layer's two outputs are all there is.
    settings = {"filter": "'norm' not in name"} if returns_residual else {}
    folder = dump(dumper_module, engine, tmp_path / "dumps", returns_residual, **settings)
    result = parity("run", "--model", tiny("llama"), "--trace", folder)
    assert_passes(result)
    assert {"model.layers.0", "step.1.model.layers.1", "step.2.output.logits"} <= stages(result).keys()
    assert "0 is first, 1 is second, 2 is third" in str(result.report["notes"])


def test_a_fault_is_found_and_a_thin_dump_is_refused(parity, tiny, tmp_path, dumper_module):
    engine = PagedEngine(tiny("llama"))

    def plant():
        engine.sequences["second"].pages[0] = engine.sequences["first"].pages[1]

    folder = dump(dumper_module, engine, tmp_path / "faulty", before_decoding=plant) / "dump_1"
    found = breach(parity("run", "--model", tiny("llama"), "--trace", folder), "step.2.model.layers.0")
    assert (found["request"], found["position"], found["cause"]["name"]) == (1, 6, "other-request-cache")

    for file in folder.glob("step=1___*"):
        file.unlink()
    assert_refused(parity("run", "--model", tiny("llama"), "--trace", folder), "step 1", "--disable-cuda-graph")
    folder = dump(dumper_module, PagedEngine(tiny("llama")), tmp_path / "core", non_intrusive_mode="core")
    assert_refused(parity("run", "--model", tiny("llama"), "--trace", folder), "DUMPER_NON_INTRUSIVE_MODE=all")
