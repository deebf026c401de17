"""Compiles the oracle once, in the process that `forked.py` forks. Each run would otherwise compile it anew.

The code is found by its source text, so a binary that carries another text compiles its own.
"""

from importlib.abc import SourceLoader
from pathlib import Path
from types import CodeType

ORACLE = Path(__file__).parents[1] / "oracle_py"

_compiled: dict[tuple[bytes, str], CodeType] = {}


def _source_to_code(_: object, source: bytes, path: str) -> CodeType:
    if (source, path) not in _compiled:
        _compiled[source, path] = compile(source, path, "exec", dont_inherit=True)
    return _compiled[source, path]


for file in ORACLE.glob("parity_oracle/**/*.py"):
    _source_to_code(None, file.read_bytes(), file.relative_to(ORACLE).as_posix())
SourceLoader.source_to_code = _source_to_code  # type: ignore[method-assign,assignment]
