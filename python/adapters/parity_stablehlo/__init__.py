"""Runs a StableHLO module on IREE and on XLA, one operation at a time. It measures, and parity's core decides.

Each row imports only from those below it:

    session, live         what the core asks for; a module that a hunt calls
    checkpoint            a module's ties to a model
    diagnosis/            why an operation or a group failed, and its reproducer
    measuring/            puts the two sides' tensors together, as stages
    device/, reference/   IREE, in a process of its own; XLA. Neither imports the other
    program/              the module as plain data, which both sides read
    link, errors          the messages to and from the core
"""

import sys
from typing import Any

from .errors import BrokenError, InputError
from .link import Link


def open_port(job: dict[str, Any]) -> Any:
    import parity_child

    with parity_child.needing(f"jax iree-base-runtime=={job['version']}"):
        from .live import LiveModule
    try:
        return LiveModule(job).port
    except InputError as error:
        raise parity_child.InputError(str(error)) from None
    except BrokenError as error:
        raise parity_child.RuntimeFailedError(str(error)) from None


def main() -> None:
    link = Link.to_parent()
    try:
        try:
            from .session import serve
        except ImportError as error:
            remedy = f"{sys.executable} -m pip install jax iree-base-runtime=={sys.argv[2]}"
            raise BrokenError(
                f"judging operations needs jaxlib and IREE's runtime ({error}). Run `{remedy}`."
            ) from None
        serve(link)
    except InputError as error:
        link.send("refused", str(error))
    except BrokenError as error:
        link.send("broken", str(error))
    except (EOFError, BrokenPipeError):
        pass
