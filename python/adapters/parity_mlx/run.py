"""A job from its checkpoint to its files."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from .capture import capture
from .family import Family
from .job import Job, refusing
from .llava import Llava
from .qwen import Qwen2, Qwen25
from .staging import stage
from .youtu import YoutuVL

FAMILIES: dict[str, type[Family]] = {"qwen2_5_vl": Qwen25, "qwen2_vl": Qwen2, "youtu_vl": YoutuVL, "llava": Llava}


def _as_stored(values: Any) -> Any:
    """Plans, ids and positions are int64. Pixels and floats keep the type that mlx-vlm gave them."""
    is_index = values.dtype != mx.uint8 and mx.issubdtype(values.dtype, mx.integer)
    return values.astype(mx.int64) if is_index else values


def run(job: Job) -> None:
    staged = Path(job.scratch)
    with refusing("load this checkpoint", "Give it in its published layout, or use --port iree."):
        changes = stage(job.family, Path(job.folder), staged)
        family = FAMILIES[job.family](staged, job)
    for request in job.requests:
        with refusing("run this request", "Choose another input, or use --port iree."):
            stages = capture(family, request)
        mx.save_safetensors(request.out, {name: _as_stored(values) for name, values in stages.items()})
    versions = {name: version(name) for name in ("mlx", "mlx-vlm")}
    Path(job.result).write_text(json.dumps({"versions": versions, "changes": [*changes, *family.caveats]}))
