"""The main job: a built-in port against the live oracle."""

import hashlib
import json
import subprocess

import numpy as np
import PIL.Image
import pytest
import torch

from helpers import (
    BINARY,
    FAMILIES,
    PICTURES,
    assert_exact_tokens,
    assert_passes,
    assert_refused,
    breach,
    edit_json,
    edit_weights,
    kept,
    shallow,
    stages,
    texture,
)


def test_the_main_command_passes_from_any_folder_with_no_variable_set(tmp_path):
    done = subprocess.run(
        [BINARY, "run", "--family", "qwen2_5_vl"], cwd=tmp_path, env={}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "reports").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["junit.xml", "report.html", "report.json", "summary.md"]
    report = json.loads((folder / "report.json").read_text())
    assert (report["schema"], report["verdict"], report["first_breach"]) == (1, "pass", None)
    assert {"cpu", "contract", "port", "oracle", "checkpoint", "inputs"} <= report["provenance"].keys()

    assert report["provenance"]["seconds"].keys() == {
        "total",
        "port",
        "oracle",
        "compiling",
        "python_start",
        "below_floor",
        "stages",
    }

    case = next(case for case in report["cases"] if case["name"] == "multi_window")
    names = [stage["name"] for stage in case["stages"]]
    assert names[:11] == [
        *("image.0.resized", "patches", "grid", "window_index", "cu_window_seqlens", "cu_seqlens"),
        *("input_ids", "position_ids", "vision.rope", "vision.embed", "vision.layer.0"),
    ]
    assert names[42:48] == ["vision.merger", "vision.features", "embeddings", "text.layer.0", "kv.0.key", "kv.0.value"]
    assert names[-2:] == ["decode.4.logits", "tokens"]
    assert [s["name"] for s in case["stages"] if s.get("label") == "full"] == [
        f"vision.layer.{n}" for n in (7, 15, 23, 31)
    ]
    answers = [answer["steps"] for case in report["cases"] for answer in case["answers"]]
    assert all(step["token"] == step["reference"] == step["chained"] for steps in answers for step in steps)
    assert len({step["token"] for steps in answers for step in steps}) > 20, "the fixture's tokens vary"


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_every_family_passes_its_whole_case_list_with_exact_tokens(parity, family):
    result = parity("run", *shallow(family))
    assert_passes(result)
    assert_exact_tokens(result)
    assert {"tokens@repeat", "decode.0.kv.1.value@reuse"} <= stages(result).keys()


# f16 has the same graphs in another type, so one family stands for each kind of block. `./dev calibrate` runs them all.
@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, "bf16") for family in FAMILIES), *((family, "f16") for family in ("qwen2_5_vl", "youtu_vl", "qwen3"))],
)
def test_every_family_passes_in_16_bits(parity, family, dtype):
    case = "two_images" if family in FAMILIES[:6] else "text_only"
    result = parity("run", *shallow(family), "--case", case, "--dtype", dtype, "--keep-tensors")
    assert_passes(result)
    assert kept(result, "text.layer.0", case)["actual"].dtype == {"bf16": torch.bfloat16, "f16": torch.float16}[dtype]


def test_a_breach_stops_both_sides_and_keeps_the_tensors(parity):
    result = parity("run", "--family", "qwen2_5_vl", "--fault", "full-attention-everywhere")
    first = breach(result, "vision.layer.0")
    case = next(case for case in result.report["cases"] if case["name"] == "multi_window")
    assert [stage["status"] for stage in case["stages"]] == ["pass"] * 10 + ["fail"] + ["not_run"] * 45
    assert {stage["status"] for stage in result.report["cases"][-1]["stages"]} == {"not_run"}
    on_disk = {path.stem for path in (result.out / "tensors/multi_window").iterdir()}
    assert on_disk == {stage["name"] for stage in case["stages"][:11]}

    tensors = kept(result, "vision.layer.0", "multi_window")
    assert tensors["actual"].flatten()[first["flat_index"]] == first["actual"]
    assert (tensors["actual"] - tensors["reference"]).abs().max() == pytest.approx(first["max_absolute"])
    for shown in (
        f"flat index {first['flat_index']} at {first['coordinates']}",
        f"{first['mismatches']} of",
        result.out,
    ):
        assert str(shown) in result.stdout

    assert first["part"] == "attention"
    subprocess.run(["sh", result.out / "reproducer/run.sh"], check=True)
    rerun = np.fromfile(result.out / "reproducer/actual.output.bin", np.float32)
    assert np.array_equal(rerun[: tensors["actual"].numel()], tensors["actual"].flatten())


def test_keep_going_lists_what_is_wrong_in_itself_and_nothing_inherited(parity):
    def run(fault):
        return parity("run", *shallow("qwen2_5_vl"), "--case", "multi_window", "--fault", fault, "--keep-going")

    assert list(stages(run("full-attention-everywhere"), "fail")) == ["vision.layer.0", "vision.layer.2"]
    assert list(stages(run("resize-filter"), "fail")) == ["image.0.resized"]
    restored = run("window-restore")
    assert list(stages(restored, "fail")) == ["vision.features"]
    assert stages(restored)["logits"]["total_error"] > 1e4 * stages(restored)["logits"]["own_error"]

    routed = run("position-routing")
    assert list(stages(routed, "fail")) == ["position_ids"]
    assert stages(routed, "not_run")["text.layer.1"]["reason"] == "it depends on position_ids, which failed"
    assert "vision.merger" in stages(routed, "pass")


def test_a_16_bit_breach_says_whether_it_is_function_or_precision(parity):
    def first(fault):
        return breach(parity("run", *shallow("llama"), "--case", "text_only", "--dtype", "bf16", "--fault", fault))

    assert first("bf16-accumulator")["kind"] == "precision"
    assert first("gqa-order")["kind"] == "function"


def test_a_fixed_gate_that_the_reference_misses_itself_is_called_unreachable(parity):
    words = ("run", *shallow("llama"), "--case", "text_only", "--dtype", "bf16")
    result = parity(*words, "--atol", 1e-4, "--rtol", 1e-4)
    # The port often has the reference's very bits, so where it first misses depends on the CPU.
    assert result.code == 0 or "cannot be met" in breach(result)["message"]
    assert stages(result)["text.layer.0"]["gate"]["reference_misses"] > 0
    assert "the reference misses its own truth" in result.stdout
    breach(parity(*words, "--fault", "gqa-order", "--atol", 1e9, "--rtol", 1e9), "text.layer.0")


def test_an_honest_layer_at_4000_tokens_is_far_below_its_limit(parity):
    result = parity("run", *shallow("youtu"), "--prompt", "0123456789" * 400, "--max-new-tokens", 2, "--keep-tensors")
    assert_passes(result)
    assert all(one["ratio"] < 0.75 * one["limit"] for one in stages(result)["text.layer.1"]["statistics"])
    # HF's f32 angles lift the rotated key's floor above the latent's. A truth that kept them would show no gap.
    latent, rotated = (stages(result)[f"kv.0.{part}"]["noise_floor"] for part in ("key", "value"))
    assert rotated > 3 * latent
    assert kept(result, "text.layer.0")["reference"].dtype == torch.float64


@pytest.mark.parametrize(("family", "group", "window"), [("qwen2_5_vl", 28, 112), ("youtu_vl", 32, 256)])
def test_no_token_sees_outside_its_window_or_its_image(parity, tmp_path, family, group, window):
    # Sizes in whole groups are not resized, so a change stays where it is made.
    wide, other = np.array(texture(2 * group, window + 3 * group)), texture(3 * group, 5 * group, seed=1)
    other.save(tmp_path / "other.png")
    changed = wide.copy()
    changed[:, :window] //= 2
    runs = []
    for pixels in (wide, changed):
        PIL.Image.fromarray(pixels).save(tmp_path / "wide.png")
        images = ("--image", "wide.png", "--image", "other.png")
        runs.append(parity("run", *shallow(family), *images, "--prompt", "Hi", "--max-new-tokens", 1, "--keep-tensors"))
        assert_passes(runs[-1])

    first_window, first_image = 4 * 2 * window // group, 2 * (window // group + 3)
    for stage, boundary in (("vision.layer.0", first_window), ("vision.features", first_image)):
        before, after = (kept(run, stage)["actual"] for run in runs)
        assert torch.equal(before[boundary:], after[boundary:])
        assert (before[:boundary] != after[:boundary]).any(dim=1).all()


def test_the_cases_have_what_they_are_there_for(parity):
    cases = [word for name in ("multi_window", "cap_256", "video_id_fallback") for word in ("--case", name)]
    result = parity("run", *shallow("qwen2_5_vl"), *cases[:2], "--case", "window_padding", "--keep-tensors")
    order = kept(result, "window_index", "multi_window")["actual"]
    assert not torch.equal(order, order.argsort())
    assert len(kept(result, "cu_window_seqlens", "window_padding")["actual"].diff().unique()) > 2

    result = parity("run", *shallow("youtu_vl"), *cases, "--keep-tensors")
    assert kept(result, "grid", "cap_256")["actual"].tolist() == [[1, 16, 16]]
    ids = kept(result, "input_ids", "video_id_fallback")["actual"].tolist()
    assert (ids.count(510), ids.count(511)) == (0, 15)
    assert any("assembled" in note for note in result.report["notes"])


def test_an_animated_picture_is_a_video_and_the_clock_moves_its_positions(parity, tmp_path):
    frames = [PIL.Image.open(PICTURES / f"frame{at}.png") for at in range(3)]
    frames[0].save(tmp_path / "clip.gif", save_all=True, append_images=frames[1:])
    result = parity("run", *shallow("qwen2_5_vl"), "--video", "clip.gif", "--fps", 0.3, "--keep-tensors")
    assert_passes(result)
    assert kept(result, "grid")["actual"].tolist() == [[2, 4, 10]]
    assert kept(result, "position_ids")["actual"][0].diff().max() == 13
    assert_refused(parity("run", *shallow("youtu_vl"), "--video", "clip.gif"), "youtu_vl", "no video")


def test_an_end_token_is_kept_and_ends_the_answer(parity, checkpoint):
    folder = checkpoint("llama")
    tokens = parity("run", "--model", folder, "--case", "text_only").report["cases"][0]["tokens"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [500, tokens[2]]}))
    result = parity("run", "--model", folder, "--case", "text_only")
    assert_passes(result)
    assert result.report["cases"][0]["tokens"] == tokens[: tokens.index(tokens[2]) + 1]


def test_a_reference_that_is_not_finite_gives_no_pass(parity, checkpoint):
    folder = checkpoint("llama")
    edit_weights(
        folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan).tolist().clear()
    )
    result = parity("run", "--model", folder, "--case", "text_only")
    assert (result.code, result.report["verdict"]) == (2, "incomplete")
    assert "not finite" in stages(result, "not_run")["text.layer.1"]["reason"]


def test_a_fixture_has_the_same_bytes_on_every_machine(shared_checkpoint):
    files = sorted(shared_checkpoint("qwen2_5_vl", "default").iterdir())
    assert hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16] == "2b6477c8e37bd285"


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("fullatt_block_indexes", [1, 3], "only 3 blocks"),
        ("fullatt_block_indexes", [1, 1], "listed twice"),
        ("window_size", 100, "multiple of"),
        ("window_size", None, "incomplete"),
        ("patch_size", 7, "Make them agree"),
        ("temporal_patch_size", 0, "from 1 to"),
        ("num_heads", 5, "must divide"),
        ("out_hidden_size", 32, "must be equal"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_anything_runs(parity, checkpoint, key, value, words):
    folder = checkpoint("qwen2_5_vl")
    edit_json(folder / "config.json", lambda config: config["vision_config"].update({key: value}))
    result = parity("run", "--model", folder)
    assert_refused(result, "config.json", words)
    assert not result.out.exists()


def test_what_is_not_ported_is_refused_by_name(parity, checkpoint):
    folder = checkpoint("llava")
    assert_refused(parity("run", "--model", folder, "--family", "llama"), "not the family llama")
    assert_refused(parity("run", "--model", folder, "--prompt", "<image>"), "1 `<image>` placeholders for 0")
    partly = ("--image", PICTURES / "small.png", "--prompt", "<|image_pad|>" * 3)
    assert_refused(parity("run", *shallow("youtu_vl"), *partly), "4 `<|image_pad|>` placeholders for 1")
    edit_json(folder / "config.json", lambda config: config.update(model_type="llava_next"))
    for command in (["run"], ["generate", "--prompt", "Hi"], ["serve"]):
        assert_refused(parity(*command, "--model", folder), "llava_next", "anyres")
    edit_json(folder / "config.json", lambda config: config.update(model_type="qwen9_vl"))
    assert_refused(parity("run", "--model", folder), "qwen9_vl", "--trace")
