"""Prints a block as a function, in MLIR's generic form, which both compilers read."""

import itertools
from collections import ChainMap

from . import constants
from .ir import Block, Operation, Value

Names = ChainMap[Value, str]


def _types(values: list[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


class _Printer:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def define(self, value: Value, names: Names) -> str:
        names[value] = f"%v{next(self._numbers)}"
        return names[value]

    def arguments(self, block: Block, names: Names) -> str:
        return ", ".join(f"{self.define(value, names)}: {value.type}" for value in block.arguments)

    def body(self, block: Block, names: Names) -> str:
        lines = []
        for operation in (*block.operations, Operation(block.terminator, block.results, [])):
            # Each region has its own copy of a constant, since a reducer may read nothing from outside.
            for value in operation.operands:
                if value.constant is not None and value not in names.maps[0]:
                    data = constants.attribute_of(value.constant)
                    lines.append(f"{self.define(value, names)} = stablehlo.constant {data}")
            lines.append(self.operation(operation, names))
        return "\n".join(lines)

    def region(self, block: Block, outer: Names) -> str:
        names = outer.new_child()
        return f"{{\n^bb0({self.arguments(block, names)}):\n{self.body(block, names)}\n}}"

    def operation(self, operation: Operation, names: Names) -> str:
        text = f'"{operation.name}"({", ".join(names[value] for value in operation.operands)})'
        if operation.regions:
            text += f" ({', '.join(self.region(region, names) for region in operation.regions)})"
        if operation.attributes:
            text += f" {{{', '.join(f'{name} = {value}' for name, value in operation.attributes.items())}}}"
        text += f" : ({_types(operation.operands)}) -> ({_types(operation.results)})"
        results = ", ".join(self.define(value, names) for value in operation.results)
        return f"{results} = {text}" if results else text


def function(block: Block) -> str:
    """Two blocks that compute the same thing in the same way get the same text."""
    printer, names = _Printer(), Names()
    heading = f"func.func @main({printer.arguments(block, names)}) -> ({_types(block.results)})"
    return f"{heading} {{\n{printer.body(block, names)}\n}}\n"
