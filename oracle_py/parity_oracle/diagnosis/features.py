"""Hypotheses about how a tower's output reaches the decoder."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ..families.qwen import grid_of, window_plan
from .hypothesis import Change, Hypothesis
from .scene import Scene, has_weight


def class_token(scene: Scene) -> Iterator[Hypothesis]:
    for path in scene.of_kind(lambda module: has_weight(module, "class_embedding") or has_weight(module, "cls_token")):

        def appended(forward: Any, *args: Any, module: Any = scene.modules[path], **kwargs: Any) -> Any:
            table = module.position_embeddings if has_weight(module, "cls_token") else module.position_embedding.weight
            return (forward(*args, **kwargs) - table).roll(-1, dims=1) + table

        yield Hypothesis(
            "class-token", "the class token is last; the reference puts it first", Change({path: appended})
        )


def projector_input(scene: Scene) -> Iterator[Hypothesis]:
    config = scene.model.config
    projectors = [path for path in scene.span if path.endswith("multi_modal_projector")]
    own = getattr(config, "vision_feature_layer", None)
    if not projectors or own is None:
        return
    for shift in (-1, 1):
        other = own + shift if isinstance(own, int) else [layer + shift for layer in own]
        detail = f"the features come from hidden state {other}; the reference takes {own}"
        yield Hypothesis(
            "feature-layer", detail, Change(patches=[partial(patch.object, config, "vision_feature_layer", other)])
        )
    for path in (path for path in scene.modules if path.endswith("post_layernorm")):

        def normed(forward: Any, features: Tensor, norm: Any = scene.modules[path]) -> Any:
            return forward(type(norm).forward(norm, features))

        yield Hypothesis(
            "extra-norm", "the tower's last norm is applied to the features", Change({projectors[0]: normed})
        )


def window_restore(scene: Scene) -> Iterator[Hypothesis]:
    grid = grid_of(scene.inputs)
    for path in scene.of_kind(lambda module: hasattr(module, "fullatt_block_indexes")) if grid is not None else ():
        assert grid is not None
        index = window_plan(scene.modules[path], grid)[0]
        options = {
            "the window permutation is applied again; the reference inverts it": index[index],
            "the features are left in window order": index,
        }
        for detail, order in options.items():

            def reordered(forward: Any, *args: Any, order: Tensor = order, **kwargs: Any) -> Any:
                output = forward(*args, **kwargs)
                output.pooler_output = output.pooler_output[order]
                return output

            yield Hypothesis("window-restore", detail, Change({path: reordered}))


HYPOTHESES = [class_token, projector_input, window_restore]
