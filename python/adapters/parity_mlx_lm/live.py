"""mlx-lm, one forward call at a time. A batch goes through its caches as its own batch generator has it."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from parity_live.port import Facts, Port

from .run import Job, Watched, load, main_dtype, versions


def _rolled(rows: Any, shifts: list[int]) -> Any:
    return mx.stack([mx.roll(row, shift, axis=0) for row, shift in zip(rows, shifts, strict=True)])


def port_of(job: Job) -> Port:
    model = load(job)
    watched = Watched(model, job)

    def new_cache(batch: int) -> Any:
        caches = [make_prompt_cache(model) for _ in range(batch)]
        return caches[0] if batch == 1 else [layer[0].merge(list(layer)) for layer in zip(*caches, strict=True)]

    def step(inputs: dict[str, Any], state: Any) -> tuple[dict[str, Any], Any]:
        ids = mx.array(inputs["input_ids"].astype(np.int32))
        cache = state or new_cache(len(ids))
        padding = (inputs["attention_mask"][:, -ids.shape[1] :] == 0).sum(-1).tolist()
        if not any(padding):
            tensors = watched(ids, cache)
        else:
            # It pads a prompt on the right, and then moves each row to the end of its cache.
            for layer in cache:
                layer.prepare(lengths=[ids.shape[1] - count for count in padding], right_padding=padding)
            tensors = watched(_rolled(ids, [-count for count in padding]), cache)
            tensors = {name: _rolled(rows, padding) for name, rows in tensors.items()}
            for layer in cache:
                layer.finalize()
        mx.eval(tensors)
        return tensors, cache

    can_batch = all(hasattr(layer, "merge") for layer in make_prompt_cache(model))
    device = "GPU" if mx.default_device() == mx.gpu else "CPU"
    without = ["pictures"] if can_batch else ["pictures", "batches"]
    return Port(step, Facts(versions(), [f"It ran on the {device}."], main_dtype(model), without=without))
