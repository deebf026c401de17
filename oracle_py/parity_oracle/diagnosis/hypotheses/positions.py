"""Hypotheses about rotary embeddings and the positions that feed them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from ...engine.change import Change
from ...engine.precision import all_in_f64, is_rotary
from ...engine.watcher import ModuleCall
from .. import edits
from ..context import Source, StageContext
from ..hypothesis import Fit, Hypothesis, Rank, plain

GRID_WIDTHS = (8, 12, 14, 16, 18, 24, 32, 48, 64)
THETAS = (1e2, 1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)


def _positions_of(call: ModuleCall) -> Tensor | None:
    given = [call.kwargs.get("position_ids"), *reversed(call.args)]
    return next((value for value in given if isinstance(value, Tensor) and not value.is_floating_point()), None)


def rotary_modules(context: StageContext) -> list[str]:
    """Those that this step has run, and that serve the stage."""
    ends = [*context.span, context.tap.module]
    paths = [path for path in context.calls if is_rotary(context.modules[path])]
    return [path for path in paths if any(end.startswith(path.rpartition(".")[0]) for end in ends)]


def rotary_positions(context: StageContext) -> dict[str, Tensor]:
    """The positions that each of those was given."""
    given = {path: _positions_of(context.calls[path]) for path in rotary_modules(context)}
    return {path: positions for path, positions in given.items() if positions is not None}


def _with_positions(path: str, change: Callable[[Tensor], Tensor]) -> Change:
    def moved(forward: Any, *args: Any, **kwargs: Any) -> Any:
        reference = _positions_of(ModuleCall(args, kwargs, None))

        def given(value: Any) -> Any:
            return change(value) if reference is not None and value is reference else value

        return forward(*map(given, args), **{name: given(value) for name, value in kwargs.items()})

    return Change({path: moved})


def rotation(context: StageContext) -> Iterator[Hypothesis]:
    if "rotation" not in context.functions:
        return
    # Some models turn queries and keys in one call, and some in two.
    count = 1 if isinstance(context.functions["rotation"].output, Tensor) else 2

    def unrotated(rotate: Any, *args: Any, **kwargs: Any) -> Any:
        return args[0] if count == 1 else args[:count]

    def paired(order: Callable[[int], Tensor], keeps_places: bool, rotate: Any, *args: Any, **kwargs: Any) -> Any:
        index = order(args[0].shape[-1])
        turned = rotate(*(side[..., index] for side in args[:count]), *args[count:], **kwargs)
        sides = [side[..., index.argsort()] if keeps_places else side for side in ([turned] if count == 1 else turned)]
        return sides[0] if count == 1 else tuple(sides)

    def evens_first(width: int) -> Tensor:
        return torch.arange(width).reshape(-1, 2).T.flatten()

    def halves_woven(width: int) -> Tensor:
        return evens_first(width).argsort()

    def across_the_head(turned: int, width: int) -> Tensor:
        is_turned = torch.arange(width) % (width // 2) < turned // 2
        return is_turned.argsort(descending=True, stable=True)

    def one_side(turned: int, rotate: Any, *args: Any, **kwargs: Any) -> Any:
        return tuple(side if at == turned else args[at] for at, side in enumerate(rotate(*args, **kwargs)))

    adjacent = "RoPE turns adjacent channels; the reference pairs the two halves"
    halves = "RoPE pairs the two halves; the reference turns adjacent channels"
    options: list[tuple[str, str, Any]] = [
        ("rope-missing", "queries and keys are not rotated", unrotated),
        ("rope-pairing", adjacent, partial(paired, evens_first, True)),
        ("rope-pairing", halves, partial(paired, halves_woven, False)),
    ]
    widths = [one.shape[-1] for one in context.functions["rotation"].args if isinstance(one, Tensor) and one.ndim]
    if len(widths) > count and (table := widths[count]) < widths[0]:
        detail = f"RoPE pairs channels half a head apart; the reference pairs the halves of the first {table}"
        options.append(("rope-pairing", detail, partial(paired, partial(across_the_head, table), True)))
    if count == 2:
        options.append(("rope-missing", "keys are not rotated", partial(one_side, 0)))
        options.append(("rope-missing", "queries are not rotated", partial(one_side, 1)))
    for name, detail, around in options:
        yield Hypothesis(name, detail, Change(functions={"rotation": around}))


@dataclass
class Table:
    """One buffer of frequencies. A model may have one for each type of layer."""

    module: Any
    path: str
    layer_type: str

    @property
    def buffer(self) -> str:
        return f"{self.layer_type}_inv_freq".lstrip("_")

    def settings(self, config: Any = None) -> dict[str, Any]:
        every = getattr(config or getattr(self.module, "config", None), "rope_parameters", None) or {}
        return (every.get(self.layer_type) if self.layer_type else every) or {}

    @property
    def scaling(self) -> str | None:
        kind = self.settings().get("rope_type")
        return kind if kind in ("linear", "dynamic", "yarn", "longrope", "llama3") else None

    def frequencies(self) -> Tensor:
        reference: Tensor = dict.__getitem__(self.module._buffers, self.buffer)
        return reference

    def with_frequencies(self, exact: Tensor) -> Change:
        return Change(patches=[partial(edits.buffer, self.module, self.buffer, lambda: exact)], patched=[self.path])

    def with_settings(self, **settings: Any) -> Change:
        """The module as transformers would build it from another config."""
        config = copy.copy(self.module.config)
        vars(config)["rope_parameters"] = copy.deepcopy(config.rope_parameters)
        self.settings(config).update(settings)
        with all_in_f64():
            rebuilt = type(self.module)(config)
        change = self.with_frequencies(rebuilt._buffers[self.buffer].double())
        # A table that depends on the sequence's length is made from these as the module runs.
        original = self.buffer.replace("inv_freq", "original_inv_freq")
        if original in rebuilt._buffers:
            change.patches.append(partial(edits.buffer, self.module, original, rebuilt._buffers[original].double))
        derived = [name for name in vars(rebuilt) if name.endswith(("attention_scaling", "rope_type", "config"))]
        change.patches += [edits.attribute(self.module, name, vars(rebuilt)[name]) for name in derived]
        return change

    def with_theta(self, theta: float) -> Change:
        return self.with_settings(rope_theta=theta) if self.scaling else self.with_frequencies(self._plain(theta))

    def _plain(self, theta: float) -> Tensor:
        count = len(self.frequencies())
        return torch.tensor(theta, dtype=torch.float64) ** -(torch.arange(count, dtype=torch.float64) / count)

    def theta(self) -> float | None:
        """`None` if the frequencies do not follow from one."""
        reference = self.frequencies()
        if self.scaling:
            return float(self.settings()["rope_theta"])
        if reference.ndim != 1 or len(reference) < 2 or not reference[1] > 0:
            return None
        theta = float(self.settings().get("rope_theta") or f"{float(reference[1]) ** -len(reference):.4g}")
        return theta if torch.allclose(self._plain(theta).float(), reference.float(), rtol=1e-3) else None

    def unscaled(self) -> Hypothesis:
        detail = f"`rope_scaling` ({self.scaling}) is ignored"
        return Hypothesis("rope-scaling", detail, self.with_settings(rope_type="default"))


def tables_of(context: StageContext, path: str) -> list[Table]:
    module = context.modules[path]
    names = [name for name in module._buffers if name.endswith("inv_freq") and "original" not in name]
    return [Table(module, path, name.removesuffix("inv_freq").rstrip("_")) for name in names]


def _theta_fit(table: Table, reference: float, others: list[float]) -> Fit:
    where = f" in the {table.layer_type} layers" if table.layer_type else ""
    likely = sorted({*THETAS, *others} - {reference})

    def sentence(theta: str) -> str:
        return f"RoPE's theta is {theta}{where}; the reference uses {plain(reference)}"

    return Fit("rope-theta", reference, table.with_theta, sentence, likely, starts=likely, odd_rank=Rank.SETTING)


def _scaling(table: Table) -> Iterator[Hypothesis | Fit]:
    yield table.unscaled()
    factor = f"{table.layer_type}_attention_scaling".lstrip("_")
    if getattr(table.module, factor, 1) != 1:
        change = Change(patches=[edits.attribute(table.module, factor, 1.0)], patched=[table.path])
        yield Hypothesis("rope-scaling", "the attention factor of `rope_scaling` is left out of the table", change)
    if table.scaling != "linear" and "factor" in table.settings():
        detail = f"`rope_scaling` is linear; the config has {table.scaling}"
        yield Hypothesis("rope-scaling", detail, table.with_settings(rope_type="linear"))
    for used, unused in permutations(("short_factor", "long_factor")) if table.scaling == "longrope" else ():
        detail = f"RoPE uses `{used}` at a length where the reference uses `{unused}`"
        yield Hypothesis("rope-scaling", detail, table.with_settings(**{unused: table.settings()[used]}))
    if reference := table.settings().get("factor"):
        likely = [2.0**power for power in range(7) if 2.0**power != reference]
        yield Fit(
            "rope-scaling",
            reference,
            lambda factor: table.with_settings(factor=factor),
            lambda factor: f"the factor of `rope_scaling` is {factor}; the config has {plain(reference)}",
            likely,
            starts=likely,
        )


def _other_settings(table: Table) -> Iterator[Hypothesis]:
    """Keys that a runtime may not read."""
    settings = table.settings()
    for key, value in settings.items():
        if isinstance(value, bool) and table.scaling:
            detail = f"RoPE's `{key}` is {str(not value).lower()}; the config has {str(value).lower()}"
            yield Hypothesis("rope-scaling", detail, table.with_settings(**{key: not value}))
    if (share := settings.get("partial_rotary_factor") or 1) < 1:
        detail = f"RoPE turns the whole head: `partial_rotary_factor` is ignored; the config has {plain(share)}"
        yield Hypothesis("rope-extent", detail, table.with_settings(partial_rotary_factor=1.0))


def frequencies(context: StageContext) -> Iterator[Hypothesis | Fit]:
    for path in rotary_modules(context):
        tables = tables_of(context, path)
        thetas = [theta for table in tables if (theta := table.theta())]
        for table in tables:
            if table.scaling:
                yield from _scaling(table)
            yield from _other_settings(table)
            if reference := table.theta():
                yield _theta_fit(table, reference, thetas)
                if table.scaling and reference != 1e4:
                    detail = f"`rope_scaling` is ignored, and RoPE's theta is {plain(1e4)} for {plain(reference)}"
                    yield Hypothesis("rope-scaling", detail, table.with_settings(rope_type="default", rope_theta=1e4))
            rounded = table.with_frequencies(table.frequencies().bfloat16().double())
            yield Hypothesis("rope-low-precision", "RoPE's frequencies are rounded to bf16", rounded)
            coarse = _with_positions(path, lambda positions: positions.bfloat16().long())
            yield Hypothesis("rope-low-precision", "RoPE's positions are rounded to bf16", coarse)
            detail = "RoPE's positions and frequencies are rounded to bf16"
            yield Hypothesis("rope-low-precision", detail, coarse.together_with(rounded))


def other_positions(context: StageContext) -> Iterator[Hypothesis]:
    if not context.attentions:
        return
    seen = [*context.attentions.values()][-1].args[2].shape[-2]
    for path, positions in rotary_positions(context).items():
        options: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {}
        if positions.ndim == 3:
            routed = ("position-routing", "positions count 0, 1, 2; the reference uses M-RoPE's")
            lost = ("mrope-delta-lost", "the position is the cache's length, without the M-RoPE delta")
            options[lost if context.step else routed] = lambda reference: torch.arange(
                seen - reference.shape[-1], seen
            ).expand_as(reference)
            swapped = ("position-axes", "the positions' height and width are swapped")
            options[swapped] = lambda reference: torch.cat([reference[:-2], reference[-2:].flip(0)])
        options["position-shifted", "every position is 1 too high"] = lambda reference: reference + 1
        options["position-shifted", "every position is 1 too low"] = lambda reference: reference - 1
        options["rope-direction", "RoPE turns the other way, as if positions were negative"] = lambda reference: (
            -reference
        )
        options["rope-twice", "RoPE is applied twice, as if positions were double"] = lambda reference: 2 * reference
        first = _positions_of(context.watcher.first_rotations[path])
        if context.step > 0:
            options["position-restarted", "this step's positions start again at 0"] = lambda reference: (
                reference - reference.min()
            )
        if context.step > 0 and first is not None and first.shape[-1] >= positions.shape[-1]:
            again = partial(lambda first, reference: first[..., : reference.shape[-1]].expand_as(reference), first)
            options["position-restarted", "this step has the first step's positions again"] = again
        for (name, detail), change in options.items():
            yield Hypothesis(name, detail, _with_positions(path, change))


def short_table(context: StageContext) -> Iterator[Hypothesis]:
    """A table that is made once may be too short, and then ends at or just before the first position that is wrong."""
    row = context.first_wrong_row
    for path, positions in rotary_positions(context).items() if context.attentions and row else ():
        first = int(positions.flatten()[(row or 0) % positions.numel()])
        for size in sorted({first, 1 << first.bit_length() >> 1} - {0, 1}):
            wrapped = _with_positions(path, partial(torch.remainder, other=size))
            yield Hypothesis("position-limit", f"RoPE's positions start again after {size} tokens", wrapped)
            held = _with_positions(path, partial(torch.clamp, max=size - 1))
            yield Hypothesis("position-limit", f"RoPE's positions stop at {size - 1}", held)


def _on_grid(picture: range, width: int, reference: Tensor) -> Tensor:
    """M-RoPE's positions, with a picture's tokens in rows of `width`, and the text going on after its longer side."""
    laid, count, start = reference.clone(), torch.arange(len(picture)), reference[-1, 0, picture.start]
    laid[-2:, 0, picture.start : picture.stop] = start + torch.stack([count // width, count % width])
    side = max(width, -(-len(picture) // width))
    laid[-3:, 0, picture.stop :] = start + side + torch.arange(reference.shape[-1] - picture.stop)
    return laid


def other_grids(context: StageContext) -> Iterator[Hypothesis]:
    """An export may fix the grid of its example picture, or take the height for the width."""
    for path, positions in rotary_positions(context).items() if context.attentions else ():
        if positions.ndim != 3 or len(positions) < 3 or positions.shape[1] != 1:
            continue
        times, rows, columns = positions[-3:, 0]
        # All axes agree in text, and in a picture's first token.
        spatial = ((rows != times) | (columns != times)).nonzero().flatten().tolist()
        if not spatial or spatial[-1] - spatial[0] + 1 != len(spatial):
            continue
        picture = range(spatial[0] - 1, spatial[-1] + 1)
        reference = int(columns[picture[-1]] - columns[picture[0]]) + 1
        for width in sorted({*GRID_WIDTHS, len(picture) // reference} - {reference}):
            detail = f"the picture's positions are those of a grid {width} tokens wide; it is {reference} wide"
            yield Hypothesis("position-grid", detail, _with_positions(path, partial(_on_grid, picture, width)))


HYPOTHESES: list[Source] = [rotation, frequencies, other_positions, short_table, other_grids]
