"""`parity compare`, and every form of tensor file."""

import hashlib
import io
import json
import os
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch

import parity as package
from helpers import BINARY, ROOT, assert_passes, assert_refused, breach, kept, stages

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 8


def npy(array, **options):
    out = io.BytesIO()
    np.lib.format.write_array(out, array, **options)
    return out.getvalue()


def raw_npy(descr, shape, data):
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + data


def notes(result):
    return "\n".join(result.report["notes"])


@pytest.fixture
def compare(parity, tmp_path):
    """Compares a folder of `.npy` files, given as arrays or as bytes, with a safetensors reference."""

    def call(reference, candidate, *words):
        save_file(reference, tmp_path / "reference")
        (tmp_path / "dump").mkdir(exist_ok=True)
        for name, value in candidate.items():
            (tmp_path / f"dump/{name}.npy").write_bytes(value if isinstance(value, bytes) else npy(value))
        return parity("compare", "reference", "dump", *words)

    return call


BF16 = (VALUES.view(np.uint32) >> 16).astype("<u2").tobytes()
SAME = {
    "fortran": npy(np.asfortranarray(VALUES)),
    "big-endian": npy(VALUES.astype(">f4")),
    "both": npy(np.asfortranarray(VALUES.astype(">f8"))),
    "version 2": npy(VALUES, version=(2, 0)),
    "version 3": npy(VALUES, version=(3, 0)),
    "no line end": raw_npy("<f4", VALUES.shape, VALUES.tobytes()).replace(b"}\n", b"} "),
    "python 2": raw_npy("<f4", "(2L, 3L, 4L)", VALUES.tobytes()),
    "batch of one": npy(VALUES[None]),
    **{descr: raw_npy(descr, VALUES.shape, BF16) for descr in ("<V2", "|V2", "bfloat16")},
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_of_npy_holds_the_same_values(compare, form):
    result = compare({"x": VALUES}, {"x": SAME[form]}, "--atol", 0)
    assert_passes(result)
    assert ("read as bf16" in result.stdout) == ("V2" in form or form == "bfloat16")


def test_order_is_the_recorded_one_or_else_natural(parity, compare, tmp_path):
    arrays = dict.fromkeys(("layer.10", "layer.2", "embed"), VALUES)
    assert list(stages(compare(arrays, arrays))) == ["embed", "layer.2", "layer.10"]
    np.savez_compressed(tmp_path / "packed.npz", **arrays)
    result = parity("compare", "packed.npz", "dump")
    assert_passes(result)
    assert list(stages(result)) == list(arrays)
    assert "the default rtol is 1e-4 for f32" in result.stdout


def test_a_breach_stops_the_comparison_unless_told_to_go_on(compare):
    wrong = VALUES.copy()
    wrong[1, 0, 2] += 0.5
    pair = (dict.fromkeys("abcd", VALUES), {"a": VALUES, "b": wrong, "c": VALUES})
    result = compare(*pair)
    first = breach(result, "b")
    assert (first["flat_index"], first["coordinates"], first["max_absolute"], first["mismatches"]) == (
        14,
        [1, 0, 2],
        0.5,
        1,
    )
    assert list(stages(result, "not_run")) == ["c", "d"]
    assert np.array_equal(kept(result, "b", "compare")["actual"], wrong)
    assert list(stages(compare(*pair, "--keep-going"), "fail")) == ["b", "d"]
    assert "missing from the candidate" in breach(compare(*pair, "--atol", 0.5), "d")["message"]


def test_integer_widths_and_equal_infinities_pass(compare):
    mask = np.array([0, -np.inf, np.inf], np.float32)
    assert_passes(compare({"ids": np.arange(3), "mask": mask}, {"ids": np.arange(3, dtype=np.int32), "mask": mask}))


@pytest.mark.parametrize(
    ("reference", "candidate", "words"),
    [
        (1, np.nan, "has NaN where"),
        (1, np.inf, "has an infinity"),
        (np.nan, 1, "reference has NaN"),
        (np.nan, np.nan, "NaN too"),
        (-np.inf, np.inf, "an infinity"),
    ],
)
def test_what_is_not_finite_is_a_breach_that_says_so(compare, reference, candidate, words):
    result = compare({"x": np.float32([0, reference])}, {"x": np.float32([0, candidate])}, "--atol", 1e30)
    assert words in breach(result)["message"]
    assert breach(result)["max_absolute"] == "Infinity"


def test_another_shape_suggests_the_transpose(compare):
    assert "transpose [0, 2, 1] fits" in breach(compare({"x": VALUES}, {"x": VALUES.transpose(0, 2, 1)}))["message"]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (npy(np.array([{}], dtype=object)), "pickled"),
        (raw_npy("<f4", (1 << 40,), b"1234"), "does not fit"),
        (raw_npy("<f4", (1 << 62, 1 << 62, 0), b""), "does not fit"),
        (raw_npy("<f4", (1,) * 17, b"1234"), "17 axes"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "the limit is"),
        (npy(VALUES)[:-1], "cut off"),
        (b"", "not a whole"),
        (npy(np.zeros(2, [("a", "<f4"), ("b", "<i4")])), "records"),
        (raw_npy("<f4", "[" * 5000 + "]" * 5000, b""), "records"),
    ],
    ids=range(9),
)
def test_a_bad_npy_is_refused(compare, contents, words):
    assert_refused(compare({"x": VALUES}, {"x": contents}), "x.npy", words)


def test_other_bad_files_are_refused(parity, tmp_path):
    save_file({"x": VALUES}, tmp_path / "good")
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:-4])
    (tmp_path / "huge").write_bytes((1 << 50).to_bytes(8, "little") + b"{}")
    (tmp_path / "empty").mkdir()
    with zipfile.ZipFile(tmp_path / "flipped.npz", "w") as archive:
        archive.writestr("x.npy", npy(VALUES))
    (tmp_path / "flipped.npz").write_bytes(
        (tmp_path / "flipped.npz").read_bytes().replace(VALUES.tobytes(), (-VALUES).tobytes())
    )
    refusals = {
        "cut": "cut off",
        "huge": "the limit",
        "empty": "no tensor",
        "absent": "cannot read",
        "flipped.npz": "checksum",
    }
    for name, words in refusals.items():
        assert_refused(parity("compare", "good", name), name, words)


def test_capture_folders_are_compared_case_by_case(parity, tmp_path):
    def write(name, cases, **overrides):
        (tmp_path / name).mkdir(exist_ok=True)
        listed = []
        for case, data in cases.items():
            (tmp_path / name / f"{case}.bin").write_bytes(data)
            array = {
                "file": f"{case}.bin",
                "dtype": "bfloat16",
                "shape": [2, 3, 4],
                "sha256": hashlib.sha256(data).hexdigest(),
            }
            listed.append({"name": case, "arrays": {"tower": array | overrides}})
        (tmp_path / name / "manifest.json").write_text(
            json.dumps({"cases": listed} if len(listed) > 1 else {"case": listed[0]})
        )

    write("reference", {"one": BF16, "two": BF16})
    write("candidate", {"two": BF16[::-1], "one": BF16})
    assert breach(parity("compare", "reference", "candidate"), "tower")["case"] == "two"
    write("candidate", {"one": BF16})
    assert "missing" in breach(parity("compare", "reference", "candidate"))["message"]
    (tmp_path / "candidate/unlisted.npy").write_bytes(npy(VALUES))
    result = parity("compare", "candidate", "reference")
    assert_passes(result)
    assert "cases are not in the reference and were not compared: two" in notes(result)
    assert "not compared: two.bin, unlisted" in notes(result)
    write("candidate", {"one": BF16}, sha256="0" * 64)
    assert_refused(parity("compare", "reference", "candidate"), "one.bin", "SHA-256")
    (tmp_path / "candidate/link.bin").symlink_to(tmp_path / "reference/one.bin")
    for outside in ("../reference/one.bin", str(tmp_path / "reference/one.bin"), "link.bin"):
        write("candidate", {"one": BF16}, file=outside)
        assert_refused(parity("compare", "reference", "candidate"), "outside")


def write_capture(folder, values):
    folder.mkdir()
    (folder / "x.bin").write_bytes(values.tobytes())
    arrays = {"x": {"file": "x.bin", "dtype": "float32", "shape": values.shape}}
    (folder / "manifest.json").write_text(json.dumps({"case": {"name": "one", "arrays": arrays}}))


NESTED = {
    "sub/deep/x": lambda folder, values: np.save(folder / "x.npy", values),
    "sub/deep/packed/x": lambda folder, values: np.savez(folder / "packed.npz", x=values),
    "sub/deep/trace/x": lambda folder, values: save_file({"x": values}, folder / "trace.safetensors"),
    "sub/deep/raw/one/x": lambda folder, values: write_capture(folder / "raw", values),
}


@pytest.fixture
def folders(tmp_path):
    """Two dumps that agree at their top, each with an empty sub-folder."""
    for side in ("a", "b"):
        (tmp_path / side / "sub/deep").mkdir(parents=True)
        np.save(tmp_path / side / "top.npy", VALUES)
    return tmp_path / "a/sub/deep", tmp_path / "b/sub/deep"


@pytest.mark.parametrize("stage", NESTED)
def test_folders_that_differ_only_in_a_sub_folder_are_told_apart(parity, folders, stage):
    NESTED[stage](folders[0], VALUES)
    assert "missing from the candidate" in breach(parity("compare", "a", "b"), stage)["message"]
    only_in_the_candidate = parity("compare", "b", "a")
    assert_passes(only_in_the_candidate)
    assert f"were not compared: {stage}" in only_in_the_candidate.stderr

    NESTED[stage](folders[1], VALUES + 1)
    assert breach(parity("compare", "a", "b"), stage)["max_absolute"] == 1
    same = parity("compare", "a", "a")
    assert_passes(same)
    assert list(stages(same)) == [stage, "top"]


def test_no_file_of_a_folder_is_passed_over_in_silence(parity, folders, tmp_path):
    for at, folder in enumerate(folders):
        (torch.ones(2) * at).numpy().tofile(folder / "x.bin")
        (folder / "notes.txt").write_text(str(at))
    assert_refused(parity("compare", "a", "b"), "sub/deep/x.bin", "--ignore")

    np.save(folders[1] / "y.npy", VALUES)
    breach(parity("compare", "b", "a", "--ignore", "*.bin", "--out", "a/earlier"), "sub/deep/y")
    result = parity("compare", "a", "b", "--ignore", "*.bin", "--ignore", "nothing")
    assert_passes(result)
    for words in ("left out sub/deep/x.bin", "earlier/ (a report), sub/deep/notes.txt", "nothing matches no tensor"):
        assert words in notes(result)
    assert parity("compare", "a", "b", "--ignore", "*").code == 2

    (folders[0] / "up").symlink_to(tmp_path / "a")
    assert_refused(parity("compare", "a", "b"), "folders deep")


@pytest.fixture
def compare_torch(parity, tmp_path):
    def call(reference, candidate, *words):
        save_torch({"x": reference.contiguous()}, tmp_path / "reference")
        save_torch({"x": candidate.contiguous()}, tmp_path / "candidate")
        return parity("compare", "reference", "candidate", *words)

    return call


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("small", [torch.full((8, 64), 0.003), 0.003 * noise(64, 512)], ids=["constant", "noise"])
def test_small_values_are_not_zeros_unless_a_given_tolerance_says_so(compare_torch, small):
    small, zeros = small.bfloat16(), torch.zeros_like(small).bfloat16()
    for pair in ((small, zeros), (zeros, small)):
        breach(compare_torch(*pair), "x")
        assert_passes(compare_torch(*pair, "--atol", 0.02, "--rtol", 0.02))
        breach(compare_torch(*pair, "--atol", 0.001), "x")
    assert_passes(compare_torch(small, zeros, "--rtol", 1))
    breach(compare_torch(zeros, small, "--rtol", 1), "x")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_the_default_tolerance_follows_the_scale_and_not_outliers_or_a_mask(compare_torch, scale):
    reference = scale * noise(64, 512)
    reference[:, 7] *= 3000
    reference[:, 200:] = -1e30
    rounding = scale * 0.002 * noise(64, 512, seed=1)
    assert_passes(compare_torch(reference, (reference + rounding).bfloat16()))
    breach(compare_torch(reference, (reference + 25 * rounding).bfloat16()), "x")


FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("name", FP8)
def test_every_fp8_value_is_read_as_torch_reads_it(parity, tmp_path, name):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    numbers = every.view(torch.uint8)[~every.float().isnan()].view(every.dtype)
    for file, value in {"narrow": numbers, "wide": numbers.double(), "every": every}.items():
        recorder = package.Recorder()
        recorder.record("x", value)
        recorder.save(tmp_path / file)
    assert_passes(parity("compare", "wide", "narrow", "--atol", 0))
    assert breach(parity("compare", "every", "every"))["mismatches"] == 256 - len(numbers)


def test_fp8_may_differ_by_its_rounding_and_no_more(compare_torch, compare):
    values, dtype = noise(16, 64), torch.float8_e4m3fn
    assert_passes(compare_torch(values, values.to(dtype)))
    result = compare_torch(values.to(dtype), (1.5 * values).to(dtype))
    breach(result, "x")
    assert kept(result, "x", "compare")["actual"].dtype == dtype

    bits = values.to(dtype).view(torch.uint8).numpy().tobytes()
    result = compare({"x": values.to(dtype).float().numpy()}, {"x": raw_npy("<V1", (16, 64), bits)}, "--atol", 0)
    assert_passes(result)
    assert "read as f8e4m3" in result.stdout


def test_a_complex_tensor_is_judged_by_both_its_parts(compare):
    turns = np.exp(1j * VALUES).astype(np.complex64)
    pairs = np.stack([turns.real, turns.imag], -1)
    for form in (turns, np.asfortranarray(turns.astype(">c16")), pairs):
        assert_passes(compare({"x": turns}, {"x": form}, "--atol", 0))
    result = compare({"x": turns}, {"x": turns.conj()})
    assert breach(result, "x")["coordinates"] == [0, 0, 1, 1]
    assert np.array_equal(kept(result, "x", "compare")["reference"], turns)
    assert "shape" in breach(compare({"x": turns}, {"x": turns.real}))["message"]


def test_equal_empty_tensors_agree_and_prove_nothing_alone(compare):
    empty = np.zeros((0, 4), np.float32)
    assert_refused(compare({"none": empty}, {"none": empty}), "nothing to compare")
    assert_passes(compare({"none": empty, "x": VALUES}, {"none": empty, "x": VALUES}))
    for other in (empty[:, :3], VALUES):
        assert "shape" in breach(compare({"none": empty, "x": VALUES}, {"none": other}), "none")["message"]


def test_a_string_is_named_and_can_be_ignored(parity, tmp_path):
    np.savez(tmp_path / "dump.npz", x=VALUES, prompt=np.array("Hello"))
    assert_refused(parity("compare", "dump.npz", "dump.npz"), "`prompt`", "strings", "--ignore")
    result = parity("compare", "dump.npz", "dump.npz", "--ignore", "prompt")
    assert_passes(result)
    assert "left out prompt" in result.stdout


def test_steps_left_from_an_earlier_dump_are_pointed_out(compare, tmp_path):
    steps = {"logits": VALUES} | {f"step.{step}.logits": VALUES for step in range(1, 12)}
    assert "earlier run" not in compare(steps, steps).stdout
    for step in (10, 11):
        np.save(tmp_path / f"dump/step.{step}.logits.npy", -VALUES)
        os.utime(tmp_path / f"dump/step.{step}.logits.npy", (1e9, 1e9))
    result = compare(steps, {})
    breach(result, "step.10.logits")
    assert "from step.10 on are older" in result.stdout


def test_compare_needs_no_python(tmp_path):
    save_file({"x": VALUES}, tmp_path / "x")
    done = subprocess.run(
        [BINARY, "compare", "x", "x"], cwd=tmp_path, env={"PARITY_PYTHON": "nowhere"}, capture_output=True
    )
    assert done.returncode == 0


@pytest.mark.parametrize("compiler", [["cc", "-x", "c", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]])
def test_the_c_header_writes_what_numpy_and_parity_read(parity, tmp_path, compiler):
    source = """#include "parity_dump.h"
    int main(void) {
        float x[24]; size_t shape[] = {2, 3, 4}; int i;
        for (i = 0; i < 24; i++) x[i] = i / 8.0f;
        return parity_dump(".", "x", PARITY_F32, shape, 3, x) || !parity_dump(".", "../x", PARITY_F32, shape, 3, x);
    }"""
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{ROOT}/include", "-", "-o", "dump"]
    subprocess.run([*compiler, *flags], input=source, text=True, cwd=tmp_path, check=True)
    subprocess.run(["./dump"], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "x.npy"), VALUES)
    save_file({"x": VALUES}, tmp_path / "reference")
    assert_passes(parity("compare", "reference", "."))


def test_the_recorder_takes_numpy_torch_and_mlx_and_attaches_to_mlx(parity, tmp_path):
    import mlx.core as mx
    import mlx.nn

    class Tiny(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [mlx.nn.ReLU(), mlx.nn.Identity()]

        def __call__(self, pixel_values):
            return self.layers[1](self.layers[0](pixel_values))

    recorder, model, changing = package.Recorder(), Tiny(), VALUES.copy()
    for value in (
        changing,
        VALUES.astype(">f4"),
        torch.tensor(VALUES).bfloat16(),
        mx.array(VALUES).astype(mx.bfloat16),
    ):
        recorder.record("x", value)
    changing += 1
    with recorder.attach(model):
        model(mx.array(VALUES))
    model(mx.array(VALUES))
    names = ["x", "x#1", "x#2", "x#3", "input.pixel_values", "layers.0", "layers.1", "output.0"]
    save_file(dict.fromkeys(names, VALUES), tmp_path / "expected")
    result = parity("compare", recorder.save(tmp_path / "trace"), "expected", "--atol", 0)
    assert_passes(result)
    assert list(stages(result)) == names
