"""Makes an oracle environment with transformers 4.57, which Youtu-VL's own modelling code needs.

    ./dev older-oracle FOLDER

Only transformers and what it requires are installed there; torch and the rest are those of this
environment. It then judges the built-in port against modelling code of that age, on seeded weights.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BINARY = ROOT / "target/release/parity"
REQUIREMENT = "transformers>=4.57,<4.58"


def make_environment(folder: Path) -> None:
    uv = [sys.executable, "-m", "uv", "--quiet", "--native-tls"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", REQUIREMENT], check=True)
    own_packages = next(folder.glob("lib/python*/site-packages"))
    (own_packages / "parity-environment.pth").write_text(sysconfig.get_path("purelib"))


def write_checkpoint(folder: Path) -> None:
    """A seeded Youtu-VL that brings its own code, as the published one does."""
    subprocess.run([BINARY, "fixture", "--family", "youtu_vl", "--geometry", "shallow", "--out", folder], check=True)
    for file in ("modeling_youtu_vl_4.py", "youtu_tower.py"):
        shutil.copy(ROOT / "tests/remote_code" / file, folder)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {
        "AutoConfig": "modeling_youtu_vl_4.Config",
        "AutoModelForCausalLM": "modeling_youtu_vl_4.Model",
    }
    (folder / "config.json").write_text(json.dumps(config))


def main(folder: str) -> int:
    environment = Path(folder).absolute()
    make_environment(environment)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        write_checkpoint(model)
        words: list[str | Path] = ["--python", environment, "--trust-remote-code", "--out", Path(scratch, "report")]
        code = subprocess.run([BINARY, "run", "--model", model, *words]).returncode
    if code == 0:
        print(f"Use it with: parity run --model MODEL --python {environment} --trust-remote-code")
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
