"""What the parent asks of an adapter that runs a shipped file, and what the adapter answers."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

# The output head's weight, whatever the model calls it and even where the checkpoint ties it.
HEAD = "lm_head.weight"
_LAYER = re.compile(r"(.*?\.[0-9]+)\.")


def layer_of(parameter: str) -> str | None:
    """The outermost numbered module that holds a parameter, such as `model.layers.3`."""
    found = _LAYER.match(parameter)
    return found[1] if found else None


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def save_trace(trace: dict[str, NDArray[Any]], path: str) -> None:
    save_file({name: np.ascontiguousarray(values) for name, values in trace.items()}, path)


@dataclass
class Result:
    versions: dict[str, str]
    # What was assumed or found, a sentence each.
    changes: list[str] = field(default_factory=list)
    # What the runtime computes in, and where it departs from that, as a map's `[dtype]` says it.
    dtype: str = "f32"
    dtypes: dict[str, str] = field(default_factory=dict)
    # The modules of which the trace holds the last tokens' rows only.
    last_rows: set[str] = field(default_factory=set)

    def as_map(self) -> str:
        tables = {"dtype": self.dtypes, "rows": dict.fromkeys(sorted(self.last_rows), "last")}
        lines = []
        for name, table in tables.items():
            lines += [f"[{name}]", *(f'{json.dumps(key, ensure_ascii=False)} = "{table[key]}"' for key in table)]
        return "\n".join(lines)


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
    cache: str
    scratch: str
    map: str
    # Where to leave a second trace, of the outputs alone, if reading the layers changed them.
    unwatched: str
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

    def finish(self, trace: dict[str, NDArray[Any]], result: Result) -> None:
        save_trace(trace, self.request["out"])
        Path(self.map).write_text(result.as_map(), encoding="utf-8")
        facts = {"versions": result.versions, "changes": result.changes, "dtype": result.dtype}
        Path(self.result).write_text(json.dumps(facts), encoding="utf-8")
