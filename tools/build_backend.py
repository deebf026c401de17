"""maturin's build backend, with the environment that IREE's runtime needs to build."""

import importlib.util
import os
import subprocess
from pathlib import Path

from maturin import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

_clang = importlib.util.find_spec("clang")
if _clang and _clang.origin:
    os.environ.setdefault("LIBCLANG_PATH", str(Path(_clang.origin).parent / "native"))
# PyPI's libclang comes without the compiler's own headers.
_headers = subprocess.run(["cc", "-print-file-name=include"], capture_output=True, text=True, check=True).stdout
os.environ.setdefault("BINDGEN_EXTRA_CLANG_ARGS", f"-I{_headers.strip()}")
