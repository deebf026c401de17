"""Installs the committed tree from a wheel and from git, and runs each with the checkout moved away."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*words: object, cwd: Path, env: dict[str, str]) -> None:
    print("+", *words, flush=True)
    subprocess.run([str(word) for word in words], cwd=cwd, env=env, check=True)


def main() -> None:
    # Without what ./dev sets up, as a user's shell is.
    own = ("PYO3_PYTHON", "LIBCLANG_PATH", "BINDGEN_EXTRA_CLANG_ARGS", "PYTHONPATH", "VIRTUAL_ENV")
    env = {name: value for name, value in os.environ.items() if name not in own}
    env["PATH"] = os.pathsep.join(part for part in env["PATH"].split(os.pathsep) if not part.startswith(str(ROOT)))
    with tempfile.TemporaryDirectory() as scratch:
        work, uv = Path(scratch), Path(sys.executable).with_name("uv")
        # The two builds share their dependencies' objects.
        env |= {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(work / "target")), "UV_SYSTEM_CERTS": "1"}
        run("git", "clone", "--quiet", ROOT, "checkout", cwd=work, env=env)
        for name in ("from-wheel", "from-git"):
            run(sys.executable, "-m", "venv", name, cwd=work, env=env)

        run(
            "from-wheel/bin/pip",
            "wheel",
            "--quiet",
            "--no-deps",
            "--wheel-dir",
            "wheels",
            "./checkout",
            cwd=work,
            env=env,
        )
        wheel = next((work / "wheels").glob("parity-*.whl"))
        # uv links the gigabytes of dependencies from its cache in seconds, and pip then finds them there.
        run(uv, "pip", "install", "--quiet", "--python", "from-wheel/bin/python", wheel, cwd=work, env=env)
        run(
            uv,
            "pip",
            "install",
            "--quiet",
            "--python",
            "from-git/bin/python",
            "-r",
            "checkout/pyproject.toml",
            cwd=work,
            env=env,
        )
        run("from-git/bin/pip", "install", "--quiet", f"git+file://{work}/checkout", cwd=work, env=env)

        (work / "checkout").rename(work / "moved")
        (work / "elsewhere").mkdir()
        for name in ("from-wheel", "from-git"):
            run(work / name / "bin/python", "-c", "import parity; parity.Recorder()", cwd=work / "elsewhere", env=env)
            run(work / name / "bin/parity", "run", "--family", "qwen2_5_vl", cwd=work / "elsewhere", env=env)
    print("Both installs passed.")


if __name__ == "__main__":
    main()
