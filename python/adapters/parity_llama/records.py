"""Turns the dumper's records into a trace under the model's module paths."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from parity_child.job import Job, layer_of, module_of

Step = dict[str, NDArray[Any]]
PICTURE = -1


def read_steps(path: Path) -> list[Step]:
    """llama.cpp cuts a long prompt into batches. Their rows are joined again."""
    steps: list[dict[str, list[NDArray[Any]]]] = []
    with path.open("rb") as file:
        while line := file.readline():
            name, rows, width = line.decode().split()
            if name == "tokens":
                steps.append(defaultdict(list))
            values = np.fromfile(file, np.int32 if name == "tokens" else np.float32, int(rows) * int(width))
            steps[-1][name].append(values.reshape(int(rows), int(width)))
    return [{name: np.concatenate(parts) for name, parts in step.items()} for step in steps]


class Modules:
    """Which module each of llama.cpp's nodes is the output of. The weights' names tell."""

    def __init__(self, job: Job, listing: dict[str, Any]) -> None:
        self.decoder: dict[str, str] = {"logits": "output.logits"}
        self.tower: dict[str, str] = {}
        for weight in listing["weights"]:
            parameter, parts = job.parameters.get(weight["name"], ""), weight["stored_as"].split(".")
            layer = layer_of(parameter)
            if layer and parts[0] == "blk":
                self.decoder[f"l_out-{parts[1]}"] = layer
            elif layer and parts[:2] == ["v", "blk"]:
                self.tower[f"layer_out-{parts[2]}"] = layer
            elif parameter and parts[0] == "output_norm":
                self.decoder["result_norm"] = module_of(parameter)
            elif parameter and parts[:3] == ["mm", "model", "fc"]:
                self.tower["features"] = module_of(parameter)


def as_trace(steps: list[Step], modules: Modules, picture_token: int | None) -> tuple[Step, set[str]]:
    """The trace, and the names of the tensors that hold the last tokens' rows only."""
    trace, last_rows = {}, set()
    for index, step in enumerate(steps):
        prefix, tokens = f"step.{index}." if index else "", step["tokens"].astype(np.int64)
        trace[f"{prefix}input.input_ids"] = np.where(tokens == PICTURE, picture_token or 0, tokens)
        for node, module in modules.decoder.items():
            if node in step:
                trace[prefix + module] = step[node][None]
                last_rows |= {module} if len(step[node]) < tokens.size and node != "logits" else set()
    if views := [step for step in steps if "inp_raw" in step]:
        pixels = np.stack([view["inp_raw"].reshape(3, -1, view["inp_raw"].shape[-1]) for view in views])
        trace["input.pixel_values"] = pixels[None]
        for node, module in modules.tower.items():
            if all(node in view for view in views):
                trace[module] = np.stack([view[node] for view in views])
    return trace, last_rows
