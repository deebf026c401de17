"""Hypotheses that the port's tensor is right, but is another one than its name says, or has its rows misplaced."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.change import Change
from ...engine.replay import Replay, offered, shown
from ...engine.taps import selected
from ..context import StageContext
from ..hypothesis import Hypothesis, Rank

# Another tensor is worth a trial if it is this many times nearer to the port than the stage's own.
NEARER = 3
SAMPLED_ROWS = 32


def _gap(port: Tensor, reference: Tensor) -> float:
    return (
        float((port.flatten().float() - reference.flatten().float()).norm())
        if port.numel() == reference.numel()
        else torch.inf
    )


def another_output(context: StageContext) -> Iterator[Hypothesis]:
    truth, gaps = offered(context.session.offers["truth"]), dict[str, float]()

    def measuring(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        reference = selected(output, "output")
        if (
            reference is not None
            and reference.is_floating_point()
            and reference.ndim > 1
            and reference.numel() == context.port.numel()
        ):
            gaps.setdefault(
                path, _gap(context.port, shown(context.tap, reference) if reference.shape == truth.shape else reference)
            )
        return output

    if not context.tap.module or not truth.is_floating_point():
        return
    run = Replay(context.session, Change({path: partial(measuring, path) for path in context.modules}), is_truth=False)
    run.goes_on = True
    run.reach()
    # Of equals, the first to end is the innermost, which made the tensor.
    path = min(gaps, key=gaps.__getitem__, default=None)
    if path and NEARER * gaps[path] < _gap(context.port, truth):
        yield Hypothesis("other-tensor", f"this is the output of `{path}`", Change(read_from=path), Rank.MODULE)


def shifted_rows(context: StageContext) -> Iterator[Hypothesis]:
    truth = offered(context.session.offers["truth"])
    if not truth.is_floating_point() or truth.ndim < 2 or truth.numel() != context.port.numel():
        return
    reference, port = (side.reshape(-1, truth.shape[-1]).float() for side in (truth, context.port))
    errors = (port - reference).norm(dim=1)
    wrong = (errors > 0.05 * errors.max()).nonzero().flatten()
    if len(wrong) < 2:
        return
    sample = wrong[:: max(1, len(wrong) // SAMPLED_ROWS)]
    gaps, sources = torch.cdist(port[sample], reference).min(1)
    shift = int((sources - sample).mode().values)
    first, last = int(wrong[0]), int(wrong[-1])
    if NEARER * gaps.median() > errors[sample].median() or first + shift < 0 or last + shift >= len(reference):
        return

    def moved(tensor: Tensor) -> Tensor:
        rows = tensor.reshape(reference.shape).clone()
        rows[first : last + 1] = tensor.reshape(reference.shape)[first + shift : last + shift + 1]
        return rows.reshape(tensor.shape)

    ids = context.inputs.get("input_ids")
    is_picture = (
        ids is not None and ids.numel() == len(reference) and len(ids.flatten()[first : last + 1].unique()) == 1
    )
    name, rows = ("placeholder-rows", "the placeholders' rows") if is_picture else ("rows-shifted", "rows")
    detail = f"{rows} {first} to {last} hold what belongs in rows {first + shift} to {last + shift}"
    yield Hypothesis(name, detail, Change(output=moved), Rank.MODULE)


def unwritten_cache(context: StageContext) -> Iterator[Hypothesis]:
    if not context.tap.module and not context.port.any():
        yield Hypothesis("cache-write-lost", "the cache holds only zeros here", Change(output=torch.zeros_like))


HYPOTHESES = [unwritten_cache, another_output, shifted_rows]
