"""The recorder, which a port's own environment installs without the rest of parity."""

import pickle
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import parity as package
from helpers import ROOT, assert_passes, stages
from parity_recorder import Recorder

# Powers of two, which every float type holds exactly.
VALUES = 2.0 ** np.arange(-2, 4).reshape(2, 3)
DTYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu", "bfloat16", "float16", "complex64"]


def test_it_is_paritys_own_class_and_imports_only_numpy():
    assert package.Recorder is Recorder
    script = (
        "import sys, numpy; known = set(sys.modules); import parity_recorder;"
        "parity_recorder.Recorder().record('a', [1.0]);"
        "print(*{name.split('.')[0] for name in set(sys.modules) - known} - sys.stdlib_module_names)"
    )
    env = {"PYTHONPATH": str(ROOT / "python/recorder")}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "parity_recorder\n"


def test_every_librarys_arrays_keep_their_dtype_and_values(parity, tmp_path):
    import jax.numpy as jnp
    import mlx.core as mx

    recorder, expected = Recorder(), {}
    for name in DTYPES:
        values = VALUES * (1 + 2j) if name == "complex64" else VALUES
        tensor = torch.tensor(values).to(getattr(torch, name))
        array = values.astype(getattr(ml_dtypes, name, name))
        arrays = {"numpy": array.T, "torch": tensor.T, "jax": jnp.asarray(array).T}
        if hasattr(mx, name):
            arrays["mlx"] = mx.array(values.tolist()).astype(getattr(mx, name)).T
        for library, value in arrays.items():
            recorder.record(f"{library}.{name}", value)
            expected[f"{library}.{name}"] = tensor.T.contiguous()
    recorder.record("conjugate", torch.tensor([1 + 2j], dtype=torch.complex128).conj())
    expected["conjugate"] = torch.tensor([1 - 2j])

    for name, tensor in load_file(recorder.save(tmp_path / "trace")).items():
        assert (tensor.dtype, tensor.tolist()) == (expected[name].dtype, expected[name].tolist()), name
    save_file(expected, tmp_path / "expected")
    result = parity("compare", "trace", "expected", "--atol", 0)
    assert_passes(result)
    assert list(stages(result)) == list(expected)


def test_it_records_inside_compiled_jax_each_time_that_runs(tmp_path):
    import jax

    recorder = Recorder()

    @jax.jit
    def forward(hidden):
        return jax.lax.scan(lambda hidden, _: (recorder.record("block", hidden * 2), None), hidden, length=2)[0]

    forward(np.ones(1))
    recorder.next_step()
    forward(-np.ones(1))
    found = {name: tensor.item() for name, tensor in load_file(recorder.save(tmp_path / "trace")).items()}
    assert found == {"block": 2, "block#1": 4, "step.1.block": -2, "step.1.block#1": -4}


def test_with_a_path_it_holds_no_tensor_and_writes_the_same_file(tmp_path):
    def fill(recorder):
        for step in range(64):
            recorder.record("flag", np.array([True]))
            recorder.record("hidden", np.full(1 << 18, step, np.float32))
            recorder.next_step()
        return recorder

    tracemalloc.start()
    streamed = fill(Recorder(tmp_path / "streamed"))
    assert list(tmp_path.iterdir()) == []
    path = streamed.save()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 8
    assert load_file(path)["step.63.hidden"].unique().tolist() == [63]
    assert path.read_bytes() == pickle.loads(pickle.dumps(fill(Recorder()))).save(tmp_path / "held").read_bytes()


def test_a_wrong_argument_is_named():
    with pytest.raises(TypeError, match="`words`: an array of str"):
        Recorder().record("words", ["a"])
    with pytest.raises(TypeError, match="name must be a string"):
        Recorder().record(VALUES, "swapped")
    with pytest.raises(TypeError, match="no `path`"):
        Recorder().save()
