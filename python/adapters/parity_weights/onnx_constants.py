"""The constants that an ONNX graph's nodes use, dequantised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from parity_onnx.graph import Graph, attribute

from .formats import Array, Grid, Rounding, narrowest_float
from .safetensors_file import unpack

# `reduce_range` leaves 7 bits. A file with fewer levels than that does not get a wider floor for it.
FEWEST_STEPS = 126
# Where each node has its weight's scale and zero point.
_INTEGER_PRODUCTS = {"DynamicQuantizeMatMul": (2, 3), "MatMulIntegerToFloat": (3, 5), "QAttention": (4, 7)}
_INTEGER_PRODUCTS |= {"MatMulInteger": (-1, 3), "ConvInteger": (-1, 3)}
_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "Attention", "MatMulNBits", *_INTEGER_PRODUCTS} - {"ConvInteger"}
_PASSED_THROUGH = ("Identity", "Cast", "Transpose", "DequantizeLinear")


@dataclass
class Constant:
    name: str
    values: Array
    format: str
    rounding: Rounding
    # What the node rounds its activations to.
    inputs: str | None = None

    def transposed(self) -> "Constant":
        own = self.rounding
        rounding = replace(own, down_columns=not own.down_columns) if isinstance(own, Grid) else own
        return replace(self, values=self.values.T, rounding=rounding)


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


def _packed_bits(name: str, graph: Graph, node: Any, packed: Array) -> Constant | None:
    rows, width, bits, block = (attribute(node, key, 4) for key in ("N", "K", "bits", "block_size"))
    scales, zeros = graph.input(node, 2), graph.input(node, 3)
    if scales is None:
        return None
    scales = scales.reshape(rows, -1, 1).astype(np.float32)
    codes = unpack(packed.reshape(rows, -1), bits).reshape(rows, -1, block)
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = unpack(zeros.reshape(rows, -1), bits)[:, : scales.shape[1]]
    zero = 2 ** (bits - 1) if zeros is None else zeros.reshape(scales.shape)
    grid = Grid(2**bits if zeros is None else 2**bits - 1, zeros is None, block)
    inputs = f"int8_{block}" if attribute(node, "accuracy_level") == 4 else None
    return Constant(name, ((codes - zero) * scales).reshape(rows, -1)[:, :width], f"{bits}-bit blocks", grid, inputs)


def _quantised(graph: Graph, node: Any) -> Constant | None:
    """The weight of a node that computes on codes."""
    at = 0 if node.op_type.startswith("Gather") else 1
    codes = graph.input(node, at)
    if codes is None or "int" not in codes.dtype.name:
        return None
    if node.op_type == "MatMulNBits":
        return _packed_bits(node.input[at], graph, node, codes)
    if node.op_type == "GatherBlockQuantized" and (scale := graph.input(node, 2)) is not None:
        axis, block = attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128)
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


def uses(graph: Graph) -> Iterator[Use]:
    """In the order that the graph runs."""
    for at, node in enumerate(graph.nodes):
        if node.op_type in _PASSED_THROUGH:
            continue
        quantised = _quantised(graph, node)
        # The other constants of a quantised node are its scales, but for a bias.
        plain = [name for name in node.input if not quantised or "bias" in name]
        for constant in filter(None, [quantised, *(_constant(graph, name) for name in plain)]):
            is_product = node.op_type in _PRODUCTS and constant.values.ndim == 2
            is_input_major = is_product and node.op_type != "MatMulNBits" and not attribute(node, "transB")
            yield Use(at, node, constant.transposed() if is_input_major else constant, is_product)
