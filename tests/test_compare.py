"""`parity compare`, and every form of tensor file."""

import hashlib
import io
import json
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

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
    assert "default atol = rtol = 1e-4" in result.stdout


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
    ],
    ids=range(7),
)
def test_a_bad_npy_is_refused(compare, contents, words):
    assert_refused(compare({"x": VALUES}, {"x": contents}), "x.npy", words)


def test_other_bad_files_are_refused(parity, tmp_path):
    save_file({"x": VALUES}, tmp_path / "good")
    torch.save({"x": torch.ones(2)}, tmp_path / "pickle.pt")
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:-4])
    (tmp_path / "huge").write_bytes((1 << 50).to_bytes(8, "little") + b"{}")
    (tmp_path / "empty").mkdir()
    with zipfile.ZipFile(tmp_path / "flipped.npz", "w") as archive:
        archive.writestr("x.npy", npy(VALUES))
    (tmp_path / "flipped.npz").write_bytes(
        (tmp_path / "flipped.npz").read_bytes().replace(VALUES.tobytes(), (-VALUES).tobytes())
    )
    refusals = {
        "pickle.pt": "pickles",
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
    assert_passes(parity("compare", "candidate", "reference"))
    write("candidate", {"one": BF16}, sha256="0" * 64)
    assert_refused(parity("compare", "reference", "candidate"), "one.bin", "SHA-256")
    (tmp_path / "candidate/link.bin").symlink_to(tmp_path / "reference/one.bin")
    for outside in ("../reference/one.bin", str(tmp_path / "reference/one.bin"), "link.bin"):
        write("candidate", {"one": BF16}, file=outside)
        assert_refused(parity("compare", "reference", "candidate"), "outside")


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
    names = ["x", "x#1", "x#2", "x#3", "input.pixel_values", "layers.0", "layers.1"]
    save_file(dict.fromkeys(names, VALUES), tmp_path / "expected")
    result = parity("compare", recorder.save(tmp_path / "trace"), "expected", "--atol", 0)
    assert_passes(result)
    assert list(stages(result)) == names
