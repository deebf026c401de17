"""What kind of work an operation does, which decides how exact it must be."""

from .ir import Block, Operation

LOOP = "stablehlo.while"
BRANCHES = {"stablehlo.if", "stablehlo.case"}
LOADS = {"util.global.load", "ml_program.global_load", "ml_program.global_load_const"}
STORES = {"util.global.store", "ml_program.global_store"}
_HINTS = {"optimization_barrier", "sharding_constraint", "clone", "cast"}
_MOVES = {
    *("broadcast", "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad"),
    *("reshape", "reverse", "slice", "torch_index_select", "transpose", "unpack"),
}
_CHOICES = {
    *("abs", "bitcast_convert", "ceil", "clamp", "complex", "conj", "floor", "imag", "maximum", "minimum", "negate"),
    *("next_after", "real", "reduce_precision", "round_nearest_afz", "round_nearest_even", "select", "sign"),
    *("sort", "top_k"),
}
_ROUNDED_ONCE = {"add", "convert", "divide", "iota", "multiply", "remainder", "sqrt", "square", "subtract"}
_PRODUCTS = {"convolution", "dot", "dot_general", "generic"}
_REDUCTIONS = {"reduce", "reduce_window", "scatter", "select_and_scatter"}
_STEPS = {"ceil", "floor", "reduce_precision", "remainder", "round_nearest_afz", "round_nearest_even", "sign"}
PERIODIC = {"sine", "cosine", "tan"}


def _is_complex(operation: Operation) -> bool:
    return any(value.type.element.startswith("complex") for value in operation.operands)


def is_control(operation: Operation) -> bool:
    return operation.name == LOOP or operation.name in BRANCHES


def is_hint(operation: Operation) -> bool:
    """Whether it gives its operands back, and only tells a compiler something."""
    return operation.short_name in _HINTS or operation.title == "stablehlo.custom_call @Sharding"


def declares_layout(operation: Operation) -> bool:
    """IREE folds it into the product that reads it, and cannot compile it alone. The module's results answer for it."""
    return operation.name == "linalg.unpack"


def computes(operation: Operation) -> bool:
    return not (is_control(operation) or is_hint(operation) or operation.name in LOADS | STORES)


def moves(operation: Operation) -> bool:
    return operation.short_name in _MOVES or is_hint(operation)


def is_exact(operation: Operation) -> bool:
    """Whether every right implementation gives the same numbers."""
    name = operation.short_name
    if not any(value.type.is_float for value in operation.results) or moves(operation):
        return True
    if name in _REDUCTIONS:
        return all(is_exact(inner) for region in operation.regions for inner in region.operations)
    if name == "convert":
        before, after = operation.operands[0].type, operation.results[0].type
        return (
            before.element == "i1"
            or before == after
            or (0 < after.roundoff < before.roundoff and after.dtype.itemsize > before.dtype.itemsize)
        )
    return (
        name in _CHOICES and not (name in ("abs", "sign") and _is_complex(operation))
    ) or "@mhlo.topk" in operation.title


def rounds_once(operation: Operation) -> bool:
    name = operation.short_name
    return name in _ROUNDED_ONCE and (name == "convert" or not _is_complex(operation))


def is_product(operation: Operation) -> bool:
    return operation.short_name in _PRODUCTS


def is_reduction(operation: Operation) -> bool:
    return operation.short_name in _REDUCTIONS


def is_sum(operation: Operation) -> bool:
    """Whether it adds up many floats, in an order that is the compiler's to choose."""
    adds = is_reduction(operation) and {inner.short_name for inner in operation.regions[-1].operations} == {"add"}
    return (is_product(operation) or adds) and not is_exact(operation)


def reads_bits(operation: Operation) -> bool:
    """Whether it is another function in a wider type."""
    inner = (inner for region in operation.regions for inner in region.everything())
    return any(each.short_name in ("bitcast_convert", "next_after") for each in (operation, *inner))


def decides(operation: Operation) -> bool:
    """Whether a tiny change in a float operand can change its result by much."""
    if not any(value.type.is_float for value in operation.operands) or moves(operation) or is_control(operation):
        return False
    is_step = operation.keeps_rounding or operation.short_name in _STEPS | {"sort", "select_and_scatter"}
    return is_step or not all(value.type.is_float for value in operation.results)


def computing(block: Block) -> list[Operation]:
    """The operations that are stages, in the module's order. Loops and branches are opened."""
    found = []
    for operation in block.operations:
        if is_control(operation):
            found += [inner for region in operation.regions for inner in computing(region)]
        elif computes(operation):
            found.append(operation)
    return found


def mark_roundings(block: Block) -> None:
    """Both compilers may skip the rounding between two 16-bit operations, and the result is only better for it.

    A conversion to a type that the module uses for nothing else is different: it is there to round.
    """
    operations = [operation for operation in computing(block) if not moves(operation)]
    arithmetic = (operation for operation in operations if operation.short_name != "convert")
    ends = (value for operation in arithmetic for value in operation.operands + operation.results)
    used = {value.type.element for value in (*ends, *block.arguments, *block.results)}
    for operation in operations:
        if operation.short_name == "convert" and not is_exact(operation):
            operation.keeps_rounding = operation.results[0].type.element not in used
