"""A trace's pictures, made again from the pixels that its model was given."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn

from ...backends.transformers.towers import window_plan
from ...protocol.row_labels import Layout, RebuiltPictures

MOST_VIEWS = 64
THUMBNAIL_EDGE = 320
# Each argument that may hold packed patches, with the one that gives their grid.
PACKED = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


@dataclass
class Traced:
    """A tensor that a module takes or gives in its first call."""

    name: str
    module: str
    select: str
    shape: list[int]


@dataclass
class Tower:
    path: str
    module: Any
    patch: int

    def holds(self, path: str) -> bool:
        return not self.path or f"{path}.".startswith(f"{self.path}.")

    def windowed_parts(self) -> tuple[str, ...]:
        """Its blocks and all after them, which see the patches window by window."""
        children = list(self.module.named_children())
        first = next((at for at, (_, child) in enumerate(children) if isinstance(child, nn.ModuleList)), len(children))
        return tuple(f"{self.path}.{name}.".removeprefix(".") for name, _ in children[first:])


def _find_tower(model: nn.Module) -> Tower | None:
    """The outermost module whose config is of patches alone."""
    for path, module in model.named_modules():
        config = getattr(module, "config", None)
        patch = getattr(config, "patch_size", None)
        if isinstance(patch, list | tuple) and len(set(patch)) == 1:
            patch = patch[0]
        if isinstance(patch, int) and not any(hasattr(config, key) for key in ("vocab_size", "vision_config")):
            return Tower(path, module, patch)
    return None


def _thumbnail(view: Tensor) -> str:
    """Each channel is stretched over its range, which undoes any normalisation nearly enough."""
    view = view.float().nan_to_num(0, 0, 0)
    low, high = view.amin((1, 2), keepdim=True), view.amax((1, 2), keepdim=True)
    levels = ((view - low) / (high - low).clamp_min(1e-12) * 255).to(torch.uint8)
    picture = PIL.Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((THUMBNAIL_EDGE, THUMBNAIL_EDGE))
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def _joined(rows: Tensor, height: int, width: int, tower: Tower, merge: int = 1) -> Tensor:
    """`[3, height, width]` in pixels, from a frame's patches, of which each `merge` squared are a square."""
    patch = tower.patch
    # A convolution takes its channels first, and a linear layer as a picture has them.
    if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in tower.module.modules()):
        patches = rows.reshape(len(rows), 3, -1, patch, patch)[:, :, 0]
    else:
        patches = rows.reshape(len(rows), -1, patch, patch, 3)[:, 0].permute(0, 3, 1, 2)
    groups = patches.reshape(height // merge, width // merge, merge, merge, 3, patch, patch)
    return groups.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, height * patch, width * patch)


def _by_view(traced: list[Traced], tower: Tower, views: int, patches: int) -> list[str]:
    """The stages with rows for each view: the tower's, and any other with one row for each patch."""

    def lies_on_views(tensor: Traced) -> bool:
        leading = [1, *tensor.shape[:-1]][-2:]
        has_views = len(tensor.shape) in (2, 3) and leading[0] == views
        return has_views and (tower.holds(tensor.module) or leading[1] == patches)

    return [tensor.name for tensor in traced if lies_on_views(tensor)]


def _from_planes(pixels: Tensor, traced: list[Traced], tower: Tower) -> RebuiltPictures | None:
    # A processor pads a batch with views of zeros, which the model drops.
    views = [view for view in pixels.flatten(0, -4) if view.any()]
    height, width = (edge // tower.patch for edge in pixels.shape[-2:])
    if not (0 < len(views) <= MOST_VIEWS and height and width):
        return None
    cropped = (view[:, : height * tower.patch, : width * tower.patch] for view in views)
    layout = Layout([[1, height, width] for _ in views])
    names = _by_view(traced, tower, len(views), height * width)
    return RebuiltPictures(layout, [_thumbnail(view) for view in cropped], names, [])


def _from_padded(pixels: Tensor, shapes: Tensor, traced: list[Traced], tower: Tower) -> RebuiltPictures | None:
    sizes = shapes.tolist()
    fits = all(min(size) > 0 and math.prod(size) <= pixels.shape[1] for size in sizes)
    if not fits or len(sizes) != len(pixels) or len(sizes) > MOST_VIEWS:
        return None
    views = [
        _thumbnail(_joined(rows[: height * width], height, width, tower))
        for rows, (height, width) in zip(pixels, sizes, strict=True)
    ]
    with_every_row = [tensor for tensor in traced if tensor.shape[-2:-1] == [pixels.shape[1]]]
    names = _by_view(with_every_row, tower, len(sizes), pixels.shape[1])
    return RebuiltPictures(Layout([[1, *size] for size in sizes]), views, names, [], is_padded=True)


def _from_packed(pixels: Tensor, grid: Tensor, traced: list[Traced], tower: Tower) -> RebuiltPictures | None:
    merge, grids = getattr(tower.module.config, "spatial_merge_size", 1), grid.tolist()
    fits = all(min(edges) > 0 and edges[1] % merge == edges[2] % merge == 0 for edges in grids)
    if not fits or sum(map(math.prod, grids)) != len(pixels) or sum(edges[0] for edges in grids) > MOST_VIEWS:
        return None
    frames = [(height, width) for count, height, width in grids for _ in range(count)]
    parts = zip(pixels.split([math.prod(size) for size in frames]), frames, strict=True)
    views = [_thumbnail(_joined(rows, height, width, tower, merge)) for rows, (height, width) in parts]
    layout, inside = Layout(grids, merge=merge), [tensor for tensor in traced if tower.holds(tensor.module)]
    if not all(hasattr(tower.module, key) for key in ("window_size", "spatial_merge_size", "patch_size")):
        return RebuiltPictures(layout, views, [tensor.name for tensor in inside], [])

    layout.window = tower.module.window_size // tower.patch // merge * merge
    layout.window_index = window_plan(tower.module, grid)[0].tolist()

    def is_windowed(tensor: Traced) -> bool:
        # The tower puts only its merged rows back in order.
        if tensor.module == tower.path:
            return tensor.select != "input" and math.prod(tensor.shape[:-1]) == len(pixels)
        return f"{tensor.module}.".startswith(tower.windowed_parts())

    in_input_order = [tensor.name for tensor in inside if not is_windowed(tensor)]
    return RebuiltPictures(layout, views, in_input_order, [tensor.name for tensor in inside if is_windowed(tensor)])


def rebuild(model: nn.Module, inputs: dict[str, Tensor], traced: list[Traced]) -> RebuiltPictures | None:
    """`None` where the pixels are in a form that is not known, or do not fit their grid."""
    argument = next((name for name in PACKED if name in inputs and inputs[name].numel()), None)
    tower = _find_tower(model) if argument else None
    if argument is None or tower is None:
        return None
    pixels, grid, shapes = inputs[argument], inputs.get(PACKED[argument]), inputs.get("spatial_shapes")
    if pixels.ndim >= 4 and pixels.shape[-3] == 3 and grid is None:
        return _from_planes(pixels, traced, tower)
    if pixels.ndim < 2 or pixels.shape[-1] % (3 * tower.patch**2):
        return None
    if pixels.ndim == 2 and grid is not None and grid.shape[1:] == (3,):
        return _from_packed(pixels, grid.long(), traced, tower)
    if pixels.ndim == 3 and shapes is not None and shapes.shape[1:] == (2,):
        # A tower that merges has its patches in another order than reading order.
        is_merging = hasattr(tower.module.config, "window_size")
        return None if is_merging else _from_padded(pixels, shapes.long(), traced, tower)
    return None
