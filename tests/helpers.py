import json
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
BINARY = ROOT / "target/release/parity"
PICTURES = ROOT / "fixtures/pictures"
FAMILIES = ["qwen2_5_vl", "qwen2_vl", "qwen3_vl", "youtu_vl", "llava", "smolvlm", "qwen2", "qwen3", "llama", "youtu"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shallow(family):
    return "--family", family, "--geometry", "shallow"


def said(result, stage=None):
    found = breach(result, stage)
    assert not found.get("failures"), found["failures"]
    is_confirmed = found["cause"] and found["cause"]["confirmed"]
    assert not (is_confirmed and found["where"])
    return found["cause"]["detail"] if is_confirmed else found["where"] or ""


def stages(result, status=None):
    found = [stage for case in result.report["cases"] for stage in case["stages"]]
    return {stage["name"]: stage for stage in found if status in (None, stage["status"])}


def kept(result, stage, case="custom"):
    return load_file(result.out / "tensors" / case / f"{stage}.safetensors")


def assert_passes(result):
    assert result.code == 0, result
    assert result.report["verdict"] == "pass"
    assert {stage["status"] for stage in stages(result).values()} == {"pass"}


def assert_exact_tokens(result):
    steps = [step for case in result.report["cases"] for answer in case["answers"] for step in answer["steps"]]
    assert steps
    assert all(step["token"] == step["reference"] == step["chained"] for step in steps)


def breach(result, stage=None):
    assert result.code == 1, result
    assert result.report["verdict"] == "fail"
    assert stage in (None, result.report["first_breach"]["stage"]), result
    return result.report["first_breach"]


def assert_refused(result, *words, code=2):
    assert result.code == code, result
    for word in words:
        assert str(word) in result.stderr, result


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    path.write_text(json.dumps(value, indent=1))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})


def texture(height, width, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def save_texture(path, height, width, seed=0):
    texture(height, width, seed).save(path)
    return path


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def png(height, width, depth, colour, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def skip_unless_served(model):
    """A mirror of the hub may lack a model. Hugging Face's own client asks, so that no fault of parity's is hidden."""
    try:
        snapshot_download(model, allow_patterns=["config.json"])
    except OSError as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if status not in (403, 404):
            raise
        pytest.skip(f"the hub answers {status} for {model}")
