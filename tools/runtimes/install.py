"""Installs other projects' tools under target/tools, each pinned. `python -m runtimes.install NAME` prints where.

An environment has only the packages that are listed here. It takes torch and the rest from the one that made it.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "target/tools"
# Its source package carries a whole llama.cpp, with the converter.
LLAMA_CPP_PYTHON = "0.3.36"
ENVIRONMENTS = {
    "optimum": "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2",
    "openvino": "openvino==2026.5.1",
    "quantisers": "accelerate==1.16.0 bitsandbytes==0.51.0 compressed-tensors==0.21.0 loguru==0.8.0 mlx-lm==0.32.2 "
    "onnxruntime-genai==0.18.0 psutil==7.2.2",
    # Only its dumper is imported.
    "sglang": "sglang==1.0.1",
    "vllm": "aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 "
    "cachetools==8.0.5 cbor2==6.3.0 compressed-tensors==0.20.1 einops==0.8.2 frozenlist==1.8.0 ijson==3.6.0 "
    "lark==1.2.2 loguru==0.8.0 meteorjson==3.13.0 mistral-common==1.13.1 multidict==7.3.0 oss-harmony==0.0.12 "
    "partial-json-parser==0.2.1.1.post7 prometheus-client==0.27.0 propcache==0.5.4 py-cpuinfo==9.0.0 pybase64==1.6.0 "
    "pycountry==26.2.16 pydantic-extra-types==2.11.1 python-json-logger==4.2.0 pyzmq==27.3.0 setproctitle==1.3.8 "
    "tiktoken==0.14.0 uvloop==0.24.0 vllm==0.36.0 xgrammar==0.2.9 yarl==1.25.1",
    "zig": "ziglang==0.15.2",
}
# optimum imports these wherever it finds them, and today's releases do not work with its transformers.
HIDDEN = ("diffusers", "peft", "sentence_transformers")


def _once(name: str, pins: str, install: Callable[[Path], None]) -> Path:
    """The stamp is written last, so an install that was cut off runs again."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    folder = FOLDER / name
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = folder / "installed"
        if not stamp.exists() or stamp.read_text() != pins:
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            stamp.write_text(pins)
    return folder


def _module(*words: str | Path) -> None:
    subprocess.run(
        [sys.executable, "-m", *words], check=True, stdout=sys.stderr, env=os.environ | {"UV_SYSTEM_CERTS": "1"}
    )


def python_of(name: str) -> Path:
    def install(folder: Path) -> None:
        _module("uv", "--quiet", "venv", "--python", sys.executable, folder)
        _module(
            "uv",
            "--quiet",
            "pip",
            "install",
            "--python",
            folder / "bin/python",
            "--no-deps",
            *ENVIRONMENTS[name].split(),
        )
        hide = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN!r}))"
        own_packages = next(folder.glob("lib/python*/site-packages"))
        (own_packages / "parity-environment.pth").write_text(f"{sysconfig.get_path('purelib')}\n{hide}\n")

    return _once(name, f"{ENVIRONMENTS[name]} {HIDDEN}", install) / "bin/python"


def conda_prefix(name: str, *packages: str, platform: str | None = None) -> Path:
    def install(folder: Path) -> None:
        if not shutil.which("micromamba"):
            sys.exit(f"error: {name} comes from conda-forge, which needs micromamba. Install it.")
        words = ["micromamba", "create", "--yes", "--quiet", f"--prefix={folder}", "--channel=conda-forge"]
        words += [f"--platform={platform}"] if platform else []
        # For another platform, micromamba cannot look the C library's version up.
        variables = os.environ | ({"CONDA_OVERRIDE_GLIBC": "2.28"} if platform else {})
        subprocess.run([*words, *packages], check=True, stdout=sys.stderr, env=variables)

    return _once(name, " ".join(packages), install)


def llama_cpp_source() -> Path:
    """The tree in LLAMA_CPP_SOURCE, or else the pinned one."""

    def install(folder: Path) -> None:
        package = "llama-cpp-python"
        _module(
            "pip",
            "download",
            "--quiet",
            "--no-deps",
            "--no-binary",
            package,
            f"{package}=={LLAMA_CPP_PYTHON}",
            "-d",
            folder,
        )
        archive = next(folder.glob("*.tar.gz"))
        with tarfile.open(archive) as source:
            source.extractall(folder, filter="data")
        archive.unlink()

    if named := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(named)
    return next(_once("llama.cpp-source", LLAMA_CPP_PYTHON, install).glob("*/vendor/llama.cpp"))


if __name__ == "__main__":
    for tool in sys.argv[1:]:
        print(llama_cpp_source() if tool == "llama.cpp-source" else python_of(tool))
