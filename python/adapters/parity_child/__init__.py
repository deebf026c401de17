"""What every adapter's child process shares: how it ends when it cannot do its job."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

BAD_INPUT = 2
BAD_ENVIRONMENT = 3

# Native writers give the system's words without its error number, and numpy only tells of a short write.
_NO_ROOM = re.compile(
    "|".join([*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), r"\d+ requested and \d+ written"])
)


class InputError(Exception):
    """The runtime cannot take this input. The message names the cause and the remedy."""


class RuntimeFailedError(Exception):
    """The runtime is missing, or has crashed."""


def _leave(code: int, message: str) -> NoReturn:
    """The parent shows the last line of stderr, so the message is one line."""
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(code)


def _lack_of_room(error: BaseException | None) -> str | None:
    if error is None:
        return None
    found = _NO_ROOM.search(str(error))
    return found[0] if found else _lack_of_room(error.__cause__ or error.__context__)


@contextmanager
def leaving_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A child writes only to the cache, so this is never the input's fault, whatever it was doing.
        if lack := _lack_of_room(error):
            _leave(
                BAD_ENVIRONMENT,
                f"there is no space left for parity's scratch files ({lack}). Free some in its cache, which is "
                "`parity` under XDG_CACHE_HOME or ~/.cache, or set XDG_CACHE_HOME to a larger disk.",
            )
        if isinstance(error, InputError | RuntimeFailedError):
            _leave(BAD_INPUT if isinstance(error, InputError) else BAD_ENVIRONMENT, str(error))
        raise


@contextmanager
def needing(packages: str) -> Iterator[None]:
    """Turns a failed import into the command that mends it."""
    try:
        yield
    except ImportError as error:
        raise RuntimeFailedError(f"{error}. Install it with: {sys.executable} -m pip install {packages}") from error
