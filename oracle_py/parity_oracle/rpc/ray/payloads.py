"""What travels to a worker: Rust's messages, and the checkpoint's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...protocol import messages
from ...protocol.tensors import HeldTensor

# A smaller tensor travels inside its message. A larger one waits in Ray's store until a worker reads it.
INLINE_BYTES = 1 << 16


@dataclass
class Shipped:
    dtype: str
    shape: list[int]
    # The bytes, or Ray's reference to them.
    content: Any

    @staticmethod
    def of(offered: HeldTensor) -> "Shipped":
        import ray

        raw = offered.bytes()
        return Shipped(offered.dtype, list(offered.shape), raw if len(raw) <= INLINE_BYTES else ray.put(raw))

    def bytes(self) -> Any:
        import ray

        # What Ray hands out is read-only.
        return (ray.get(self.content) if isinstance(self.content, ray.ObjectRef) else self.content).copy()


def shipped(message: messages.Message) -> messages.Message:
    """With each tensor that Rust holds as one that a worker can read."""
    match message:
        case messages.ReadTrace(tensors):
            return replace(message, tensors=[(name, Shipped.of(tensor)) for name, tensor in tensors])
        case messages.LayOver(name, weight):
            return messages.LayOver(name, Shipped.of(weight))
        case messages.Inquire(port):
            return messages.Inquire(Shipped.of(port))
    return message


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
    history: list[messages.Message]
    passes: messages.Passes
    # The modules that other workers answer for. With None it computes only the chained passes.
    others: frozenset[str] | None
