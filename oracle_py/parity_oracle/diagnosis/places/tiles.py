"""Finds the tile of a matrix whose loss is most like the error, from one backward pass and with no fit."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import rules
from .objective import Slopes
from .patches import Patch
from .sites import Site, partial_product

SIZES = (8, 16, 32, 64, 128)
MOST_WEIGHTS = 1 << 25
# So many rows tell which way round a square matrix is stored.
TRIED_ROWS = 8


def _outputs_first(module: nn.Module, inputs: Tensor, outputs: Tensor) -> Tensor | None:
    stored = [weight for weight in dict.values(module._parameters) if weight is not None and weight.ndim == 2]
    if len(stored) != 1 or stored[0].numel() > MOST_WEIGHTS:
        return None
    weight = stored[0].detach().float()
    forms = [form for form in (weight, weight.T) if form.shape == (outputs.shape[1], inputs.shape[1])]
    # A bias is the same in every row.
    return min(
        forms, key=lambda form: float((inputs[:TRIED_ROWS] @ form.T - outputs[:TRIED_ROWS]).var(0).sum()), default=None
    )


def _rule(site: Site, start: int, size: int) -> rules.Rule:
    places = torch.arange(site.width)
    return rules.of_members((places >= start) & (places < start + size), site.noun, site.head)


def likeliest_tiles(
    module: nn.Module, taken: tuple[Site, Slopes], given: tuple[Site, Slopes]
) -> Iterator[tuple[float, Patch]]:
    """One of each size, with how much of the error it may explain. `taken` is the input, and `given` the output."""
    (source, inputs), (target, slopes) = (taken[0], taken[1].value), given
    weight = _outputs_first(module, inputs, slopes.value) if len(inputs) == len(slopes.value) else None
    if weight is None:
        return
    along, energy = weight * (slopes.whole.T @ inputs), weight**2 * (slopes.reach.T @ inputs**2)
    for size in (size for size in SIZES if size < min(weight.shape)):
        pooled = functional.avg_pool2d(torch.stack([along, energy]), size, ceil_mode=True, divisor_override=1)
        changes = pooled[0] / pooled[1].clamp(min=1e-30)
        promises = changes * pooled[0]
        row, column = map(int, torch.unravel_index(promises.argmax(), promises.shape))
        lost, spoilt = _rule(source, column * size, size), _rule(target, row * size, size)
        site = partial_product(source, lost.members, lost.words or "all", target.width)
        # Where rows are alike, the effects of a tile's weights add up, and its change looks larger than it is.
        gain = max(0.0, 1 + float(changes[row, column]))
        yield float(promises[row, column]), Patch([site], rules.everything(len(site.labels)), spoilt, gain)
