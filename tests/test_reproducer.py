"""A failing report may be passed on, so it holds the model's weights only when asked to."""

import shutil
import subprocess
import sys

import numpy as np
import torch
from safetensors.torch import load_file

import tracing
from helpers import PICTURES, breach, edit_weights, kept


def leaked(folder, model):
    """The matrices whose values fill a file under the folder, in any dtype and any order."""
    held = [
        set(tensor.flatten().tolist()) for path in folder.rglob("*.safetensors") for tensor in load_file(path).values()
    ]
    for path in folder.rglob("*.bin"):
        for dtype in (torch.bfloat16, torch.float32):
            held.append(set(torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).tolist()))
    weights = {
        name: set(weight.flatten().tolist())
        for name, weight in load_file(model / "model.safetensors").items()
        if weight.ndim > 1
    }
    return {name for name, values in weights.items() if any(values - {0} == other - {0} for other in held)}


def test_a_traces_reproducer_names_the_weights_and_reads_them_from_the_checkpoint(judge_trace, seeded, tmp_path):
    # transformers fuses the experts as it loads them, so the checkpoint has no tensor of those names.
    model = seeded("mixtral", num_local_experts=2, hidden_size=64, intermediate_size=32)
    port = tracing.load(model)
    port.model.layers[1].self_attn.scaling = 1.0
    trace = tracing.record_calls(port, tracing.prompt_and_steps(0))
    named, copied = (
        judge_trace(model, trace, "--diagnosis-seconds", 0, *flag) for flag in ([], ["--reproducer-weights"])
    )
    breach(named, "model.layers.1")
    assert leaked(named.out, model) == set()
    assert "model.layers.1.self_attn.q_proj.weight" in leaked(copied.out, model)

    subprocess.run([sys.executable, named.out / "reproducer/read_weights.py", tmp_path / "read"], check=True)
    read, expected = (
        load_file(folder / "weights.safetensors") for folder in (tmp_path / "read", copied.out / "reproducer")
    )
    assert (
        read.keys()
        == expected.keys()
        == {f"model.layers.1.{name}" for name, _ in port.model.layers[1].named_parameters()}
    )
    assert all(torch.equal(read[name], expected[name]) for name in read)


def test_a_built_in_ports_reproducer_runs_without_holding_them(parity, checkpoint, tmp_path):
    model, flags = checkpoint("qwen2_vl", "a model"), ("--image", PICTURES / "small.png", "--fault", "activation")
    words = ("run", "--model", "a model", *flags, "--max-new-tokens", 1, "--diagnosis-seconds", 0)
    named, copied = parity(*words), parity(*words, "--reproducer-weights")
    actual = kept(named, breach(named)["stage"])["actual"].flatten()

    def rerun(result, *arguments):
        done = subprocess.run(["sh", result.out / "reproducer/run.sh", *arguments], capture_output=True, text=True)
        output = result.out / "reproducer/actual.output.bin"
        return (
            done.stderr if done.returncode else np.array_equal(np.fromfile(output, np.float32)[: len(actual)], actual)
        )

    assert rerun(named) is True
    assert (leaked(named.out, model), len(leaked(copied.out, model)) > 3) == (set(), True)
    other = shutil.move(model, tmp_path / "other")
    assert rerun(copied) is True
    edit_weights(other, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert "is not the weight that was judged" in rerun(named, other)
