"""What every adapter's child process shares: how it ends when it cannot do its job."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

BAD_INPUT = 2
BAD_ENVIRONMENT = 3


class InputError(Exception):
    """The runtime cannot take this input. The message names the cause and the remedy."""


class RuntimeFailedError(Exception):
    """The runtime is missing, or has crashed."""


def _leave(code: int, message: str) -> NoReturn:
    """The parent shows the last line of stderr, so the message is one line."""
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(code)


@contextmanager
def leaving_on_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        _leave(BAD_INPUT, str(error))
    except RuntimeFailedError as error:
        _leave(BAD_ENVIRONMENT, str(error))


@contextmanager
def needing(packages: str) -> Iterator[None]:
    """Turns a failed import into the command that mends it."""
    try:
        yield
    except ImportError as error:
        raise RuntimeFailedError(f"{error}. Install it with: {sys.executable} -m pip install {packages}") from error
