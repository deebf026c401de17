"""The tensors inside a failing stage, each seen as `[rows, width]`, with the way to edit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...engine.activations import is_activation
from ...engine.change import Change
from ...engine.precision import is_rotary
from ...engine.taps import selected, with_selected
from ...evidence.experts import expert_counts, picks_given
from ..context import StageContext
from ..hypotheses.attention import with_argument
from .labels import Grids, RowLabels

Edit = Callable[[Tensor], Tensor]
# Its rows and their width.
Size = tuple[RowLabels, int]

# Every expert's output for every row is held, unless that is more elements than this.
MOST_EXPERT_OUTPUTS = 1 << 27


class Kind(Enum):
    # What a matrix is multiplied by.
    INPUT = auto()
    OUTPUT = auto()
    # The part of a matrix's product that comes from some of its inputs.
    PRODUCT = auto()
    # Queries, keys or values as attention gets them.
    OPERAND = auto()
    # Keys and values together, as a cache holds them.
    CACHE = auto()
    # What attention gives, unless that is a matrix's input.
    RESULT = auto()
    # One factor for each key, on the weight that attention gives it.
    SIGHT = auto()
    # One factor for each head of each query and each tile of keys, on the weights of those keys.
    TILES = auto()
    # Each row's weight for each expert.
    ROUTING = auto()


@dataclass(eq=False)
class Site:
    kind: Kind
    path: str
    title: str
    labels: RowLabels
    width: int
    change: Callable[[Edit], Change]
    # The width of a head, and what one is called.
    head: tuple[int, str] | None = None
    is_of_a_matrix: bool = False

    @property
    def is_attentions_result(self) -> bool:
        return self.kind is Kind.RESULT or (self.kind is Kind.INPUT and self.head is not None)

    @property
    def noun(self) -> str:
        return "expert" if self.kind is Kind.ROUTING else "channel"


def edited(tensor: Tensor, edit: Edit, size: Size, swap: tuple[int, int] | None = None) -> Tensor:
    """`swap` moves an axis so that the rows come first."""
    turned = tensor.movedim(*swap) if swap else tensor
    labels, width = size
    # A module may run twice, on tensors of two sizes.
    if tensor.numel() % (labels.sequences * width) or tensor.numel() > len(labels) * width:
        return tensor
    # A sample has only the first tokens of each sequence.
    given = turned.reshape(labels.sequences, -1, width)
    whole = functional.pad(given, (0, 0, 0, len(labels) // len(given) - given.shape[1]))
    changed = edit(whole.flatten(0, 1)).reshape(whole.shape)[:, : given.shape[1]].to(tensor.dtype).reshape(turned.shape)
    return changed.movedim(*swap[::-1]).contiguous() if swap else changed


def _on_input(path: str, size: Size, swap: tuple[int, int] | None, edit: Edit) -> Change:
    return Change({path: lambda forward, x, *args, **kwargs: forward(edited(x, edit, size, swap), *args, **kwargs)})


def _on_output(path: str, size: Size, swap: tuple[int, int] | None, edit: Edit) -> Change:
    def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        tensor = selected(output, "output")
        return output if tensor is None else with_selected(output, "output", edited(tensor, edit, size, swap))

    return Change({path: call})


def partial_product(site: Site, inputs: Tensor, words: str, width: int) -> Site:
    """Of the matrix whose input is `site`, with only the channels that `inputs` flags."""

    def change(edit: Edit) -> Change:
        def call(forward: Any, x: Tensor) -> Tensor:
            whole = forward(x)
            part = whole - forward(x * ~inputs)
            return whole - part + edited(part, edit, (site.labels, width))

        return Change({site.path: call})

    title = f"{site.title.replace('the input', 'the output')}, in the terms that come from {words} of its input"
    return Site(Kind.PRODUCT, site.path, title, site.labels, width, change)


class SiteFinder:
    def __init__(self, context: StageContext, grids: Grids) -> None:
        self._context, self._grids = context, grids

    def sites(self) -> list[Site]:
        """In the order in which the stage computes them."""
        context, found = self._context, list[Site]()
        made: list[Tensor] = []
        for path in (path for path in context.span if path and path in context.calls):
            module, output = context.modules[path], selected(context.calls[path].output, "output")
            if is_rotary(module) or is_activation(module) or not _is_activation_tensor(output):
                continue
            found += self._in_attention(path) if path in context.attentions else ()
            found += self._of_routing(path)
            found += self._of_input(path)
            if not any(output is earlier for earlier in made) and not isinstance(module, nn.Dropout | nn.Identity):
                found += self._of_output(path)
            made += [] if output is None else [output]
        return found

    def _is_matrix(self, path: str) -> bool:
        module = self._context.modules[path]
        weights = [weight for weight in dict.values(module._parameters) if weight is not None]
        return any(weight.ndim > 1 for weight in weights) and not isinstance(module, nn.Embedding)

    def _layout(self, path: str, tensor: Tensor) -> tuple[RowLabels, int, tuple[int, int] | None]:
        if isinstance(self._context.modules[path], nn.modules.conv._ConvNd | nn.modules.batchnorm._NormBase):
            return self._grids.of(len(tensor), tensor[0, 0].numel()), tensor.shape[1], (1, -1)
        # A row may be split into heads.
        is_split = tensor.ndim == 4 and tensor.shape[:2].numel() == len(self._grids.stage)
        labels = self._grids.of_rows(tensor.shape[: 2 if is_split else -1].numel())
        return labels, tensor.numel() // len(labels), None

    def _attention_around(self, path: str) -> Any:
        return self._context.attentions.get(path.rpartition(".")[0])

    def _projects_attention(self, path: str) -> bool:
        call, given = self._attention_around(path), self._context.calls[path].args
        output = call and selected(call.output, "output")
        return bool(call and given) and _is_activation_tensor(given[0]) and _are_equal(given[0], output)

    def _of_input(self, path: str) -> Iterator[Site]:
        call = self._context.calls[path]
        if self._is_matrix(path) and len(call.args) == 1 and not call.kwargs and _is_activation_tensor(call.args[0]):
            labels, width, swap = self._layout(path, call.args[0])
            head = (self._attention_around(path).args[3].shape[-1], "head") if self._projects_attention(path) else None
            change, title = (
                partial(_on_input, path, (labels, width), swap),
                f"the input of {self._context.spelt([path])}",
            )
            yield Site(
                Kind.INPUT, path, title, labels, width, change, head, swap is None and isinstance(call.output, Tensor)
            )

    def _of_output(self, path: str) -> Iterator[Site]:
        output, attention = selected(self._context.calls[path].output, "output"), self._attention_around(path)
        assert output is not None
        labels, width, swap = self._layout(path, output)
        head = None
        if attention and not self._projects_attention(path):
            heads = [_heads(attention.args, place) for place in (1, 2, 3)]
            head = next((one for count, one in heads if count * one[0] == width), None)
        change, title = partial(_on_output, path, (labels, width), swap), f"the output of {self._context.spelt([path])}"
        yield Site(Kind.OUTPUT, path, title, labels, width, change, head, self._is_matrix(path) and swap is None)

    def _in_attention(self, path: str) -> Iterator[Site]:
        context, args = self._context, self._context.attentions[path].args
        if any(tensor.ndim != 4 for tensor in args[1:4]):
            return
        name, batch = context.spelt([path]), len(args[1])
        queries, keys = self._grids.of(batch, args[1].shape[2]), self._grids.of(batch, args[2].shape[2], are_keys=True)
        cached = "cached " if len(keys) > len(queries) else ""
        operands: dict[str, tuple[int, ...]] = {"queries": (1,), f"{cached}keys": (2,), f"{cached}values": (3,)}
        operands |= {f"{cached}keys and values": (2, 3)} if args[2].shape[:3] == args[3].shape[:3] else {}
        for words, places in operands.items():
            labels, (count, (_, noun)) = queries if places == (1,) else keys, _heads(args, places[0])
            head = sum(args[place].shape[-1] for place in places)
            change = partial(self._on_operands, path, places, (labels, count * head))
            kind = Kind.OPERAND if len(places) == 1 else Kind.CACHE
            yield Site(kind, path, f"the {words} of {name}", labels, count * head, change, (head, noun))
        yield Site(
            Kind.SIGHT, path, f"the {cached}keys that {name} should see", keys, 1, partial(self._on_sight, path, keys)
        )
        if not any(self._projects_attention(inner) for inner in context.span if inner in context.calls):
            head = args[3].shape[-1]
            change = partial(self._on_result, path, (queries, args[1].shape[1] * head))
            title = f"attention's result in {name}"
            yield Site(Kind.RESULT, path, title, queries, args[1].shape[1] * head, change, (head, "head"))

    def _attending(self, path: str, call: Callable[..., Any]) -> Change:
        module = self._context.modules[path]

        def attend(real: Any, *args: Any, **kwargs: Any) -> Any:
            return call(real, *args, **kwargs) if args[0] is module else real(*args, **kwargs)

        return Change(functions={"attention": attend}, patched=[path])

    def _on_operands(self, path: str, places: tuple[int, ...], size: Size, edit: Edit) -> Change:
        def call(real: Any, *args: Any, **kwargs: Any) -> Any:
            joined = edited(torch.cat([args[place] for place in places], -1), edit, size, (1, 2))
            parts = dict(zip(places, joined.split([args[place].shape[-1] for place in places], -1), strict=True))
            return real(*(parts.get(place, value) for place, value in enumerate(args)), **kwargs)

        return self._attending(path, call)

    def _on_result(self, path: str, size: Size, edit: Edit) -> Change:
        def call(real: Any, *args: Any, **kwargs: Any) -> Any:
            output, *rest = real(*args, **kwargs)
            return edited(output, edit, size), *rest

        return self._attending(path, call)

    def _on_sight(self, path: str, keys: RowLabels, edit: Edit) -> Change:
        def mask(reference: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
            factors = edited(torch.ones(len(key), 1, 1, key.shape[2]), edit, (keys, 1))
            added = factors.abs().clamp(min=1e-30).log().to(query.dtype).expand(-1, -1, query.shape[2], -1)
            return added if reference is None else reference[..., : key.shape[2]] + added

        return with_argument(self._context, [path], "attention_mask", mask)

    def _of_routing(self, path: str) -> Iterator[Site]:
        module, args = self._context.modules[path], self._context.calls[path].args
        if (picks := picks_given(module, args)) is None:
            return
        hidden, (count,) = args[0], expert_counts(module)
        labels = self._grids.of_rows(len(picks))
        labels.experts = picks
        if hidden.numel() * count <= MOST_EXPERT_OUTPUTS:
            title = f"the experts' weights in {self._context.spelt([path])}"
            yield Site(Kind.ROUTING, path, title, labels, count, _Reweighting(path, count).change)


class _Reweighting:
    """Lets a row take from any expert. No edit here changes the experts' input, so their outputs are kept."""

    def __init__(self, path: str, count: int) -> None:
        self._path, self._count = path, count
        self._outputs: Tensor | None = None

    def _every_output(self, forward: Any, hidden: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        if self._outputs is None:
            only, ones = torch.zeros_like(picks[:, :1]), torch.ones_like(weights[:, :1])
            with torch.no_grad():
                self._outputs = torch.stack([forward(hidden, only + expert, ones) for expert in range(self._count)], 1)
        return self._outputs

    def change(self, edit: Edit) -> Change:
        def call(forward: Any, hidden: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
            dense = edit(weights.new_zeros(len(picks), self._count).scatter(1, picks, weights))
            output: Tensor = forward(hidden, picks, dense.gather(1, picks).to(weights.dtype))
            others = dense.scatter(1, picks, 0.0)
            if not (others.requires_grad or others.any()):
                return output
            outputs = self._every_output(forward, hidden, picks, weights)
            return output + (others.to(outputs.dtype)[:, None] @ outputs)[:, 0].to(output.dtype)

        return Change({self._path: call})


def _is_activation_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and value.numel() > 0


def _are_equal(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and one.numel() == other.numel() and torch.equal(one.flatten(), other.flatten())


def _heads(args: tuple[Any, ...], place: int) -> tuple[int, tuple[int, str]]:
    """Of one of attention's operands: their number, and their width and name."""
    count = args[place].shape[1]
    return count, (args[place].shape[-1], "head" if count == args[1].shape[1] else "KV head")
