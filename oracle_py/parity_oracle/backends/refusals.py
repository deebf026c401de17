"""What is said of a model that cannot be loaded."""

import re
import shlex
import sys

from ..protocol.errors import InputError, MissingError


def some_of(names: list[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def refuse_missing(names: list[str], otherwise: str = "") -> None:
    if names:
        raise InputError(
            f"the checkpoint lacks {some_of(names)}, which transformers would fill at random. "
            f"Download it again, or mend its config.{otherwise}"
        )


def missing_package(error: ImportError, wanted_by: str) -> MissingError:
    """transformers names what it lacks in a paragraph of its own."""
    while isinstance(error.__cause__, ImportError):
        error = error.__cause__
    named = re.search(r"pip install (?:-U |--upgrade )?([A-Za-z0-9][\w.-]*\w)", str(error))
    package = named[1] if named else (error.name or "").partition(".")[0]
    if not package:
        return MissingError(f"{wanted_by} needs code that does not import: {' '.join(str(error).split())}")
    return MissingError(
        f"{wanted_by} needs the Python package `{package}`. "
        f"Install it with `{shlex.quote(sys.executable)} -m pip install {package}`, and run again."
    )
