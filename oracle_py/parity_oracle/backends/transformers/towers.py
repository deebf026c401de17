"""The plan of a tower that packs the patches of all pictures into one sequence, as Qwen's does."""

import importlib
from typing import Any

from torch import Tensor


def grid_of(inputs: dict[str, Any]) -> Tensor | None:
    grid: Tensor | None = inputs.get("image_grid_thw", inputs.get("video_grid_thw"))
    return grid


def _vision_utils() -> Any:
    """Imported late, so that traces also work with an older transformers that lacks it."""
    return importlib.import_module("transformers.vision_utils")


def frame_bounds(grid: Tensor) -> Tensor:
    bounds: Tensor = _vision_utils().get_vision_cu_seqlens(grid)
    return bounds


def window_plan(tower: Any, grid: Tensor) -> tuple[Tensor, Tensor]:
    """`window_index` and `cu_window_seqlens`, by the function that the tower itself calls."""
    index, bounds = _vision_utils().get_vision_window_index(
        grid, tower.spatial_merge_size, tower.window_size, tower.patch_size
    )
    return index, bounds
