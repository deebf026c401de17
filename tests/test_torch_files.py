"""Dumps that `torch.save` wrote, which parity reads without running their pickles."""

import collections
import os

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

import tracing
from helpers import assert_passes, assert_refused, breach, stages

Pair = collections.namedtuple("Pair", "first second")


def every_kind():
    """What is saved, and the tensors that should be read from it."""
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    plain = {str(dtype)[6:]: grid.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.int32, torch.bool)}
    plain |= {"turned": grid.permute(2, 0, 3, 1), "cut": grid[1, 1:, ::2], "spread": grid[0, 0, :, :1].expand(3, 4, 5)}
    plain |= {"scalar": grid[1, 1, 1, 1], "empty": grid[:0], "complex": torch.complex(grid, -grid)[..., 1:]}
    saved = plain | {
        "parameter": torch.nn.Parameter(grid),
        "numpy": np.asfortranarray(grid.numpy()),
        "ids": [[5, -6, 1 << 40]],
        "layers": collections.OrderedDict({0: (grid + 1, None), 1: [grid + 2, grid + 3]}),
        "output": BaseModelOutput(last_hidden_state=grid + 4),
        "pair": Pair(grid + 5, grid + 6),
        "prompt": "Hello",
    }
    nested = ["layers.0", "layers.1.0", "layers.1.1", "output.last_hidden_state", "pair.0", "pair.1"]
    read = plain | {"parameter": grid, "numpy": grid, "ids": torch.tensor(saved["ids"])}
    return saved, read | {name: grid + 1 + at for at, name in enumerate(nested)}


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_every_kind_of_value_reads_as_torch_loads_it(parity, tmp_path, options):
    saved, read = every_kind()
    if not options:
        saved["fp8"] = read["fp8"] = torch.arange(9.0).to(torch.float8_e4m3fn)
    torch.save(saved, tmp_path / "saved.pt", **options)
    tracing.write_trace(read, tmp_path / "read.safetensors")
    result = parity("compare", "saved.pt", "read.safetensors", "--atol", 0, "--rtol", 0)
    assert_passes(result)
    assert set(stages(result)) == set(read)
    assert "text, and so not compared: prompt" in str(result.report["notes"])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def test_nothing_in_a_file_runs_and_a_bad_one_is_refused(parity, tmp_path):
    torch.save({"call": MakesAFolder(), "x": torch.ones(3)}, tmp_path / "calls.pt")
    assert list(stages(parity("compare", "calls.pt", "calls.pt"), "pass")) == ["x"]
    assert not (tmp_path / "made").exists()

    doubling = [torch.ones(1), "a"]
    for _ in range(40):
        doubling = [doubling, doubling]
    whole = (tmp_path / "calls.pt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(whole[:-40])
    (tmp_path / "flipped.pt").write_bytes(whole.replace(np.ones(3, "f4").tobytes(), np.zeros(3, "f4").tobytes()))
    torch.save({"x": torch.eye(3).to_sparse()}, tmp_path / "sparse.pt")
    torch.save({"x": torch.ones(1).expand(1 << 40)}, tmp_path / "vast.pt")
    torch.save(doubling, tmp_path / "doubling.pt")
    refusals = {"cut": "cut off", "flipped": "checksum", "sparse": "sparse", "vast": "limit", "doubling": "torch file"}
    for name, words in refusals.items():
        assert_refused(parity("compare", f"{name}.pt", f"{name}.pt"), f"{name}.pt", words)


def test_a_file_is_read_whatever_the_length_of_its_name(parity, tmp_path):
    (tmp_path / "dump").mkdir()
    for length in range(1, 60):
        torch.save(torch.ones(2), tmp_path / f"dump/{'x' * length}.pt")
    assert len(stages(parity("compare", "dump", "dump"), "pass")) == 59


def test_a_trace_is_a_file_a_folder_of_tensors_or_a_folder_of_traces(parity, tiny, tmp_path):
    model = tiny("llama")
    trace = tracing.tensors_of(tracing.record_calls(tracing.load(model), tracing.prompt_and_steps()), tmp_path)
    for folder in ("tensors", "traces"):
        (tmp_path / folder).mkdir()
    for name, tensor in trace.items():
        torch.save((tensor,) if "layers" in name else tensor, tmp_path / f"tensors/{name}.pt")
    result = parity("run", "--model", model, "--trace", "tensors")
    assert_passes(result)
    assert "step.1.model.layers.1" in stages(result)

    torch.save(trace, tmp_path / "traces/honest.pt")
    torch.save(trace | {"model.layers.1": trace["model.layers.1"] * 1.01}, tmp_path / "traces/wrong.pth")
    found = breach(parity("run", "--model", model, "--trace", "traces", "--no-diagnosis"), "model.layers.1")
    assert found["case"] == "wrong"
    assert_passes(parity("compare", "traces/honest.pt", "tensors", "--atol", 0, "--rtol", 0))
