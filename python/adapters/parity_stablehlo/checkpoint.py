"""Ties a module to a model: which arguments are the checkpoint's weights, and which values end a block."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from .errors import InputError
from .link import Array
from .measuring.results import Case
from .program.arguments import some, title_of, words_of
from .program.ir import DTYPES, Block, Type, Value, is_float
from .program.reading import Argument
from .program.walk import Known, Walk
from .reference import chains
from .reference.xla import Xla

_LAYER = re.compile(r"(.*?\.[0-9]+)\.")
# What Flax and its like call a module's `weight`.
_WEIGHT_WORDS = {"kernel", "scale", "embedding", "w"}
_MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "pixel_values", "input_features")
_SKETCHED_ELEMENTS = 16


def _forms(weight: Array, dims: tuple[int, ...], is_transposed: bool) -> Iterator[Array]:
    """The weight in a shape, the likelier way first."""
    forms = [weight, weight.T] if weight.ndim == 2 else [weight]
    yield from (form for form in (forms[::-1] if is_transposed else forms) if form.shape == dims)


def _is_in_order(words: tuple[str, ...], within: tuple[str, ...]) -> bool:
    """`layers 0 gate` is in `model layers 0 mlp gate_proj weight`."""
    rest = iter(within)
    has_words = all(any(word == other or word in other.split("_") for other in rest) for word in words)
    return has_words and [word for word in words if word.isdigit()] == [word for word in within if word.isdigit()]


class Weights:
    def __init__(self, tensors: dict[str, Array]) -> None:
        self._tensors = tensors
        self._words = {name: words_of(name) for name in tensors}
        self._by_size: dict[int, list[str]] = defaultdict(list)
        for name, weight in tensors.items():
            self._by_size[weight.size].append(name)

    def _name_for(self, argument: Argument) -> str | None:
        """The one weight of its shape that its name fits, perhaps without a first word such as `params`."""
        sized = [
            name
            for name in self._by_size[argument.type.size]
            if any(True for _ in _forms(self._tensors[name], argument.type.dims, False))
        ]
        for given in map(words_of, argument.names):
            words = tuple("weight" if word in _WEIGHT_WORDS else word for word in given)
            for start in range(min(len(words), 3)):
                exact = [name for name in sized if self._words[name][-len(words[start:]) :] == words[start:]]
                fitting = exact or [name for name in sized if _is_in_order(words[start:], self._words[name])]
                if len(fitting) == 1:
                    return fitting[0]
        return None

    def for_argument(self, argument: Argument) -> Array | None:
        name = self._name_for(argument) if argument.type.is_array and argument.type.is_float else None
        if name is None:
            return None
        # Flax keeps a linear layer's matrix with its inputs first, and torch with its outputs first.
        is_kernel = any("kernel" in words_of(given) for given in argument.names)
        return next(_forms(self._tensors[name], argument.type.dims, is_kernel)).astype(argument.type.dtype, copy=False)

    def equal_to(self, array: Array) -> list[str]:
        """The weights that it is, once they are rounded to its type, in any shape and perhaps transposed."""

        def is_same(form: Array) -> bool:
            heads = form.flat[:_SKETCHED_ELEMENTS].astype(array.dtype), array.flat[:_SKETCHED_ELEMENTS]
            return np.array_equal(*heads) and np.array_equal(form.astype(array.dtype).reshape(array.shape), array)

        candidates = self._by_size.get(array.size, []) if is_float(array.dtype) else []
        return [name for name in candidates if is_same(self._tensors[name]) or is_same(self._tensors[name].T)]

    def widths(self) -> set[int]:
        """The length that most of its vectors have, which is that of its norms."""
        lengths = Counter(weight.size for weight in self._tensors.values() if weight.ndim == 1)
        return {length for length, _ in lengths.most_common(1)}

    def name_of(self, argument: Argument | None, array: Array) -> str | None:
        """By its value where that is one weight's alone. A weight that was changed on the way still has its name."""
        equal = self.equal_to(array)
        return equal[0] if len(equal) == 1 else self._name_for(argument) if argument else None


def _end_of_block(body: Block, weights: set[Value], flowing: set[Value]) -> Value | None:
    """The first value that carries all that a block's weights have done. `body` has only what the output needs.

    `flowing` are the values that depend on the model's inputs.
    """
    readers: dict[Value, int] = defaultdict(int)
    for value in [*(value for operation in body.operations for value in operation.inputs), *body.results]:
        readers[value] += 1
    # The values that depend on the weights, and that something later still reads.
    live = {weight: readers[weight] for weight in weights if readers[weight]}
    for operation in body.operations:
        read = [value for value in operation.inputs if value in live]
        for value in read:
            live[value] -= 1
        live = {value: count for value, count in live.items() if count} if read else live
        live |= {value: readers[value] for value in operation.results if read and readers[value]}
        if read and len(live) == 1 and (only := next(iter(live))) in flowing:
            return only
    return None


def _input_named(argument: Argument) -> str | None:
    words = {word for name in argument.names for word in words_of(name)}
    return next((name for name in _MODEL_INPUTS if name in words), None)


def token_arguments(arguments: list[Argument]) -> dict[str, int]:
    """The place of each input that has a value for every token. Integers with no such name are the ids."""
    places = [at for at, one in enumerate(arguments) if one.type.element in DTYPES and 1 <= len(one.type.dims) <= 2]
    found = {name: at for at in places if (name := _input_named(arguments[at]))}
    unnamed = [at for at in places if arguments[at].type.dtype.kind in "iu" and at not in found.values()]
    return {"input_ids": unnamed[0], **found} if unnamed else found


def fed(arguments: list[Argument], call: dict[str, Array]) -> dict[str, Array]:
    """A first forward call's inputs, under the module's own names and in its types."""
    ids = call["input_ids"]
    mask = call.get("attention_mask", np.ones_like(ids))
    known = {
        "attention_mask": mask,
        "position_ids": (mask.cumsum(-1) - 1).clip(min=0),
        "token_type_ids": 0 * ids,
    } | call
    return {
        f"arg{at}": (known[name][0] if len(type.dims) == 1 else known[name]).astype(type.dtype)
        for name, at in token_arguments(arguments).items()
        if name in known and (type := arguments[at].type)
    }


def _model_inputs(arguments: list[Argument], case: Case, named: dict[Value, str]) -> dict[str, Value]:
    """By their names, or else the only integers are the ids and the only picture is the pixels."""
    found, rest = {}, []
    for argument, value in zip(arguments, case.program.body.arguments, strict=True):
        if name := _input_named(argument):
            found[name] = value
        elif value not in named:
            rest.append(value)
    integers = [value for value in rest if value.type.dtype.kind in "iu" and value.type.dims]
    pictures = [value for value in rest if value.type.is_float and len(value.type.dims) == 4]
    if "input_ids" not in found and integers:
        found["input_ids"] = integers[0]
    elif not found and len(pictures) == 1:
        found["pixel_values"] = pictures[0]
    if not found:
        raise InputError(
            f"no argument of the module is an input of the model. Name one as: {', '.join(_MODEL_INPUTS)}."
        )
    return found


def output_name(output: Array, widths: set[int]) -> str:
    return "output.last_hidden_state" if output.ndim and output.shape[-1] in widths else "output.logits"


def trace(
    xla: Xla, case: Case, arguments: list[Argument], weights: Weights, parameters: dict[str, str], type: Type
) -> tuple[dict[str, Array], list[str]]:
    """The module's exact evaluation under the model's names, in the module's own precision. Also gives notes."""
    whole = case.program.body
    body = whole.needed_for(whole.results[:1])
    given = zip(whole.arguments, arguments, case.inputs, strict=True)
    named = {value: name for value, argument, array in given if (name := weights.name_of(argument, array))}
    constants = {
        value for each in body.operations for value in each.inputs if value.constant is not None and value.type.dims
    }
    named |= {
        value: name
        for value in constants
        if value.constant is not None and (name := weights.name_of(None, value.constant))
    }
    inputs = _model_inputs(arguments, case, named)

    layers: dict[str, set[Value]] = defaultdict(set)
    for value, name in named.items():
        if layer := _LAYER.match(parameters.get(name, "")):
            layers[layer[1]].add(value)
    flowing = set(inputs.values())
    for operation in body.operations:
        flowing.update(operation.results if flowing.intersection(operation.inputs) else ())
    ends = {end: layer for layer, own in layers.items() if (end := _end_of_block(body, own, flowing))}

    seen: dict[Value, Known] = {}
    wanted = {*ends, *inputs.values()}
    walk = Walk(
        chains.where_possible(xla.in_f64),
        watch=lambda value, array: seen.update({value: array} if value in wanted else {}),
    )
    output = walk.calls(case.program, case.inputs, 1)[0]
    if output is None:
        raise InputError("XLA cannot evaluate the module's first result, so no model can judge it. Leave out --model.")
    widths = {value.type.dims[-1] for value in ends if value.type.dims} or weights.widths()
    tensors = {f"input.{name}": seen[value] for name, value in inputs.items()}
    tensors |= {ends[value]: array for value, array in seen.items() if value in ends}
    tensors[output_name(output, widths)] = output
    is_unbatched = "input_ids" in inputs and len(inputs["input_ids"].type.dims) == 1

    def stored(array: Array) -> Array:
        array = array.astype(type.dtype if is_float(array.dtype) else np.int64)
        return array[None] if is_unbatched else array

    listed = zip(whole.arguments, arguments, strict=True)
    loose = [
        title_of(at, argument) for at, (value, argument) in enumerate(listed) if value not in {*named, *inputs.values()}
    ]
    notes = [f"{len(named)} of the module's values are the checkpoint's weights, which mark {len(ends)} blocks"]
    notes += [f"these arguments are neither weights of the checkpoint nor inputs of the model: {some(loose)}"] * bool(
        loose
    )
    return {name: stored(array) for name, array in tensors.items() if array is not None}, notes
