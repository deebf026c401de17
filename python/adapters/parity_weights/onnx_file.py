"""An ONNX graph's constants, named for the checkpoint's tensors: by a name where one was kept, or else by value."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from parity_child.job import HEAD
from parity_onnx.graph import Graph, attribute, scope

from .formats import Decoded, FileTensor, Float, Grid, Index
from .layouts import squeezed
from .listing import Listing
from .onnx_constants import Constant, Use, unread_codes, uses_at
from .pairing import role_of
from .search import NEAR_FLOAT, NEAR_QUANTISED
from .settings import HEADS, Section, Stated
from .source import Source
from .stored import Stored

SAMPLED = 512
_QUANTISERS_SUFFIX = re.compile(r"(_quantized|_Q[248]|_Bnb4)$")
_NORM_WEIGHT = re.compile(r"norm\w*\.weight$")
# No weight is smaller, in bytes, than this.
FEWEST_CODES = 256


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(9), name)


class Matcher:
    def __init__(self, graph: Graph, source: Source) -> None:
        self._graph, self._source = graph, source
        # An encoder's own file names its modules without it.
        self._prefix = "encoder." if graph.path.name.startswith("encoder_model") else ""
        self._read: set[str] = set()
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for name in sorted(source.tensors, key=_natural):
            self._by_size[source.tensors[name].raw.size].append(name)
        self._has_batch_norm = any(name.endswith("running_var") for name in source.tensors)
        self._last = ""
        # The node that uses each of the checkpoint's tensors.
        self.users: dict[str, int] = {}
        self.by_value = 0
        # By the role of each norm that has been matched.
        self.plus_one: dict[str, bool] = {}

    def _has_one_added(self, use: Use, name: str) -> bool:
        """An exporter may fold the 1 that a norm adds to its weight. The first layer decides for all."""
        values, own = use.constant.values, self._source.original(name)
        if not _NORM_WEIGHT.search(name) or use.node.op_type == "Add" or values.shape != own.shape:
            return False
        if role_of(name) in self.plus_one:
            return self.plus_one[role_of(name)]
        return bool(np.abs(values - own.values() - 1).max() < NEAR_FLOAT * np.abs(values).max())

    def _laid_out(self, use: Use, name: str) -> Constant:
        constant = use.constant.transposed() if use.is_product and self._source.is_input_major(name) else use.constant
        if isinstance(constant.rounding, Float) and self._has_one_added(use, name):
            rounding = Float("f16" if constant.values.dtype == np.float16 else "f32", offset=1.0)
            return replace(constant, values=constant.values.astype(np.float32) - 1, rounding=rounding)
        return constant

    def _distance(self, use: Use, name: str) -> float:
        values, own = self._laid_out(use, name).values, self._source.original(name)
        places = np.arange(0, values.size, values.size // SAMPLED | 1)
        sample = Stored(own.dtype, own.raw.flat[places]).values().astype(np.float64)
        return float(np.linalg.norm(values.flat[places] - sample) / (np.linalg.norm(sample) or 1))

    def is_folded(self, use: Use) -> bool:
        """An exporter folds a batch norm into the convolution before it, and keeps that one's names."""
        return use.node.op_type.startswith("Conv") and self._has_batch_norm

    def _by_name(self, use: Use) -> str | None:
        """The node's module comes first, since exporters keep one copy of constants that are equal."""
        node, constant = use.node, use.constant
        if self.is_folded(use):
            return None
        is_bias = constant.values.ndim == 1 and (node.op_type == "Add" or constant.name in node.input[2:])
        names = [f"{self._prefix}{scope(node)}.{'bias' if is_bias else 'weight'}"] if scope(node) else []
        for name in (*names, _QUANTISERS_SUFFIX.sub("", constant.name)):
            found = self._source.find(name, constant.values.size)
            if found and found not in self.users and self._source.tensors[found].raw.size == constant.values.size:
                return found
        return None

    def _is_near(self, use: Use, distance: float) -> bool:
        return distance < (NEAR_QUANTISED if isinstance(use.constant.rounding, Grid) else NEAR_FLOAT)

    def _by_values(self, use: Use) -> str | None:
        """Among equal tensors, such as norms that are all ones, the nearest in the model to the last match."""
        free = [name for name in self._by_size[use.constant.values.size] if name not in self.users]
        distances = {name: self._distance(use, name) for name in free if use.constant.values.size > 1}
        near = [name for name in distances if self._is_near(use, distances[name])]

        def shared_parts(name: str) -> int:
            return len(list(takewhile(bool, map(operator.eq, name.split("."), self._last.split(".")))))

        return min(near, key=lambda name: (distances[name], -shared_parts(name)), default=None)

    def _tied_embedding(self, use: Use) -> str | None:
        embedding = self._source.tied_to()
        if not use.is_product or not embedding or HEAD in self.users:
            return None
        if self._source.tensors[embedding].shape != use.constant.values.shape:
            return None
        is_head = scope(use.node).endswith("lm_head") or self._is_near(use, self._distance(use, embedding))
        return embedding if is_head else None

    def _decoded(self, at: int, place: int, name: str | None, index: Index) -> Decoded:
        """It is read anew, so that a whole model is never held."""
        use = uses_at(self._graph, at)[place]
        constant = self._laid_out(use, name) if name else use.constant
        return Decoded(constant.values.reshape(self._shape(use, name))[index], constant.format, constant.rounding)

    def _shape(self, use: Use, name: str | None) -> tuple[int, ...]:
        if name is None:
            return use.constant.values.shape
        own, shape = self._laid_out(use, name).values.shape, self._source.original(name).shape
        return own if len(own) == len(shape) == 2 else shape

    def _must_be_a_weight(self, use: Use) -> bool:
        """Masks, tables of positions and the like are constants too."""
        shape = squeezed(use.constant.values.shape)
        if use.constant.name in self._read or self.is_folded(use) or len(shape) < 2:
            return False
        free = (name for name in self._by_size[use.constant.values.size] if name not in self.users)
        is_like_one = any(sorted(squeezed(self._source.tensors[name].shape)) == sorted(shape) for name in free)
        takes_weights = use.node.op_type.endswith(("Gather", "Conv", "MoE")) and is_like_one
        return use.is_product or takes_weights or not isinstance(use.constant.rounding, Float)

    def named(self, use: Use, place: int) -> FileTensor:
        """`place` is among its node's constants."""
        name = HEAD if self._tied_embedding(use) else self._by_name(use)
        if name is None and (name := self._by_values(use)):
            self.by_value += 1
        if name:
            self.users[name], self._last = use.at, name
            self.plus_one.setdefault(role_of(name), self._has_one_added(use, name))
        is_optional = not name and not self._must_be_a_weight(use)
        self._read.add(use.constant.name)
        decode = partial(self._decoded, use.at, place, name)
        return FileTensor(
            use.constant.name, self._shape(use, name), decode, [name] if name else [], use.constant.inputs, is_optional
        )


def _epsilons(graph: Graph) -> list[tuple[str, float]]:
    """A norm has it as an attribute, or adds it just before a square root."""
    found = []
    for node in graph.nodes:
        if node.op_type.endswith(("LayerNormalization", "RMSNormalization")):
            found.append((f"the epsilon of {node.name or node.output[0]}", attribute(node, "epsilon", 1e-5)))
        elif node.op_type == "Add" and any(reader.op_type == "Sqrt" for reader in graph.consumers[node.output[0]]):
            addends = (addend for addend in map(graph.stored, node.input) if addend is not None and addend.size == 1)
            # f16 cannot hold a small epsilon, and converters raise it on purpose.
            found += [
                (f"the epsilon of {node.name or node.output[0]}", one.item()) for one in addends if one.itemsize > 2
            ]
    return found


def _read_settings(graph: Graph, source: Source, listing: Listing) -> None:
    """A graph has a copy of a setting in each layer."""
    section = Section(source)

    def compare(due: Callable[[], Stated], copies: list[tuple[str, Any]]) -> None:
        for stored_as, value in copies if copies and due().value is not None else []:
            listing.add_setting(due().key, stored_as, value, due().value)

    def of_attention(key: str) -> list[tuple[str, Any]]:
        fused = (node for node in graph.nodes if node.op_type.endswith("Attention"))
        return [(f"{key} of {node.name}", attribute(node, key)) for node in fused if attribute(node, key)]

    # A tower or a latent attention has settings of its own, and a node does not say whose it is.
    if not source.config.keys() & {"vision_config", "kv_lora_rank"}:
        compare(section.epsilon, _epsilons(graph))
        compare(lambda: section.first(*HEADS), of_attention("num_heads"))
        compare(section.key_value_heads, of_attention("kv_num_heads"))


def _read_graph(graph: Graph, source: Source, listing: Listing) -> set[str]:
    """Gives the checkpoint's tensors that it holds."""
    matcher, places, is_f16, quantised = Matcher(graph, source), {}, set(), []
    for at in range(len(graph.nodes)):
        for place, use in enumerate(uses_at(graph, at)):
            places[tensor := matcher.named(use, place)] = at
            is_f16 |= {tensor} if use.constant.values.dtype == np.float16 else set()
            quantised += [] if isinstance(use.constant.rounding, Float) else [use.node]
            if matcher.is_folded(use):
                listing.leave_to_a_run("the convolutions that batch norms are folded into")
    for name, node in unread_codes(graph, quantised, FEWEST_CODES):
        listing.add_unread(name, f"parity cannot read the weights of a {node.op_type} node")
    holders = listing.add_tensors(list(places), is_known=True)
    listing.facts["users"][graph.label] = {
        name: max(places.get(tensor, 0) for tensor in tensors) for name, tensors in holders.items()
    }
    listing.facts["is_f16"] |= any(is_f16.intersection(tensors) for tensors in holders.values())
    if any(matcher.plus_one.values()):
        listing.leave_to_a_run("the 1 that is added to the norms' weights")
    if matcher.by_value:
        listing.leave_to_a_run("the places of the tensors that have no name")
        listing.notes.append(
            f"{matcher.by_value} of the tensors in {graph.label} have no name and were matched by value, "
            "so only a run can show that each is used in the right place"
        )
    _read_settings(graph, source, listing)
    return set(holders)


def read_onnx(paths: list[Path], source: Source, listing: Listing) -> None:
    listing.facts = {"users": {}, "is_f16": False}
    held = [_read_graph(graph, source, listing) for path in paths for graph in Graph.all_in(path)]
    # An exporter drops what the outputs do not need, and products with one, but it treats all layers alike.
    roles = {role_of(name) for names in held for name in names}
    listing.needless.update(
        name for name, own in source.tensors.items() if own.raw.ndim == 1 and (own.values() == 1).all()
    )
    listing.require(lambda name: role_of(name) in roles)
