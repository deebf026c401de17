"""Turns a parsed module into plain data, with calls and composites inlined."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import InputError
from ..link import Array
from . import constants, kinds, parsing
from .ir import DYNAMIC, Block, Operation, Type, Value

_FUNCTIONS = {"func.func", "util.func"}
_GLOBALS = {"util.global": "initial_value", "ml_program.global": "value"}
_CALLEES = {"func.call": "callee", "util.call": "callee", "stablehlo.composite": "decomposition"}
_CONSTANTS = {"stablehlo.constant", "arith.constant", "chlo.constant", "util.unfoldable_constant"}
_FILE_AND_LINE = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_NAMED = re.compile(r'loc\("((?:[^"\\]|\\.)*)"(?!:)')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_DEEPEST_CALL = 100


@dataclass
class Program:
    body: Block
    # Each global's first value, or None where the module does not have it.
    state: dict[str, Array | None] = field(default_factory=dict)
    initializers: list[Block] = field(default_factory=list)

    @property
    def keeps_state(self) -> bool:
        return any(operation.name in kinds.STORES for operation in self.body.everything())


@dataclass(frozen=True)
class Argument:
    type: Type
    # From its location or its attributes.
    names: list[str]


def _unescaped(text: str) -> str:
    data = _ESCAPE.sub(
        lambda found: bytes.fromhex(found[1].decode()) if len(found[1]) == 2 else found[1], text.encode()
    )
    return data.decode(errors="replace")


def _symbol(attribute: Any) -> str:
    return str(attribute).removeprefix("@").strip('"')


def _attributes(operation: Any) -> dict[str, Any]:
    named = (operation.attributes[at] for at in range(len(operation.attributes)))
    return {attribute.name: attribute.attr for attribute in named}


def _nested(operation: Any) -> Iterator[Any]:
    yield operation
    for inner in (inner for region in operation.regions for block in region.blocks for inner in block.operations):
        yield from _nested(inner.operation)


class Module:
    def __init__(self, path: str, parsed: Any, entry: str | None, source: bytes = parsing.BYTECODE) -> None:
        self.path, self._parsed, self._text = path, parsed, None if source.startswith(parsing.BYTECODE) else source
        self._members = [member.operation for member in parsed.body.operations]
        self._functions = {
            _symbol(member.attributes["sym_name"]): member for member in self._members if member.name in _FUNCTIONS
        }
        self.entry = self._choose(entry)

    def _choose(self, entry: str | None) -> str:
        public = [
            name
            for name, function in self._functions.items()
            if "private" not in str(_attributes(function).get("sym_visibility")) and len(function.regions[0].blocks)
        ]
        if not public:
            raise InputError(f"{self.path} has no public function, so there is nothing to run. Export it again.")
        chosen = entry.removeprefix("@") if entry else public[0] if len(public) == 1 else "main"
        if chosen not in public:
            raise InputError(
                f"{self.path} has no public function `{chosen}`. Give --entry with one of: {', '.join(public)}."
            )
        return chosen

    @cached_property
    def arguments(self) -> list[Argument]:
        function = self._functions[self.entry]
        notes = [str(entry) for entry in _attributes(function).get("arg_attrs", [])]
        found = []
        for at, argument in enumerate(function.regions[0].blocks[0].arguments):
            names = self._names_of(argument)[:1]
            names += re.findall(r'(?:jax.arg_info|iree.abi.name) = "(.*?)"', notes[at]) if notes else []
            found.append(Argument(Type.parse(str(argument.type)), [_unescaped(name) for name in names]))
        return found

    def _names_of(self, argument: Any) -> list[str]:
        """`jax.export` wraps a function in one whose arguments have no names, so calls are followed."""
        names = _NAMED.findall(str(argument.location))
        for use in () if names else argument.uses:
            user = use.owner.operation
            callee = self._functions.get(_symbol(user.attributes["callee"])) if user.name == "func.call" else None
            if callee is not None and len(callee.regions[0].blocks):
                names += _NAMED.findall(str(callee.regions[0].blocks[0].arguments[use.operand_number].location))
        return names

    @property
    def is_dynamic(self) -> bool:
        return any(DYNAMIC in argument.type.dims for argument in self.arguments)

    def text(self) -> str:
        return self._parsed.operation.get_asm(enable_debug_info=True)

    def fixed_by(self, inputs: list[Array]) -> "Module":
        """The same function, with the inputs' shapes for its dynamic ones."""
        types = [Type.of(array) for array in inputs]
        return Module(self.path, parsing.with_static_shapes(self._parsed, self._functions[self.entry], types), "main")

    def program(self) -> Program:
        body = self._block(self._functions[self.entry].regions[0], {}, ())
        body.terminator = "func.return"
        kinds.mark_roundings(body)
        initializers = [member for member in self._members if member.name == "util.initializer"]
        return Program(body, self._globals(), [self._block(member.regions[0], {}, ()) for member in initializers])

    @cached_property
    def _resources(self) -> dict[str, str]:
        return constants.resources_in(self._parsed.operation.get_asm())

    def _constant(self, attribute: Any, type: Type) -> Array | None:
        text = str(attribute)
        return constants.parse(text, type, self._resources if text.startswith("dense_resource") else {})

    def _globals(self) -> dict[str, Array | None]:
        found = {}
        for member in (member for member in self._members if member.name in _GLOBALS):
            attributes = _attributes(member)
            type, first = Type.parse(str(attributes["type"])), attributes.get(_GLOBALS[member.name])
            zeros = np.zeros(type.dims, type.dtype) if type.is_array else None
            found[f"@{_symbol(attributes['sym_name'])}"] = zeros if first is None else self._constant(first, type)
        return found

    @cached_property
    def _lines(self) -> dict[Any, str]:
        """Each operation's line in the module's own text. The parser keeps that only where no location is given."""
        if self._text is None:
            return {}
        bare = parsing.parse(self.path, parsing.without_locations(self._text))
        pairs = zip(_nested(self._parsed.operation), _nested(bare.operation), strict=True)
        return {own: f":{line}" for own, other in pairs for _, line in _FILE_AND_LINE.findall(str(other.location))}

    def _source(self, operation: Any, callers: tuple[str, ...]) -> str:
        """The innermost line that is the user's own, and not a library's."""
        places = [
            f"{self.path if file == '-' else _unescaped(file)}:{line}"
            for file, line in _FILE_AND_LINE.findall(str(operation.location))
        ]
        places += [caller for caller in reversed(callers) if caller]
        return next((place for place in places if "-packages/" not in place), places[0] if places else "")

    def _block(self, region: Any, values: dict[Any, Any], callers: tuple[str, ...]) -> Block:
        block = self._only_block(region)
        arguments = [Value(Type.parse(str(argument.type))) for argument in block.arguments]
        values.update(zip(block.arguments, arguments, strict=True))
        operations: list[Operation] = []
        terminator = self._inline(block, values, callers, operations)
        return Block(arguments, operations, _flat([values[value] for value in terminator.operands]), terminator.name)

    def _only_block(self, region: Any) -> Any:
        if len(region.blocks) != 1:
            raise InputError(
                f"{self.path} has a function without a body, or with jumps between blocks, which is not StableHLO. "
                "Give the module as it was before any lowering."
            )
        return region.blocks[0]

    def _inline(self, block: Any, values: dict[Any, Any], callers: tuple[str, ...], into: list[Operation]) -> Any:
        """Gives the block's terminator."""
        *operations, terminator = (each.operation for each in block.operations)
        for operation in operations:
            results = self._convert(operation, values, callers, into)
            values.update(zip(operation.results, results, strict=True))
        return terminator

    def _convert(
        self, found: Any, values: dict[Any, Any], callers: tuple[str, ...], into: list[Operation]
    ) -> list[Any]:
        """A tuple is a list of values here, so that it needs no operation."""
        name, attributes = found.name, _attributes(found)
        operands = [values[value] for value in found.operands]
        types = [Type.parse(str(value.type)) for value in found.results]
        if name in _CONSTANTS and (data := self._constant(attributes["value"], types[0])) is not None:
            return [Value(types[0], data)]
        if name == "tensor.empty" and types[0].is_array:
            return [Value(types[0], np.broadcast_to(np.zeros((), types[0].dtype), types[0].dims))]
        if name == "stablehlo.tuple":
            return [operands]
        if name == "stablehlo.get_tuple_element" and isinstance(operands[0], list):
            return [operands[0][attributes["index"].value]]
        source = self._source(found, callers)
        callee = self._functions.get(_symbol(attributes[_CALLEES[name]])) if name in _CALLEES else None
        if callee is not None and len(callee.regions[0].blocks):
            if len(callers) > _DEEPEST_CALL:
                raise InputError(f"{source}: calls are nested over {_DEEPEST_CALL} deep. Write recursion as a loop.")
            block = self._only_block(callee.regions[0])
            inner = dict(zip(block.arguments, operands, strict=True))
            return [inner[value] for value in self._inline(block, inner, (*callers, source), into).operands]
        regions = [self._block(region, values, callers) for region in found.regions]
        # Those with a dot belong to other dialects, and say how to shard or lay out.
        kept = {key: str(value) for key, value in attributes.items() if "." not in key}
        source = source or self.path + self._lines.get(found, "")
        into.append(Operation(name, _flat(operands), list(map(Value, types)), kept, regions, source))
        return list(into[-1].results)


def _flat(values: list[Any]) -> list[Value]:
    return [leaf for value in values for leaf in (_flat(value) if isinstance(value, list) else [value])]
