"""Matches an ONNX graph's constants to the checkpoint's tensors: by name where one was kept, or else by value."""

import operator
import re
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
from parity_child.job import HEAD
from parity_onnx.graph import Graph, attribute, scope

from .formats import Float, Grid
from .listing import Listing, Weight
from .onnx_constants import Constant, Use, uses
from .source import Source
from .stored import Stored

SAMPLED = 512
# The largest relative difference at which a constant is taken for one of the checkpoint's tensors.
NEAR_FLOAT, NEAR_QUANTISED = 0.02, 0.5
_QUANTISERS_SUFFIX = re.compile(r"(_quantized|_Q[248])$")


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(9), name)


def _role(name: str) -> str:
    return re.sub(r"[0-9]+", "", name)


class Matcher:
    def __init__(self, source: Source, listing: Listing) -> None:
        self._source, self._listing = source, listing
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for name in sorted(source.tensors, key=_natural):
            self._by_size[source.tensors[name].raw.size].append(name)
        self._has_batch_norm = any(name.endswith("running_var") for name in source.tensors)
        self._last = ""
        # The node that uses each of the checkpoint's tensors.
        self.users: dict[str, int] = {}
        self.by_value = 0

    def _laid_out(self, use: Use, name: str) -> Constant:
        constant = use.constant.transposed() if use.is_product and self._source.is_input_major(name) else use.constant
        is_gemma_norm = self._source.config.get("model_type", "").startswith("gemma") and name.endswith("norm.weight")
        # An exporter may fold the 1 that Gemma adds to a norm's weight.
        if is_gemma_norm and use.node.op_type != "Add" and isinstance(constant.rounding, Float):
            rounding = Float("f16" if constant.values.dtype == np.float16 else "f32", offset=1.0)
            return replace(constant, values=constant.values.astype(np.float32) - 1, rounding=rounding)
        return constant

    def _distance(self, use: Use, name: str) -> float:
        values, own = self._laid_out(use, name).values, self._source.tensors[name]
        places = np.arange(0, values.size, values.size // SAMPLED | 1)
        sample = Stored(own.dtype, own.raw.flat[places]).values().astype(np.float64)
        return float(np.linalg.norm(values.flat[places] - sample) / (np.linalg.norm(sample) or 1))

    def _by_name(self, use: Use) -> str | None:
        """The node's module comes first, since exporters keep one copy of constants that are equal."""
        node, constant = use.node, use.constant
        # An exporter folds a batch norm into the convolution before it, and keeps that one's names.
        if node.op_type.startswith("Conv") and self._has_batch_norm:
            return None
        is_bias = constant.values.ndim == 1 and (node.op_type == "Add" or constant.name in node.input[2:])
        names = [f"{scope(node)}.{'bias' if is_bias else 'weight'}"] if scope(node) else []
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

    def match(self, use: Use) -> bool:
        tied_to = self._tied_embedding(use)
        name = HEAD if tied_to else self._by_name(use)
        if name is None and (name := self._by_values(use)):
            self.by_value += 1
        if name is None:
            return False
        constant, shape = self._laid_out(use, name), self._source.tensors[tied_to or name].shape
        values = constant.values if constant.values.ndim == len(shape) == 2 else constant.values.reshape(shape)
        self._listing.add(
            Weight(name, constant.name, constant.format, constant.rounding, constant.inputs, tied_to), values
        )
        self.users[name], self._last = use.at, name
        return True

    def match_packed(self, use: Use) -> bool:
        """Fused attention has q, k and v in one tensor."""
        config, values = self._source.text_config, use.constant.values
        heads = config.get("num_attention_heads", 1)
        shared = config.get("num_key_value_heads") or heads
        if len(values) % (heads + 2 * shared):
            return False
        ends = np.array([heads, heads + shared]) * (len(values) // (heads + 2 * shared))
        parts = [replace(use, constant=replace(use.constant, values=part)) for part in np.split(values, ends)]
        return all(self._by_values(part) for part in parts) and all(self.match(part) for part in parts)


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


def read_onnx(path: Path, source: Source, listing: Listing) -> None:
    graph, matcher, is_f16 = Graph(path), Matcher(source, listing), False
    for use in uses(graph):
        if matcher.match(use) or matcher.match_packed(use):
            is_f16 |= use.constant.values.dtype == np.float16
        elif use.is_product:
            listing.extra.append(use.constant.name)
    if matcher.by_value:
        listing.notes.append(
            f"{matcher.by_value} of the file's tensors have no name and were matched by value, "
            "so only a run can show that each is used in the right place"
        )
    # An exporter drops what the outputs do not need, and products with one, but it treats all layers alike.
    roles = {_role(name) for name in matcher.users}
    lacking = (name for name in source.tensors if name not in matcher.users and _role(name) in roles)
    listing.missing = [name for name in lacking if (source.tensors[name].values() != 1).any()]
    listing.facts = {"users": matcher.users, "is_f16": is_f16}

    # A tower or a latent attention has epsilons of its own, and a node does not say whose it is.
    if not source.config.keys() & {"vision_config", "kv_lora_rank"}:
        listing.add_settings("epsilon", _epsilons(graph))
    for key, setting in (("num_heads", "heads"), ("kv_num_heads", "key_value_heads")):
        fused = [node for node in graph.nodes if node.op_type.endswith("Attention") and attribute(node, key)]
        listing.add_settings(setting, [(f"{key} of {node.name}", attribute(node, key)) for node in fused])
