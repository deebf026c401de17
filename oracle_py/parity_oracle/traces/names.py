"""The names in a trace."""

import re
from dataclasses import dataclass

from ..errors import InputError

_STEP = re.compile(r"step\.([0-9]{1,9})\.(.+)", re.DOTALL)
_CACHE = re.compile(r"kv\.([0-9]{1,9})\.(key|value)")
_CALL = re.compile(r"#([0-9]{1,9})")


@dataclass(frozen=True)
class Name:
    text: str
    # 0 is the first forward call.
    step: int
    # A forward argument, a cache tensor, or a module's tensor.
    argument: str | None = None
    cache: tuple[int, str] | None = None
    module: str = ""
    select: str = "output"
    call: int = 0


def parse(texts: list[str]) -> list[Name]:
    """Later steps may be counted from 0 or from 1, but none may be left out."""
    numbers = sorted({int(step[1]) for step in map(_STEP.fullmatch, texts) if step})
    if numbers and (numbers[0] > 1 or numbers[-1] - numbers[0] >= len(numbers)):
        raise InputError(f"the trace has the steps {numbers}. Each step needs the one before it: dump them all.")
    names = []
    for text in texts:
        step = _STEP.fullmatch(text)
        index, rest = (numbers.index(int(step[1])) + 1, step[2]) if step else (0, text)
        cache, call = _CACHE.fullmatch(rest), _CALL.search(rest)
        module, _, select = _CALL.sub("", rest, count=1).partition(":")
        if rest.startswith("input."):
            names.append(Name(text, index, argument=rest.removeprefix("input.")))
        elif cache:
            names.append(Name(text, index, cache=(int(cache[1]), f"{cache[2]}s")))
        else:
            names.append(Name(text, index, module=module, select=select or "output", call=int(call[1]) if call else 0))
    return names
