"""What a trace's rows stand for. `src/plan/row_labels.rs` has the same types."""

from dataclasses import dataclass


@dataclass
class Layout:
    # Frames, height and width of each picture, in patches.
    grids: list[list[int]]
    frames_per_patch: int = 1
    merge: int | None = None
    window: int | None = None
    window_index: list[int] | None = None


@dataclass
class RebuiltPictures:
    layout: Layout
    views: list[str]
    in_input_order: list[str]
    in_window_order: list[str]
    # Whether each picture has as many rows as the largest, with its own first.
    is_padded: bool = False


@dataclass
class RowLabels:
    # One list for each sequence of the batch.
    tokens: list[list[str]]
    pictures: RebuiltPictures | None
