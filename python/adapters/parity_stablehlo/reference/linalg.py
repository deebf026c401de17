"""The two linalg operations that modules written for IREE use for a packed matrix. XLA has neither."""

import re

import numpy as np

from ..link import Array
from ..program.ir import Operation


def _axes(operation: Operation) -> list[list[int]]:
    """Each operand's loops, where its indexing map only picks some."""
    maps = re.findall(r"-> \(([d0-9, ]*)\)>", operation.attributes.get("indexing_maps", ""))
    return [[int(number) for number in re.findall(r"d(\d+)", axes)] for axes in maps]


def _is_contraction(operation: Operation) -> bool:
    region = operation.regions[0]
    widened = {inner.results[0]: inner.operands[0] for inner in region.operations if inner.name == "arith.extf"}
    rest = [inner for inner in region.operations if inner.name != "arith.extf"]
    if [inner.name for inner in rest] != ["arith.mulf", "arith.addf"] or len(_axes(operation)) != 3:
        return False
    product, total = rest
    factors = {widened.get(value, value) for value in product.operands}
    terms = {product.results[0], region.arguments[2]}
    return factors == set(region.arguments[:2]) and set(total.operands) == terms and region.results == total.results


def knows(operation: Operation) -> bool:
    return operation.name == "linalg.unpack" or (operation.name == "linalg.generic" and _is_contraction(operation))


def evaluate(operation: Operation, inputs: list[Array]) -> Array:
    if operation.name == "linalg.generic":
        left, right, result = _axes(operation)
        return np.einsum(inputs[0], left, inputs[1], right, result, optimize=True) + inputs[2]
    packed, shape = inputs[0], operation.results[0].type.dims
    outer, tiled = (
        operation.integers("outer_dims_perm") or list(range(len(shape))),
        operation.integers("inner_dims_pos"),
    )
    parts = [
        [outer.index(axis)] + ([len(shape) + tiled.index(axis)] if axis in tiled else []) for axis in range(len(shape))
    ]
    padded = [int(np.prod([packed.shape[axis] for axis in part])) for part in parts]
    return packed.transpose([axis for part in parts for axis in part]).reshape(padded)[tuple(map(slice, shape))]
