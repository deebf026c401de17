"""What every port must do. A new runtime gets one entry in PORTS."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from helpers import PICTURES, assert_passes, assert_refused, breach, edit_weights, stages
from runtimes.to_gguf import write_gguf
from runtimes.to_mlxcel import iree_arrays, write_capture
from runtimes.to_onnx import export, load, to_int8

PICTURE = ("--image", PICTURES / "small.png", "--prompt", "Hi")


@dataclass
class Run:
    model: Path
    words: tuple
    # The file or folder that holds the port's own weights or results.
    artifact: Path | None = None


def iree(fixtures, model, source):
    return Run(model, ("--port", "iree", "--prompt", "Hi"))


def mlx(fixtures, model, source):
    pytest.importorskip("mlx_vlm")
    return Run(model, ("--port", "mlx", "--prompt", "Hi"))


def mlx_lm(fixtures, model, source):
    path = fixtures("tmp_path") / "mlx"
    pytest.importorskip("mlx_lm").convert(str(source), str(path), quantize=True, q_bits=8, q_group_size=32)
    return Run(model, ("--port", "mlx-lm", "--artifact", path), path / "model.safetensors")


def trace(fixtures, model, source):
    import parity

    port, recorder, path = load(source), parity.Recorder(), fixtures("tmp_path") / "trace.safetensors"
    with recorder.attach(port), torch.no_grad():
        port(input_ids=torch.arange(20)[None])
    recorder.save(path)
    return Run(model, ("--trace", path), path)


def python(fixtures, model, source):
    path = fixtures("tmp_path") / "port.py"
    path.write_text(f"import transformers\nmodel = transformers.LlamaForCausalLM.from_pretrained({str(source)!r})")
    return Run(model, ("--port", "python", "--artifact", path))


def llama_cpp(fixtures, model, source):
    fixtures("monkeypatch").setenv("LLAMA_CPP", str(fixtures("llama_cpp")))
    path = write_gguf(source, fixtures("tmp_path") / "model.gguf", "Q8_0")
    return Run(model, ("--port", "llama.cpp", "--artifact", path), path)


def onnx(fixtures, model, source):
    path = to_int8(export(load(source), fixtures("tmp_path") / "plain.onnx"), fixtures("tmp_path") / "model.onnx")
    return Run(model, ("--port", "onnx", "--artifact", path), path)


def mlxcel(fixtures, model, source):
    path = write_capture(iree_arrays(source, fixtures("tmp_path") / "iree", *PICTURE), fixtures("tmp_path") / "capture")
    return Run(model, ("--port", "mlxcel", "--artifact", path), path / "prefill_logits.bin")


# How each port is set up, the model that it runs, and where it shows a swap in the last decoder layer.
PORTS = {
    "iree": (iree, "youtu_vl", None),
    "mlx": (mlx, "youtu_vl", None),
    "mlx-lm": (mlx_lm, "llama", "weights.model.layers.1.mlp.gate_proj.weight"),
    "trace": (trace, "llama", "model.layers.1"),
    "python": (python, "llama", "model.layers.1"),
    "llama.cpp": (llama_cpp, "llama", "weights.model.layers.1.mlp.gate_proj.weight"),
    "onnx": (onnx, "llama", "weights.model.layers.1.mlp.gate_proj.weight"),
    "mlxcel": (mlxcel, "youtu_vl", "text.lm_head"),
}
WITH_A_FILE = [name for name, (_, _, stage) in PORTS.items() if stage]


@pytest.fixture
def set_up(request, seeded, shared_checkpoint, tmp_path):
    def run(port, edit=None):
        make, family, _ = PORTS[port]
        model = source = seeded(family) if family == "llama" else shared_checkpoint(family)
        if edit:
            source = shutil.copytree(model, tmp_path / "source")
            edit_weights(source, edit)
        return make(request.getfixturevalue, model, source)

    return run


@pytest.fixture
def judge(parity):
    return lambda run, *words: parity("run", "--model", run.model, *run.words, "--max-new-tokens", 2, *words)


def test_every_runtime_is_listed_here(parity):
    choices = re.search(r"possible values: ([^\]]*)", parity("run", "--port", "none").stderr)[1]
    assert {*choices.split(", "), "trace"} == {*PORTS, "stablehlo", "openai"}, (
        "a module and a server have tests of their own"
    )


@pytest.mark.parametrize("port", PORTS)
def test_an_honest_port_passes_and_a_damaged_file_is_refused(set_up, judge, port):
    run = set_up(port)
    result = judge(run)
    assert_passes(result)
    assert result.report["provenance"]["port"]["name"] == port
    assert result.report["uncovered"] == []
    assert any(stage["own_error"] for name, stage in stages(result).items() if name.endswith(("logits", "lm_head")))
    assert {"report.html", "junit.xml", "summary.md"} < {file.name for file in result.out.iterdir()}
    if run.artifact:
        run.artifact.write_bytes(run.artifact.read_bytes()[:-999])
        assert_refused(judge(run), run.artifact.name, "cut off or damaged")


@pytest.mark.parametrize("port", WITH_A_FILE)
def test_a_port_made_from_swapped_weights_fails_where_they_are(set_up, judge, port):
    def swap(tensors):
        gate, up = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    result = judge(set_up(port, swap), "--no-diagnosis")
    breach(result, PORTS[port][2])
    assert stages(result, "pass")


@pytest.mark.parametrize("port", ["mlx-lm", "llama.cpp", "onnx"])
def test_an_honest_runtime_stays_loaded_through_a_hunt(set_up, parity, port):
    run = set_up(port)
    result = parity("hunt", "--model", run.model, *run.words, "--max-inputs", 30, "--max-tokens", 12, "--out", "hunt")
    assert_passes(result)
    assert result.report["provenance"]["port"]["name"] == port
    reached = {edge["kind"] for edge in result.report["hunt"]["edges"] if edge["status"] == "pass"}
    assert {"prompt tokens", "chunks", "tokens"} <= reached
    assert result.report["hunt"]["inputs"] == 30
