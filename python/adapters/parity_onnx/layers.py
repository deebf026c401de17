"""Finds the value that each layer ends in, from where its weights are used. It needs no names."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

from parity_child.job import layer_of

from .graph import Graph, scope

# These read only the shape or type of an input, so no data flows through it.
_SHAPE_ONLY = ("Shape", "Size")
# A fused norm that also adds the residual. Its fourth output is the sum.
_SUM_OUTPUT = 3


def _data_inputs(node: Any) -> list[str]:
    if node.op_type in _SHAPE_ONLY:
        return []
    return [name for name in (node.input[:1] if node.op_type == "CastLike" else node.input) if name]


def _leading_to(graph: Graph, output: str) -> list[int]:
    needed, places = {output}, []
    for at in reversed(range(len(graph.nodes))):
        if needed.intersection(graph.nodes[at].output):
            needed.update(_data_inputs(graph.nodes[at]))
            places.append(at)
    return places[::-1]


def _first_cut(
    graph: Graph, path: list[int], sources: set[int], last: int, others: set[int], output: str
) -> str | None:
    """The first value, from the node at `last` on, through which all that follows from `sources` must pass."""
    derived: set[str] = set()
    followers = []
    for at in path:
        if at in sources or derived.intersection(_data_inputs(graph.nodes[at])):
            derived.update(graph.nodes[at].output)
            followers.append(at)
    readers = Counter([output, *(name for at in followers for name in _data_inputs(graph.nodes[at]))])
    live: set[str] = set()
    for at in followers:
        node = graph.nodes[at]
        if at > last and at in others:
            if not node.op_type.startswith("Skip"):
                return None
            return graph.optional_output(node, _SUM_OUTPUT)
        readers.subtract(_data_inputs(node))
        live = {name for name in (*live, *node.output) if readers[name] > 0}
        if at >= last and len(live) == 1:
            return live.pop()
    return None


def _as_returned(graph: Graph, value: str) -> str:
    """A module may lay its result out anew before it returns it. Only the nodes' names can show that."""
    maker = graph.producers[value]
    readers = [reader for reader in graph.consumers[value] if _data_inputs(reader)]
    if len(readers) == 1 and readers[0].op_type in ("Transpose", "Reshape") and scope(readers[0]) == scope(maker) != "":
        return _as_returned(graph, readers[0].output[0])
    return value


def layer_outputs(graph: Graph, users: dict[str, int], output: str) -> dict[str, str]:
    """`users` gives the node that uses each parameter. The answer gives each layer's value."""
    nodes: dict[str | None, set[int]] = defaultdict(set)
    for parameter, at in sorted(users.items(), key=lambda user: user[1]):
        # A fused norm may also add the bias of the layer before it.
        if not (graph.nodes[at].op_type.startswith("Skip") and parameter.endswith("bias")):
            nodes[layer_of(parameter)].add(at)
    path, everywhere, found = _leading_to(graph, output), set().union(*nodes.values()), {}
    before = nodes[None]
    # Where several lists take turns, each member is a part of a layer, and the model adds the residual outside it.
    turns = [name for name, _ in groupby(layer.rpartition(".")[0] for layer in nodes if layer)]
    parts = {name for name in turns if turns.count(name) > 1}
    for layer, own in nodes.items():
        if layer is None:
            continue
        # The residual stream comes from the layer before, and must be past the cut too.
        sources = own | {at for at in before if at < min(own) and layer.rpartition(".")[0] not in parts}
        if cut := _first_cut(graph, path, sources, max(own), everywhere - own, output):
            found[layer] = cut
        before = own
    returned = {layer: _as_returned(graph, value) for layer, value in found.items()}
    # The last layer's transpose may have cancelled with the model's, which leaves only the output.
    return {layer: value for layer, value in returned.items() if returned == found or value != output}
