import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._arrays import Stored, store
from ._attach import attach

_SCHEMA = "1"


class Recorder:
    """Collects a port's tensors as a trace. Takes numpy, torch and MLX arrays.

    Names are module paths in the Hugging Face model, and `input.NAME` for its arguments.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Stored] = {}
        self._step = 0
        self._calls: Counter[str] = Counter()

    def record(self, name: str, value: Any) -> Any:
        """Copies `value`, and returns it. A name's second value in one step becomes `name#1`, and so on."""
        call = self._calls[name]
        if call and name.startswith(("input.", "kv.")):
            raise ValueError(f"`{name}` is already recorded. Call next_step() before each later forward call.")
        prefix, suffix = f"step.{self._step}." if self._step else "", f"#{call}" if call else ""
        self._tensors[prefix + name + suffix] = store(value)
        self._calls[name] += 1
        return value

    def next_step(self) -> None:
        """What is recorded from now on belongs to the next forward call on the same cache."""
        self._step += 1
        self._calls.clear()

    @contextmanager
    def attach(self, model: Any, modules: Iterable[str] | None = None) -> Iterator["Recorder"]:
        """Records a torch or MLX model's array arguments and its modules' outputs, within a `with` block.

        `modules` are paths, where `*` stands for one part. The default is every member of a list of
        modules, and `lm_head`. Each call of `model` after the first starts a new step.
        """
        with attach(self, model, modules):
            yield self

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a `.safetensors` file, whole or not at all, and returns its path."""
        header: dict[str, Any] = {
            "__metadata__": {"parity.schema": _SCHEMA, "parity.order": json.dumps(list(self._tensors))}
        }
        offset = 0
        for name, tensor in self._tensors.items():
            header[name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": [offset, offset + len(tensor.data)],
            }
            offset += len(tensor.data)
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        target = Path(path)
        draft = target.with_name(f".draft-{os.getpid()}-{target.name}")
        try:
            with draft.open("wb") as file:
                file.writelines(
                    [len(encoded).to_bytes(8, "little"), encoded, *(tensor.data for tensor in self._tensors.values())]
                )
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _has(self, name: str) -> bool:
        """Whether `name` was recorded in the current step."""
        return self._calls[name] > 0
