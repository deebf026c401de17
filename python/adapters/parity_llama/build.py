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


def _has_shared(folder: Path, library: str) -> bool:
    return any(folder.glob(f"lib{library}.so*")) or any(folder.glob(f"lib{library}.*dylib"))


def _roots_of_ggml(root: Path) -> list[Path]:
    """Homebrew keeps llama.cpp in PREFIX/Cellar/llama.cpp/VERSION, and ggml in a formula of its own."""
    return [root, *(cellar.parent / "opt/ggml" for cellar in root.parents if cellar.name == "Cellar")]


@dataclass(frozen=True)
class Build:
    root: Path
    headers: list[Path]
    libraries: list[Path]

    @classmethod
    def find(cls) -> "Build":
        named, program = os.environ.get("LLAMA_CPP"), shutil.which("llama-cli")
        roots = [Path(named).resolve()] if named else Path(program).resolve().parents[1:3] if program else []
        for root in roots:
            headers, libraries = (
                [own / folder for own in _roots_of_ggml(root) for folder in folders if (own / folder).is_dir()]
                for folders in (HEADER_FOLDERS, LIBRARY_FOLDERS)
            )
            if any(_has_shared(folder, "llama") for folder in libraries) and (root / "include/llama.h").is_file():
                return cls(root, headers, libraries)
        if not roots:
            raise RuntimeFailedError(f"LLAMA_CPP is not set, and llama-cli is not on PATH. {INSTALL}")
        raise RuntimeFailedError(f"{roots[0]} lacks include/llama.h or a shared libllama in lib/. {INSTALL}")

    def backend_folders(self) -> list[Path]:
        """Where a build may keep the backends that it loads as it starts."""
        return [*(own / folder for own in _roots_of_ggml(self.root) for folder in ("bin", "libexec")), *self.libraries]

    def dumper(self, cache: Path, *, with_pictures: bool) -> Path:
        """It is compiled once for each set of headers, and loads the libraries as they are at each run."""
        folders = self.headers
        flags = ["-std=c++17", *(f"-I{folder}" for folder in folders)]
        for folder in self.libraries:
            flags += [f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", str(folder)]
        flags += ["-lllama", "-lggml", "-lggml-base"]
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
                f"parity's dumper does not compile against {self.root}: {first}. It needs build 9222 or a later one."
            )
