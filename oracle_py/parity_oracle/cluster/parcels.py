"""What travels to a worker: Rust's messages as they came, and the checkpoint's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..wire import Offered

# A smaller tensor travels inside its message. A larger one waits in Ray's store until a worker reads it.
INLINE_BYTES = 1 << 16


@dataclass
class Shipped:
    dtype: str
    shape: list[int]
    # The bytes, or Ray's reference to them.
    content: Any

    @staticmethod
    def of(offered: Offered) -> "Shipped":
        import ray

        raw = offered.bytes()
        return Shipped(offered.dtype, list(offered.shape), raw if len(raw) <= INLINE_BYTES else ray.put(raw))

    def bytes(self) -> Any:
        import ray

        # What Ray hands out is read-only.
        return (ray.get(self.content) if isinstance(self.content, ray.ObjectRef) else self.content).copy()


@dataclass
class Message:
    method: str
    text: str
    tensors: list[Any]

    def shipped(self) -> "Message":
        return Message(self.method, self.text, [Shipped.of(tensor) for tensor in self.tensors])


@dataclass
class Folder:
    """A clean copy of a checkpoint: its text files, and links to its weights, which every node must reach."""

    files: dict[str, bytes]
    links: dict[str, str]

    @staticmethod
    def read(root: Path) -> "Folder":
        paths = {str(path.relative_to(root)): path for path in root.rglob("*")}
        links = {name: os.path.realpath(path) for name, path in paths.items() if path.is_symlink()}
        plain = [name for name, path in paths.items() if name not in links and path.is_file()]
        return Folder({name: paths[name].read_bytes() for name in plain}, links)

    def write(self, root: Path) -> None:
        for name in (*self.files, *self.links):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            (root / name).write_bytes(content)
        for name, target in self.links.items():
            (root / name).symlink_to(target)


@dataclass
class Assignment:
    """All that a worker needs to stand at any stage of one trace."""

    folder: Folder
    # From loading the model to surveying the trace.
    history: list[Message]
    # The fields of the session's `Passes`.
    passes: dict[str, Any]
    # The modules that other workers answer for. With None it computes only the chained passes.
    others: frozenset[str] | None
