"""Matches the tensors of `--inputs` to a function's arguments."""

import re
from collections.abc import Callable

from ..errors import InputError
from ..link import Array
from .ir import DYNAMIC, Type
from .reading import Argument

_NAMED_IN_A_MESSAGE = 6


def words_of(name: str) -> tuple[str, ...]:
    """The same for `params['layers'][0]['gate']` and for `params.layers.0.gate`."""
    return tuple(re.findall(r"\w+", name))


def title_of(at: int, argument: Argument) -> str:
    return f"arg{at} (`{argument.names[0]}`)" if argument.names else f"arg{at}"


def some(names: list[str]) -> str:
    rest = len(names) - _NAMED_IN_A_MESSAGE
    return ", ".join(names[:_NAMED_IN_A_MESSAGE]) + (f" and {rest} more" if rest > 0 else "")


def _check(title: str, name: str, wanted: Type, array: Array) -> None:
    given = Type.of(array)
    if wanted.shape is None:
        raise InputError(
            f"{title} is {wanted}, and only tensors can be given. Export the module with tensor arguments."
        )
    fits = len(wanted.dims) == array.ndim and all(
        a in (b, DYNAMIC) for a, b in zip(wanted.dims, array.shape, strict=True)
    )
    if not fits or given.element != wanted.element:
        remedy = f"Save it as {wanted.element}" if fits else "Save it in that shape"
        raise InputError(f"{title} is {wanted}, but `{name}` in --inputs is {given}. {remedy}.")


def bind(
    arguments: list[Argument], tensors: dict[str, Array], elsewhere: Callable[[Argument], Array | None]
) -> list[Array]:
    """`elsewhere` is asked for each argument that the file lacks."""
    by_words = {words_of(name): name for name in tensors}
    bound, used, missing = [], set(), []
    for at, argument in enumerate(arguments):
        # The last is what `numpy.savez` calls an array that it is given by position.
        accepted = [f"arg{at}", *argument.names, f"arr_{at}"]
        name = next((name for name in accepted if name in tensors), None)
        name = name or next((by_words[words] for words in map(words_of, accepted) if words in by_words), None)
        if name is None and len(arguments) == 1 and list(tensors) == ["array"]:
            name = "array"
        if name is not None:
            _check(title_of(at, argument), name, argument.type, tensors[name])
            bound.append(tensors[name])
            used.add(name)
        elif (found := elsewhere(argument)) is not None:
            bound.append(found)
        else:
            missing.append(f"{title_of(at, argument)} of type {argument.type}")
    unused = [f"`{name}`" for name in tensors if name not in used]
    if missing or unused:
        faults = [f"lacks {some(missing)}"] * bool(missing) + [f"has {some(unused)}, which is no argument"] * bool(
            unused
        )
        raise InputError(
            f"the function takes {len(arguments)} argument{'s' * (len(arguments) != 1)}, and "
            f" --inputs {', and '.join(faults)}. Name the tensors "
            "arg0, arg1 and so on, or as the arguments' locations do. "
            "JAX drops unused arguments unless `keep_unused` is set."
        )
    return bound
