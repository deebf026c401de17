"""An ONNX file's graph, with its nodes in the order that they run."""

import ast
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from parity_child import InputError


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(own) for own in node.attribute if own.name == name), default)


def scope(node: Any) -> str:
    """The path of the module that a node came from, where the exporter kept it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return ["", "", *ast.literal_eval(entry.value)][-2]
    return ".".join(node.name.split("/")[1:-1])


class Graph:
    def __init__(self, path: Path) -> None:
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise InputError(f"the file is cut off or damaged ({error}). Export or download it again.") from error
        self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        self.folder = path.parent
        self.nodes = list(self.model.graph.node)
        self._stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[Any]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)
            if node.op_type == "Constant" and (value := attribute(node, "value")) is not None:
                self._stored[node.output[0]] = value
        if any(node.op_type == "If" and "use_cache_branch" in node.input for node in self.nodes):
            raise InputError("the file merges two graphs in one `If`. Export it with a single graph.")

    def stored(self, name: str) -> NDArray[Any] | None:
        """A constant's values."""
        producer = self.producers.get(name)
        if producer is not None and producer.op_type == "Identity":
            return self.stored(producer.input[0])
        if name not in self._stored:
            return None
        # Reading external data fills the tensor in, and the graph must stay small.
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self._stored[name])
        try:
            return onnx.numpy_helper.to_array(tensor, str(self.folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"`{name}` cannot be read ({error}). Keep the model's data file beside it.") from error

    def input(self, node: Any, at: int) -> NDArray[Any] | None:
        return self.stored(node.input[at]) if at < len(node.input) else None
