"""What the parent asks of an adapter that runs a shipped file, and what the adapter answers."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

_LAYER = re.compile(r"(.*?\.[0-9]+)\.")


def layer_of(parameter: str) -> str | None:
    """The outermost numbered module that holds a parameter, such as `model.layers.3`."""
    found = _LAYER.match(parameter)
    return found[1] if found else None


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


@dataclass(frozen=True)
class Job:
    artifact: str
    # A clean copy of the checkpoint.
    checkpoint: str
    # What `parity_weights` wrote of the file.
    listing: str
    # The model's own name for each of the checkpoint's tensors.
    parameters: dict[str, str]
    # A safetensors file with the processor's tensors for the request.
    inputs: str
    request: dict[str, Any]
    options: dict[str, Any]
    threads: int
    scratch: str
    result: str

    @classmethod
    def read(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text(encoding="utf-8")))

    def read_listing(self) -> dict[str, Any]:
        return json.loads(Path(self.listing).read_text(encoding="utf-8"))

    def read_config(self) -> dict[str, Any]:
        return json.loads(Path(self.checkpoint, "config.json").read_text(encoding="utf-8"))

    def matmul_inputs(self, listing: dict[str, Any]) -> dict[str, str]:
        """What each matrix product rounds its activations to, by its module."""
        known = (weight for weight in listing["weights"] if weight["inputs"] and weight["name"] in self.parameters)
        return {module_of(self.parameters[weight["name"]]): weight["inputs"] for weight in known}


@dataclass
class Result:
    versions: dict[str, str]
    # What was assumed or found, a sentence each.
    changes: list[str] = field(default_factory=list)
    # What the runtime computes in, and where it departs from that, as a map's `[dtype]` table.
    dtype: str = "f32"
    dtypes: dict[str, str] = field(default_factory=dict)

    def write(self, path: str) -> None:
        Path(path).write_text(json.dumps(asdict(self)), encoding="utf-8")
