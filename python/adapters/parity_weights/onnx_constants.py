"""The constants that an ONNX graph's nodes use, dequantised."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import TensorProto
from parity_onnx.graph import Graph, attribute

from .formats import Array, Grid, Rounding, narrowest_float, turned
from .packing import BITSANDBYTES_STEPS, from_codebook, unpack

# `reduce_range` leaves 7 bits. A file with fewer levels than that does not get a wider floor for it.
FEWEST_STEPS = 126
# Where each node has its weight's scale and zero point.
_INTEGER_PRODUCTS = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5), "QAttention": (4, 7)}
_INTEGER_PRODUCTS |= {"MatMulInteger": (-1, 3), "ConvInteger": (-1, 3)}
_OUTPUT_MAJOR = ("MatMulNBits", "MatMulBnb4")
_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "Attention", *_OUTPUT_MAJOR, *_INTEGER_PRODUCTS} - {"ConvInteger"}
_BIASES = {("MatMulNBits", 5), ("QAttention", 2), ("DynamicQuantizeMatMul", 4), ("MatMulIntegerToFloat", 6)}
_PASSED_THROUGH = ("Identity", "Cast", "Transpose", "DequantizeLinear")
_FP4 = np.array([0, 1 / 32, 4, 6, 2, 3, 1, 1.5], np.float32) / 6
_NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
# By `MatMulBnb4`'s `quant_type`.
_CODEBOOKS = [("fp4", np.concatenate([_FP4, -_FP4])), ("nf4", np.array(_NF4, np.float32))]


@dataclass
class Constant:
    name: str
    values: Array
    format: str
    rounding: Rounding
    # What the node rounds its activations to.
    inputs: str | None = None

    def transposed(self) -> "Constant":
        return replace(self, values=self.values.T, rounding=turned(self.rounding))


@dataclass
class Use:
    at: int
    node: Any
    # A product's matrix is `[outputs, inputs]`.
    constant: Constant
    is_product: bool


def _affine(name: str, codes: Array, scale: Array, zero: Array | None, axis: int, block: int = 0) -> Constant:
    """One scale for the tensor, for each slice across `axis`, or for each block along it."""
    axis, zero = axis % codes.ndim, np.zeros(scale.shape) if zero is None else zero

    def spread(values: Array) -> Array:
        values = values.astype(np.float32)
        if block:
            return values.repeat(block, axis).take(range(codes.shape[axis]), axis)
        return values.reshape([-1 if at == axis else 1 for at in range(codes.ndim)])

    centred = codes.astype(np.float32) - spread(zero)
    is_symmetric = np.ptp(spread(zero)) == 0 and spread(zero).flat[0] in (0, 8, 128)
    used = 2 * np.abs(centred).max() if is_symmetric else np.ptp(codes.astype(np.int16))
    steps = 15 if "4" in codes.dtype.name else int(np.clip(used, FEWEST_STEPS, 255))
    down_columns = codes.ndim == 2 and scale.size > 1 and axis == (0 if block else 1)
    grid = Grid(steps, bool(is_symmetric), block or codes.size // scale.size, down_columns)
    return Constant(name, centred * spread(scale), codes.dtype.name, grid)


def _constant(graph: Graph, name: str) -> Constant | None:
    values, producer = graph.stored(name), graph.producers.get(name)
    if values is not None:
        is_weight = "float" in values.dtype.name and values.ndim > 0 and values.size > 0
        return Constant(name, values, values.dtype.name, narrowest_float(values)) if is_weight else None
    if producer is None or producer.op_type not in _PASSED_THROUGH:
        return None
    if producer.op_type == "DequantizeLinear":
        codes = graph.input(producer, 0)
        return None if codes is None else _dequantised(graph, producer.input[0], codes, producer)
    inner = _constant(graph, producer.input[0])
    if inner and producer.op_type == "Transpose":
        return inner.transposed() if inner.values.ndim == 2 else None
    return inner


def _dequantised(graph: Graph, name: str, codes: Array, node: Any) -> Constant | None:
    scale, axis, block = graph.input(node, 1), attribute(node, "axis", 1), attribute(node, "block_size", 0)
    return None if scale is None else _affine(name, codes, scale, graph.input(node, 2), axis, block)


def _scale_after(graph: Graph, node: Any) -> Array | None:
    """An integer product is cast, and then multiplied by the product of both sides' scales."""
    for _ in range(3):
        node = next(iter(graph.consumers[node.output[0]]), node)
        factors = (graph.producers.get(name) for name in node.input if node.op_type == "Mul")
        for factor in (factor for factor in factors if factor is not None and factor.op_type == "Mul"):
            return next((scale for scale in map(graph.stored, factor.input) if scale is not None), None)
    return None


def _in_blocks(name: str, packed: Array, scales: Array, zeros: Array | None, bits: int, block: int) -> Constant:
    rows = len(packed)
    scales = scales.reshape(rows, -1, 1).astype(np.float32)
    codes = unpack(packed.reshape(rows, -1), bits).reshape(rows, -1, block)
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = unpack(zeros.reshape(rows, -1), bits)[:, : scales.shape[1]]
    zero = 2 ** (bits - 1) if zeros is None else zeros.reshape(scales.shape)
    grid = Grid(2**bits if zeros is None else 2**bits - 1, zeros is None, block)
    return Constant(name, ((codes - zero) * scales).reshape(rows, -1), f"{bits}-bit blocks", grid)


def _packed_bits(name: str, graph: Graph, node: Any, packed: Array) -> Constant | None:
    rows, width, bits, block = (attribute(node, key, 4) for key in ("N", "K", "bits", "block_size"))
    if (scales := graph.input(node, 2)) is None:
        return None
    constant = _in_blocks(name, packed.reshape(rows, -1), scales, graph.input(node, 3), bits, block)
    inputs = f"int8_{block}" if attribute(node, "accuracy_level") == 4 else None
    return replace(constant, values=constant.values[:, :width], inputs=inputs)


def _from_codebook(name: str, graph: Graph, node: Any, packed: Array) -> Constant | None:
    rows, width, block, kind = (attribute(node, key) for key in ("N", "K", "block_size", "quant_type"))
    if (peaks := graph.input(node, 2)) is None:
        return None
    label, codebook = _CODEBOOKS[kind]
    grid = Grid(BITSANDBYTES_STEPS[label], True, block, is_codebook=True)
    return Constant(name, from_codebook(packed, codebook, peaks, (rows, width), block), f"bitsandbytes {label}", grid)


def _quantised(graph: Graph, node: Any) -> Constant | None:
    """The weight of a node that computes on codes."""
    at = 0 if node.op_type.startswith("Gather") else 1
    codes = graph.input(node, at)
    # A table may be the head's matrix, in another shape.
    if (source := graph.producers.get(node.input[at] if at < len(node.input) else "")) and source.op_type == "Reshape":
        codes = graph.input(source, 0) if node.op_type == "GatherBlockQuantized" else None
    if codes is None or "int" not in codes.dtype.name:
        return None
    if node.op_type == "MatMulNBits":
        return _packed_bits(node.input[at], graph, node, codes)
    if node.op_type == "MatMulBnb4":
        return _from_codebook(node.input[at], graph, node, codes)
    if node.op_type == "GatherBlockQuantized" and (scale := graph.input(node, 2)) is not None:
        axis, block = attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128)
        if codes.dtype == np.uint8:
            return _in_blocks(node.input[at], codes, scale, graph.input(node, 3), attribute(node, "bits", 4), block)
        return _affine(node.input[at], codes, scale, graph.input(node, 3), axis, block)
    if node.op_type == "Gather":
        readers = [reader for reader in graph.consumers[node.output[0]] if reader.op_type == "DequantizeLinear"]
        return _dequantised(graph, node.input[at], codes, readers[0]) if readers else None
    if node.op_type not in _INTEGER_PRODUCTS:
        return None
    scale_at, zero_at = _INTEGER_PRODUCTS[node.op_type]
    scale = _scale_after(graph, node) if scale_at < 0 else graph.input(node, scale_at)
    axis = 0 if node.op_type == "ConvInteger" else 1
    if scale is None:
        return None
    return replace(_affine(node.input[at], codes, scale, graph.input(node, zero_at), axis), inputs="uint8")


def uses_at(graph: Graph, at: int) -> list[Use]:
    node = graph.nodes[at]
    if node.op_type in _PASSED_THROUGH:
        return []
    quantised, found = _quantised(graph, node), []
    # The other constants of a quantised node are its scales, but for a bias.
    plain = [
        name
        for place, name in enumerate(node.input)
        if not quantised or "bias" in name or (node.op_type, place) in _BIASES
    ]
    for constant in filter(None, [quantised, *(_constant(graph, name) for name in plain)]):
        is_product = node.op_type in _PRODUCTS and constant.values.ndim == 2
        is_input_major = is_product and node.op_type not in _OUTPUT_MAJOR and not attribute(node, "transB")
        found.append(Use(at, node, constant.transposed() if is_input_major else constant, is_product))
    return found


def unread_codes(graph: Graph, read: list[Any], least: int) -> Iterator[tuple[str, Any]]:
    """Quantised constants and a subgraph's weights, each with its node, but for those of the nodes in `read`."""
    known = {name for node in read for name in node.input}
    for name, tensor in graph.tensors().items():
        is_code = TensorProto.DataType.Name(tensor.data_type).endswith(
            ("INT8", "INT4", "INT2", "FN", "FNUZ", "E5M2", "E2M1")
        )
        readers = [node for node in graph.consumers[name] if node.op_type not in ("DequantizeLinear", "Identity")]
        if is_code and math.prod(tensor.dims) >= least and readers and name not in known:
            yield name, readers[0]
    for node in graph.nodes:
        for inner in (own.g for own in node.attribute if own.HasField("g")):
            stored = graph.tensors() | {tensor.name: tensor for tensor in inner.initializer}
            used = (name for own in inner.node for name in own.input if name in stored)
            yield from ((name, node) for name in used if math.prod(stored[name].dims) >= least)
