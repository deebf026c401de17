"""Imports the oracle from the sources that the binary carries, so that no checkout is needed."""

import gc
import importlib
import importlib.abc
import importlib.util
import marshal
import os
import sys
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any


class Embedded(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, sources: dict[str, str], bytecode: bytes) -> None:
        self.sources = sources
        self._code: dict[str, CodeType] = marshal.loads(bytecode)

    def get_filename(self, fullname: str) -> str:
        stem = fullname.replace(".", "/")
        return f"{stem}.py" if f"{stem}.py" in self.sources else f"{stem}/__init__.py"

    def get_data(self, path: str) -> bytes:
        if path not in self.sources:
            raise OSError(path)
        return self.sources[path].encode()

    def get_code(self, fullname: str) -> CodeType:
        return self._code[self.get_filename(fullname)]

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(fullname, self) if self.get_filename(fullname) in self.sources else None


def compiled(sources: dict[str, str]) -> bytes:
    """Rust keeps this in its cache, as Python would keep `.pyc` files."""
    code = {path: compile(text, path, "exec", dont_inherit=True, optimize=0) for path, text in sources.items()}
    return marshal.dumps(code)


def root(sources: dict[str, str], bytecode: bytes, with_transformers: bool) -> Any:
    """`with_transformers` imports that library now, while Rust has other work, and not with the first model."""
    # Idle torch threads would otherwise spin on the cores that the port needs next.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # Large tensors then take a fault for every 2 MiB, and not for every page.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Results go to stdout, so nothing that a library prints may.
    sys.stdout = sys.stderr
    sys.meta_path.insert(0, Embedded(sources, bytecode))
    # The imports make a million objects that all live on; collecting among them only costs time.
    gc.disable()
    try:
        if with_transformers and importlib.util.find_spec("transformers"):
            importlib.import_module("parity_oracle.backends.transformers.checkpoint")
        gateway = importlib.import_module("parity_oracle.protocol.wire").Gateway
        return gateway(importlib.import_module("parity_oracle.rpc.root").Root())
    finally:
        gc.freeze()
        gc.enable()
