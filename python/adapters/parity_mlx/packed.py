"""The stages of a tower that holds the patches of all pictures in one sequence."""

from typing import Any

import mlx.core as mx
from parity_child import InputError

from .family import Stages
from .watch import Call


def segment_stages(blocks: list[list[Call]], full: Any) -> Stages:
    """The boundaries that the blocks were really given. `full` lists those that attend to whole frames."""
    stages = {
        "cu_seqlens" if at in full else "cu_window_seqlens": calls[0].arguments["cu_seqlens"]
        for at, calls in enumerate(blocks)
    }
    if len(stages) < 2:
        raise InputError(
            f"the tower has {len(blocks)} blocks and full attention at {list(full)}, so one of its two plans is never "
            "used and cannot be read. Use a tower with both window and full blocks, or --port iree."
        )
    return stages


def rope_table(angles: Any) -> Any:
    cos, sin = mx.cos(angles), mx.sin(angles)
    return mx.concatenate([cos, cos, sin, sin], axis=-1)
