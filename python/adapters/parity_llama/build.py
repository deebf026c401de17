"""Finds the user's llama.cpp, and compiles the dumper against it."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from parity_child import RuntimeFailedError

SOURCE = Path(__file__).with_name("dump.cpp")
INSTALL = (
    "Install it with `micromamba create -p DIR -c conda-forge llama.cpp`, or from your own build with "
    "`cmake --install build --prefix DIR`, and set LLAMA_CPP=DIR."
)
# An installed tree, and then a source tree with its `build/`.
HEADER_FOLDERS = ("include", "ggml/include", "tools/mtmd")
LIBRARY_FOLDERS = ("lib", "lib64", "build/bin")


@dataclass(frozen=True)
class Build:
    root: Path
    libraries: Path

    @classmethod
    def find(cls) -> "Build":
        named, program = os.environ.get("LLAMA_CPP"), shutil.which("llama-cli")
        roots = [Path(named).resolve()] if named else Path(program).resolve().parents[1:3] if program else []
        for root in roots:
            for libraries in (root / folder for folder in LIBRARY_FOLDERS):
                is_shared = any(libraries.glob("libllama.so*")) or any(libraries.glob("libllama*.dylib"))
                if is_shared and (root / "include/llama.h").is_file():
                    return cls(root, libraries)
        if not roots:
            raise RuntimeFailedError(f"LLAMA_CPP is not set, and llama-cli is not on PATH. {INSTALL}")
        raise RuntimeFailedError(f"{roots[0]} lacks include/llama.h or a shared libllama in lib/. {INSTALL}")

    def dumper(self, cache: Path, *, with_pictures: bool) -> Path:
        """It is compiled once for each set of headers, and loads the libraries as they are at each run."""
        folders = [self.root / folder for folder in HEADER_FOLDERS]
        flags = ["-std=c++17", *(f"-I{folder}" for folder in folders), f"-L{self.libraries}"]
        flags += ["-Xlinker", "-rpath", "-Xlinker", str(self.libraries), "-lllama", "-lggml", "-lggml-base"]
        flags += ["-DWITH_MTMD", "-lmtmd"] if with_pictures else []
        headers = sorted(
            header
            for folder in folders
            for prefix in ("llama", "ggml", "mtmd")
            for header in folder.glob(f"{prefix}*.h")
        )
        digest = hashlib.sha256(b"".join([repr(flags).encode(), *(file.read_bytes() for file in [SOURCE, *headers])]))
        program = cache / f"dump-{digest.hexdigest()[:16]}"
        if not program.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                self._compile(Path(scratch, "dump"), flags)
                Path(scratch, "dump").replace(program)
        return program

    def _compile(self, out: Path, flags: list[str]) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        try:
            done = subprocess.run(
                [*compiler, SOURCE, "-o", out, *flags], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise RuntimeFailedError(f"cannot start a C++ compiler ({error}). Install one, or set CXX.") from error
        if done.returncode:
            first = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr[-300:])
            raise RuntimeFailedError(
                f"parity's dumper does not compile against {self.root}: {first}. It was written for build 9222."
            )
