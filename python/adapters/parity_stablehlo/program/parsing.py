"""From a file's bytes to MLIR's objects: text, bytecode or a portable artifact, with its shapes made static."""

import io
import re
from contextlib import suppress
from typing import Any

from jax.interpreters import mlir as jax_mlir
from jaxlib import _jax
from jaxlib.mlir import ir as jax_ir
from jaxlib.mlir.dialects import stablehlo

from ..errors import InputError
from .ir import Type

BYTECODE = b"ML\xefR"
_PORTABLE = b"StableHLO_v"
# Where a bytecode file names its producer.
_HEADER_BYTES = 32
_QUOTED_CHARACTERS = 400
_DYNAMIC = "dynamic"
_PLACE = re.compile(r'(?:loc\()?"-":(\d+):(\d+)\)?: ')


def is_portable(data: bytes) -> bool:
    return data.startswith(BYTECODE) and _PORTABLE in data[:_HEADER_BYTES]


def with_iree(source: bytes | str) -> Any:
    """IREE's parser knows its own dialects too, such as that of globals. It is loaded only where it is needed."""
    from iree.compiler import ir

    try:
        return ir.Module.parse(source, ir.Context())
    except ir.MLIRError as error:
        raise ValueError(str(error)) from None


def _complaint(path: str, error: Exception) -> str:
    said = next((line for line in str(error).splitlines() if line.startswith("error: ")), str(error))
    said = said.removeprefix("error: ")[:_QUOTED_CHARACTERS]
    place = _PLACE.match(said)
    if place and int(place[1]):
        return f"{path}:{place[1]}:{place[2]}: the module does not parse: {said[place.end() :]}. Mend line {place[1]}."
    return f"{path}: the module does not parse: {said}. Export it again, as StableHLO text or bytecode."


def parse(path: str, data: bytes) -> Any:
    context = jax_mlir.make_ir_context()
    if is_portable(data):
        try:
            return stablehlo.deserialize_portable_artifact(context, data)
        except ValueError:
            raise InputError(
                f"{path} is a portable artifact that is damaged, or later than jaxlib's StableHLO "
                f"{stablehlo.get_current_version()}. Export it again, or upgrade jaxlib."
            ) from None
    with suppress(jax_ir.MLIRError):
        return jax_ir.Module.parse(data, context)
    try:
        return with_iree(data)
    except ValueError as error:
        raise InputError(_complaint(path, error)) from None


def without_locations(text: bytes) -> bytes:
    """Every line keeps its number."""
    text = re.sub(rb"(?m)^#\S+ = loc\(.*$", b"", text)
    kept, start, depth = [], 0, 0
    for token in re.finditer(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|\bloc\(|[()]', text):
        if token[0] == b"loc(" and not depth:
            kept.append(text[start : token.start()])
        if token[0] == b"loc(" or (depth and token[0] in b"()"):
            depth += -1 if token[0] == b")" else 1
            start = token.end()
    return b"".join([*kept, text[start:]])


def _static_caller(entry: Any, given: list[Type]) -> str:
    block = entry.regions[0].blocks[0]
    dynamic = [str(argument.type) for argument in block.arguments]
    results = [str(value.type) for value in list(block.operations)[-1].operands]
    signature = f"({', '.join(dynamic)}) -> ({', '.join(results)})"
    arguments = ", ".join(f"%given{at}: {type}" for at, type in enumerate(given))
    returned = ", ".join(f"%result{at}" for at in range(len(results)))
    lines = [
        f"func.func @main({arguments}) -> ({', '.join(results)}) {{",
        *(f"%any{at} = stablehlo.convert %given{at} : ({type}) -> {dynamic[at]}" for at, type in enumerate(given)),
        f"{returned} = call @{_DYNAMIC}({', '.join(f'%any{at}' for at in range(len(given)))}) : {signature}",
        f"return {returned} : {', '.join(results)} }}",
        f"func.func private @{_DYNAMIC}{signature}",
    ]
    return "\n".join(lines)


def with_static_shapes(module: Any, entry: Any, given: list[Type]) -> Any:
    """A module whose `main` calls the entry with arguments of these types, and has no dynamic shape left."""
    try:
        with jax_mlir.make_ir_context():
            copy: Any = jax_ir.Module.parse(module.operation.get_asm(enable_debug_info=True))
            for function in (each for each in copy.body.operations if each.operation.name == "func.func"):
                name = function.attributes["sym_name"].value
                renamed = _DYNAMIC if name == entry.attributes["sym_name"].value else f"{_DYNAMIC}.{name}"
                jax_ir.SymbolTable.replace_all_symbol_uses(name, renamed, copy.operation)
                jax_ir.SymbolTable.set_symbol_name(function, renamed)
                jax_ir.SymbolTable.set_visibility(function, "private")
            caller = jax_ir.Module.parse(_static_caller(entry, given))
            copy.body.append(caller.body.operations[0])
            written = io.BytesIO()
            copy.operation.write_bytecode(written)
        refined = _jax.mlir.refine_polymorphic_shapes(written.getvalue(), validate_static_shapes=False)
        return jax_ir.Module.parse(refined, jax_mlir.make_ir_context())
    except (jax_ir.MLIRError, _jax.JaxRuntimeError, ValueError) as error:
        said = " ".join(str(error).split())[:_QUOTED_CHARACTERS]
        raise InputError(f"the module's dynamic shapes do not fit the inputs: {said}. Give inputs that do.") from None
