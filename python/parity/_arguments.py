"""Turns what a Python user has at hand into the files and flags of the command."""

import difflib
import functools
import numbers
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from parity_recorder import Recorder
from parity_recorder._arrays import dtype_name

from ._command import run_cold


def path_of(argument: str, value: Any, other_forms: str) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"`{argument}` must be {other_forms}a path, not {type(value).__name__}.")
    return os.fsdecode(value)


def tensor_file(argument: str, value: Any, scratch: Path) -> str:
    path = scratch / f"{argument}.safetensors"
    if isinstance(value, Mapping):
        recorder = Recorder(path)
        for name, array in value.items():
            try:
                recorder.record(name, array)
            except (TypeError, ValueError) as error:
                raise TypeError(f"`{argument}`: {error}") from None
        value = recorder
    if isinstance(value, Recorder):
        return str(value.save(path))
    return path_of(argument, value, "a Recorder, a dict of arrays or ")


def dtype_word(value: Any) -> str:
    return value if isinstance(value, str) else dtype_name(value)


def map_file(value: Any, scratch: Path) -> str:
    if not isinstance(value, Mapping):
        return path_of("map", value, "a dict or ")
    # Imported here, so that recording needs numpy alone.
    import tomli_w

    tables = dict(value)
    if isinstance(tables.get("dtype"), Mapping):
        tables["dtype"] = {pattern: dtype_word(dtype) for pattern, dtype in tables["dtype"].items()}
    path = scratch / "map.toml"
    try:
        path.write_text(tomli_w.dumps(tables), encoding="utf-8")
    except TypeError as error:
        raise TypeError(f"`map` takes the tables of a map file, with strings, numbers and lists: {error}.") from None
    return str(path)


def precision_flags(dtype: Any, map: Any, scratch: Path) -> list[str]:
    flags = [] if dtype is None else [f"--dtype={dtype_word(dtype)}"]
    return flags if map is None else [*flags, f"--map={map_file(map, scratch)}"]


def out_folder(value: Any) -> Path:
    return Path(path_of("out", value, ""))


@functools.cache
def _flags_of(command: str) -> dict[str, bool]:
    """Each option, and whether it takes a value. They come from the command, so that the two cannot differ."""
    done = run_cold([command, "--help"])
    if done.returncode != 0:
        raise RuntimeError(f"parity cannot start (exit {done.returncode}):\n{done.stderr}")
    listed = re.findall(r"^ {2,6}--([\w-]+)( <)?", done.stdout, re.MULTILINE)
    return {flag.replace("-", "_"): bool(value) for flag, value in listed}


def option_flags(command: str, options: Mapping[str, Any], scratch: Path) -> Iterator[str]:
    for argument, given in options.items():
        known, name = _flags_of(command), "image" if argument == "images" else argument
        flag = f"--{name.replace('_', '-')}"
        if name not in known:
            hint = "".join(f" Did you mean `{near}`?" for near in difflib.get_close_matches(name, known, 1))
            caller = "check" if command == "run" else command
            raise TypeError(f"{caller}() has no argument `{argument}`.{hint} It takes the flags of `parity {command}`.")
        if given is None:
            continue
        if not known[name]:
            if not isinstance(given, bool):
                raise TypeError(f"`{argument}` must be True or False, not {given!r}.")
            yield from [flag] * given
            continue
        for at, value in enumerate(given if isinstance(given, list | tuple) else [given]):
            if name == "image" and hasattr(value, "getpixel"):
                # PNG loses nothing, but cannot hold every mode.
                path = scratch / f"{argument}-{at}.{'tiff' if value.mode == 'CMYK' else 'png'}"
                value.save(path)
                yield f"{flag}={path}"
            elif isinstance(value, numbers.Real) and not isinstance(value, bool):
                yield f"{flag}={value}"
            else:
                yield f"{flag}={path_of(argument, value, 'a string, a number or ')}"
