"""Turns the dumper's records into a trace under the model's module paths."""

from collections import defaultdict
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from parity_child.job import Job, layer_of, module_of

Step = dict[str, NDArray[Any]]
PICTURE = -1
# The towers whose pixels and layers parity can lay out as transformers does.
_QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
TOWERS = ("idefics3", "smolvlm", *_QWEN)


def read_steps(file: BinaryIO) -> list[Step]:
    """Up to the file's end, or a record named `end`. llama.cpp cuts a long prompt into batches, which are joined."""
    steps: list[dict[str, list[NDArray[Any]]]] = []
    while line := file.readline():
        name, rows, width = line.decode().split()
        if name == "tokens":
            steps.append(defaultdict(list))
        values = np.frombuffer(file.read(4 * int(rows) * int(width)), np.int32 if name == "tokens" else np.float32)
        steps[-1][name].append(values.reshape(int(rows), int(width)))
        if name == "end":
            break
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

    def decoder_in(self, step: Step) -> dict[str, str]:
        """A model that runs a layer several times numbers its nodes by turn, and not as its weights are."""
        if any(node.startswith("l_out-") and node not in self.decoder for node in step):
            return {node: module for node, module in self.decoder.items() if not node.startswith("l_out-")}
        return self.decoder


def _qwen_patches(pictures: list[NDArray[Any]], tower: dict[str, Any]) -> Step:
    """A row for each patch, with the patches that are merged next to each other, and a picture as each frame."""
    side, merged, frames = (tower.get(key, 2) for key in ("patch_size", "spatial_merge_size", "temporal_patch_size"))
    rows = []
    for picture in pictures:
        tiles = picture.reshape(3, -1, merged, side, picture.shape[2] // (merged * side), merged, side)
        rows.append(tiles.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, side * side).repeat(frames, axis=2))
    grids = [[1, picture.shape[1] // side, picture.shape[2] // side] for picture in pictures]
    return {
        "input.pixel_values": np.concatenate(rows).reshape(-1, 3 * frames * side * side),
        "input.image_grid_thw": np.array(grids),
    }


def as_trace(steps: list[Step], modules: Modules, config: dict[str, Any]) -> tuple[Step, set[str]]:
    """The trace, and the names of the tensors that hold the last tokens' rows only."""
    trace, last_rows = {}, set()
    for index, step in enumerate(steps):
        prefix, tokens = f"step.{index}." if index else "", step["tokens"].astype(np.int64)
        trace[f"{prefix}input.input_ids"] = np.where(tokens == PICTURE, config.get("image_token_id") or 0, tokens)
        for node, module in modules.decoder_in(step).items():
            if node in step:
                trace[prefix + module] = step[node][None]
                last_rows |= {module} if len(step[node]) < tokens.size and node != "logits" else set()
    if views := [step for step in steps if "inp_raw" in step]:
        pictures = [view["inp_raw"].reshape(3, -1, view["inp_raw"].shape[-1]) for view in views]
        is_qwen = config.get("model_type") in _QWEN
        trace |= (
            _qwen_patches(pictures, config["vision_config"])
            if is_qwen
            else {"input.pixel_values": np.stack(pictures)[None]}
        )
        for node, module in modules.tower.items():
            if all(node in view for view in views):
                trace[module] = (np.concatenate if is_qwen else np.stack)([view[node] for view in views])
    return trace, last_rows
