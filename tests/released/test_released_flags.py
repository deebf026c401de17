"""Every flag of the first release, given to the real command."""

import shlex
import sys
from pathlib import Path

import pytest

from helpers import PICTURES

FIXTURE = "--family youtu_vl --geometry shallow --seed 1 --max-patches 64"
ASK = "--model model --prompt Hi --max-new-tokens 2"
ORACLE = f"--trust-remote-code --python {shlex.quote(sys.executable)}"
ENGINE = "--dtype f32 --device local-sync --iree-flag=--iree-opt-level=O1"
PICTURE = shlex.quote(str(PICTURES / "small.png"))
DUMPS = "trace.safetensors trace.safetensors"

# A command, its flags, its exit code, and words that it prints. Where the work would take long, a file is
# missing: the refusal that names it comes only after every flag has been parsed.
USES = [
    ("run", f"{ASK} {ORACLE} --atol 1 --rtol 1 --keep-tensors --lock parity.lock --port iree", 0, "PASS"),
    ("run", f"{ASK} --fault tied-head --keep-going --no-diagnosis --out there", 1, "logits"),
    ("run", f"--model model {ENGINE} --case text_only --slots 2 --context 2", 2, "Raise --context"),
    ("run", f"{ASK} --golden --golden-dir absent", 2, "absent"),
    ("run", "--model model --trace renamed.npz --map map.toml --weights absent.npz", 2, "absent.npz"),
    ("run", "--model absent/ --port mlx --image absent.png", 2, "absent"),
    ("capture", f"{ASK} {ORACLE} --dtype bf16 --out there.safetensors", 0, "there.safetensors"),
    ("compare", f"{DUMPS} --atol 0 --rtol 0 --keep-going --keep-tensors --out there", 0, "PASS"),
    ("fixture", "--family llama --geometry shallow --seed 1 --out there", 0, "there"),
    ("families", "--json", 0, '"qwen2_5_vl"'),
    ("floor", f"{FIXTURE} --image {PICTURE} --json", 0, '"floor"'),
    ("floor", "--model model", 2, "text-only"),
    ("faults", "--json", 0, '"tied-head"'),
    ("selftest", "--family llama --fault tied-haed --geometry shallow --json", 2, "Did you mean `tied-head`"),
    ("generate", f"{ASK} --unqualified --json", 0, '"tokens":[322,508]'),
    ("generate", f"{ASK} {ENGINE}", 2, "no passing run"),
    ("serve", f"--model model {ENGINE} --host 127.0.0.1 --port 0 --slots 2 --queue 3", 2, "no passing run"),
    ("serve", f"{FIXTURE} --unqualified --port 0 --context 64 --max-image-tokens 64", 2, "leaves no room"),
    ("pin", f"{ASK} {ORACLE} --lock there.lock", 0, "there.lock"),
    ("golden record", f"{ASK} {ORACLE} --out goldens --overwrite", 0, "wrote goldens"),
    ("golden record", "--model model --case text_only --out goldens", 2, "immutable"),
    ("golden check", f"{ASK} {ORACLE} --golden-dir goldens", 0, "agrees"),
    ("golden check", f"{FIXTURE} --image absent.png --golden-dir absent", 2, "absent"),
    ("golden check", "--model model --video absent.gif --fps 3 --golden-dir goldens", 2, "absent.gif"),
    ("gate", "--config parity.toml --partition 1/2 --baseline parts --out there", 0, "renamed.npz"),
    ("report", "report --stage logits --case custom", 1, "logits"),
    ("report", "parts/1 parts/2 --out there --open", 0, "there/index.html"),
    ("doctor", "", 0, "transformers"),
    ("completions", "bash", 0, "--keep-going"),
]
for command, more in [
    ("run", ""),
    ("capture", "--out there.safetensors"),
    ("generate", "--unqualified"),
    ("pin", ""),
    ("golden record", "--out there"),
]:
    USES.append((command, f"{FIXTURE} --image absent.png {more}", 2, "absent.png"))
    USES.append((command, f"--model model --video absent.gif --fps 3 {more}", 2, "absent.gif"))


def test_no_released_flag_is_left_out():
    for line in (Path(__file__).parent / "v1/flags.txt").read_text().splitlines():
        command, released = line.split(":")
        words = [word for name, flags, *_ in USES if name == command for word in shlex.split(flags)]
        # The `parity` fixture adds --threads.
        assert set(released.split()) - {word.split("=")[0] for word in words} == {"--threads"}, command
        assert any(name == command for name, *_ in USES)


@pytest.mark.parametrize(("command", "flags", "code", "words"), USES, ids=[use[0] for use in USES])
def test_the_command_takes_its_flags(parity, stored, own_cache, command, flags, code, words):
    result = parity(*command.split(), *shlex.split(flags), env=own_cache | {"BROWSER": "true"})
    assert "--help" not in result.stderr, result
    assert (result.code, words in result.stdout + result.stderr) == (code, True), result
