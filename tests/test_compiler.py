"""IREE's compiler as a child process, and what it is asked to compile for."""

import pytest

from helpers import assert_passes, assert_refused, shallow

TEXT = ("run", *shallow("llama"), "--case", "text_only", "--max-new-tokens", 2)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--iree-llvmcpu-target-triple=nonsense", "crashed"),
        ("--iree-no-such-flag", "--iree-no-such-flag"),
        ("--compile-to=input", "wrote no program"),
    ],
)
def test_a_bad_flag_ends_the_run_with_its_report(parity, flag, words):
    result = parity(*TEXT, "--golden", f"--iree-flag={flag}")
    assert_refused(result, "Check any --iree-flag", words, code=3)
    assert result.report["verdict"] == "incomplete"
    assert words in result.report["error"]


def test_each_program_is_stored_once(parity, tmp_path):
    assert_passes(parity(*TEXT, "--golden", env={"XDG_CACHE_HOME": str(tmp_path / "cache")}))
    programs = [entry.read_bytes().split(b"\n", 1)[1] for entry in (tmp_path / "cache/parity/programs").iterdir()]
    assert len(set(programs)) == len(programs) > 0


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_16_bit_port_passes_on_a_cpu_without_16_bit_instructions(parity, dtype):
    assert_passes(parity(*TEXT, "--dtype", dtype, "--iree-flag=--iree-llvmcpu-target-cpu=generic"))


def test_several_slots_pass_on_a_cpu_with_narrow_vectors(parity):
    assert_passes(parity(*TEXT, "--slots", 3, "--iree-flag=--iree-llvmcpu-target-cpu=generic"))
