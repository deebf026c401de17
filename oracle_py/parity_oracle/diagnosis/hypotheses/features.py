"""Hypotheses about how a tower's output reaches the decoder."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ...backends.transformers.config import text_config
from ...backends.transformers.towers import grid_of, window_plan
from ...engine.change import Change
from ...engine.structure import is_within, outermost
from ..context import StageContext, has_weight
from ..hypothesis import Hypothesis
from .layers import epsilon_name


def class_token(context: StageContext) -> Iterator[Hypothesis]:
    for path in context.of_kind(
        lambda module: has_weight(module, "class_embedding") or has_weight(module, "cls_token")
    ):

        def appended(forward: Any, *args: Any, module: Any = context.modules[path], **kwargs: Any) -> Any:
            table = module.position_embeddings if has_weight(module, "cls_token") else module.position_embedding.weight
            return (forward(*args, **kwargs) - table).roll(-1, dims=1) + table

        yield Hypothesis(
            "class-token", "the class token is last; the reference puts it first", Change({path: appended})
        )


def _last_norms(context: StageContext, projector: str) -> list[str]:
    """The first norm after the last block that comes before the projector, if there is one."""
    paths, blocks = list(context.modules), context.script.oracle.blocks
    earlier = paths[: paths.index(projector)]
    last_block = max((earlier.index(block) for block in blocks if block in earlier), default=len(earlier))
    after = [path for path in earlier[last_block:] if not is_within(path, earlier[last_block])]
    return [path for path in after if epsilon_name(context.modules[path])][:1]


def projector_input(context: StageContext) -> Iterator[Hypothesis]:
    config = context.backend.config
    reference = getattr(config, "vision_feature_layer", None)
    if reference is None:
        return

    def projects(path: str) -> bool:
        """It takes rows as wide as the tower's, and gives rows as wide as the decoder's."""
        call, width = context.calls.get(path), text_config(config).hidden_size
        if not (call and len(call.args) == 1 and isinstance(call.args[0], Tensor) and isinstance(call.output, Tensor)):
            return False
        is_in_a_block = any(is_within(path, block) or is_within(block, path) for block in context.script.oracle.blocks)
        has_matrix = any(weight.ndim == 2 for weight in context.modules[path].parameters())
        return has_matrix and not is_in_a_block and call.args[0].is_floating_point() and call.output.shape[-1] == width

    projectors = outermost(list(filter(projects, context.span)))[-1:]
    if not projectors:
        return
    for shift in (-1, 1):
        other = reference + shift if isinstance(reference, int) else [layer + shift for layer in reference]
        detail = f"the features come from hidden state {other}; the reference takes {reference}"
        yield Hypothesis(
            "feature-layer", detail, Change(patches=[partial(patch.object, config, "vision_feature_layer", other)])
        )
    for path in _last_norms(context, projectors[0]):

        def normed(forward: Any, features: Tensor, norm: Any = context.modules[path]) -> Any:
            return forward(type(norm).forward(norm, features))

        yield Hypothesis(
            "extra-norm", "the tower's last norm is applied to the features", Change({projectors[0]: normed})
        )


def window_restore(context: StageContext) -> Iterator[Hypothesis]:
    grid = grid_of(context.inputs)
    for path in context.of_kind(lambda module: hasattr(module, "fullatt_block_indexes")) if grid is not None else ():
        assert grid is not None
        index = window_plan(context.modules[path], grid)[0]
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
