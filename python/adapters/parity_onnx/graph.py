"""An ONNX file's graph, with its nodes in the order that they run."""

import ast
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from parity_child import InputError

# The input by which a merged decoder chooses its graph for the prompt, or that for a later step.
BRANCH_SWITCH = "use_cache_branch"


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(own) for own in node.attribute if own.name == name), default)


def scope(node: Any) -> str:
    """The path of the module that a node came from, where the exporter kept it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return ["", "", *ast.literal_eval(entry.value)][-2]
    return ".".join(node.name.split("/")[1:-1])


def dims(value: Any) -> list[int | None]:
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim]


def _with_one_branch(model: Any, at: int, branch: str) -> Any:
    """The model with the `If` at `at` replaced by one of its two graphs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    nodes, inner = list(model.graph.node), attribute(model.graph.node[at], branch)
    results = zip(inner.output, nodes[at].output, strict=True)
    links = [onnx.helper.make_node("Identity", [own.name], [name]) for own, name in results if own.name != name]
    del copy.graph.node[:]
    copy.graph.node.extend([*nodes[:at], *inner.node, *links, *nodes[at + 1 :]])
    copy.graph.initializer.extend(inner.initializer)
    return copy


class Graph:
    def __init__(self, path: Path, model: Any, uses_cache: bool | None = None) -> None:
        """`uses_cache` says which branch of a merged decoder it is."""
        self.path, self.model, self.uses_cache = path, model, uses_cache
        self.label = path.name + {None: "", False: " (for the prompt)", True: " (with a cache)"}[uses_cache]
        self.nodes = list(model.graph.node)
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = {value.name: value for value in model.graph.input if value.name not in self._stored}
        self.outputs = [value.name for value in model.graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[Any]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)
            if node.op_type == "Constant" and (value := attribute(node, "value")) is not None:
                self._stored[node.output[0]] = value

    @classmethod
    def all_in(cls, path: Path) -> list["Graph"]:
        """A merged decoder is two graphs."""
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise InputError(f"{path.name} is cut off or damaged ({error}). Export or download it again.") from error
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        for at, node in enumerate(model.graph.node):
            if node.op_type == "If" and BRANCH_SWITCH in node.input:
                branches = {False: "else_branch", True: "then_branch"}
                return [cls(path, _with_one_branch(model, at, branch), uses) for uses, branch in branches.items()]
        return [cls(path, model)]

    def data_file(self, location: str) -> NDArray[np.uint8]:
        """onnx's own reader refuses the links that the hub's cache is made of."""
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(f"its data file, {location}, is outside its folder. Export it again.")
        try:
            return np.memmap(self.path.parent / location, mode="r")
        except (OSError, ValueError) as error:
            raise InputError(f"{location} cannot be read ({error}). Keep the model's data file beside it.") from error

    def data_locations(self) -> list[str]:
        entries = (entry for tensor in self._stored.values() for entry in tensor.external_data)
        return list(dict.fromkeys(entry.value for entry in entries if entry.key == "location"))

    def tensors(self) -> dict[str, Any]:
        """The constants, unread."""
        return self._stored

    def stored(self, name: str) -> NDArray[Any] | None:
        """A constant's values."""
        producer = self.producers.get(name)
        if producer is not None and producer.op_type == "Identity":
            return self.stored(producer.input[0])
        if (tensor := self._stored.get(name)) is None:
            return None
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                place = {entry.key: entry.value for entry in tensor.external_data}
                data = self.data_file(place["location"])[int(place.get("offset", 0)) :]
                data = data[: int(place.get("length", len(data)))]
                tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
            return onnx.numpy_helper.to_array(tensor)
        except (KeyError, ValueError) as error:
            raise InputError(f"`{name}` or its data file is cut off or damaged ({error}). Export it again.") from error

    def optional_output(self, node: Any, at: int) -> str:
        """The name of a node's output. One that the exporter left out is asked for."""
        node.output.extend([""] * (at + 1 - len(node.output)))
        node.output[at] = node.output[at] or f"{node.output[0]}/output_{at}"
        self.producers[node.output[at]] = node
        return node.output[at]

    def input(self, node: Any, at: int) -> NDArray[Any] | None:
        return self.stored(node.input[at]) if at < len(node.input) else None
