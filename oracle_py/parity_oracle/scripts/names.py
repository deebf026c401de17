"""The names in a trace."""

import re
from dataclasses import dataclass

from ..protocol.errors import InputError
from ..protocol.stages import Role, has_token_rows

_STEP = re.compile(r"step\.([0-9]{1,9})\.(.+)", re.DOTALL)
_STATE = re.compile(r"kv\.([0-9]{1,9})\.(.+)", re.DOTALL)
_CALL = re.compile(r"#([0-9]{1,9})")


@dataclass(frozen=True)
class Place:
    """Which tensor of a forward call, whichever call it is."""

    role: Role
    # The argument, the output's field, the cache's attribute, or which of the module's tensors.
    select: str = "output"
    module: str = ""
    call: int = 0
    layer: int = 0


@dataclass(frozen=True)
class Name:
    text: str
    # 0 is the first forward call.
    step: int
    place: Place


def state_name(layer: int, state: str) -> str:
    """A trace says `key` where a cache says `keys`."""
    return f"kv.{layer}.{state.removesuffix('s') if has_token_rows(state) else state}"


def _place(text: str, wrapper: str) -> Place:
    if text == "tokens":
        return Place(Role.TOKENS)
    for prefix, role in (("input.", Role.INPUT), ("output.", Role.OUTPUT)):
        if text.startswith(prefix):
            return Place(role, text.removeprefix(prefix))
    if state := _STATE.fullmatch(text):
        return Place(Role.STATE, f"{state[2]}s" if has_token_rows(f"{state[2]}s") else state[2], layer=int(state[1]))
    call = _CALL.search(text)
    module, _, select = _CALL.sub("", text, count=1).partition(":")
    return Place(Role.MODULE, select or "output", module.removeprefix(wrapper), int(call[1]) if call else 0)


def without_step(text: str) -> str:
    step = _STEP.fullmatch(text)
    return step[2] if step else text


def parse(texts: list[str], wrapper: str = "") -> list[Name]:
    """Later steps may be counted from 0 or from 1, but none may be left out. Any path may start with `wrapper`."""
    steps = [_STEP.fullmatch(text) for text in texts]
    numbers = sorted({int(step[1]) for step in steps if step})
    first = min([*numbers, 1])
    missing = next((first + at for at, number in enumerate(numbers) if number != first + at), None)
    if missing is not None:
        raise InputError(
            f"the trace has the steps up to {numbers[-1]}, but no step {missing}. Each step needs the one before it: "
            "dump them all."
        )
    return [
        Name(text, int(step[1]) - first + 1, _place(step[2], wrapper)) if step else Name(text, 0, _place(text, wrapper))
        for text, step in zip(texts, steps, strict=True)
    ]
