"""Both steps of the recipe for a GPU's arithmetic, on the CPU."""

import shutil
import sys

import forked
from test_gate import states


def record_without_parity(out):
    sys.modules["parity"] = None
    import gpu_traces

    # Inductor would take a minute to compile for the CPU.
    sys.argv[1:] = [str(out), "--device", "cpu", "--compiler", "eager", "--model", "llama"]
    gpu_traces.main()


def test_every_arithmetic_is_recorded_without_parity_and_passes_in_another_folder(parity, tmp_path):
    forked.call(record_without_parity, tmp_path / "recorded")
    shutil.move(tmp_path / "recorded", tmp_path / "moved")
    gate = parity("gate", "--config", "moved/parity.toml")
    arithmetics = ["f32", "bf16", "f16", "tf32", "flash", "compiled", "fp8"]
    assert states(gate.out) == {f"llama-{name}.safetensors": "PASS" for name in arithmetics}, gate
