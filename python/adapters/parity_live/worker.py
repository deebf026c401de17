"""The process that holds the port."""

import dataclasses
import faulthandler
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from parity_child import InputError, RuntimeFailedError

from .frames import pack, unpack
from .port import Port, StepFailedError

# Asks the worker to write down where it stands.
WHERE = signal.SIGUSR1
LONGEST_MESSAGE = 300
# Their imports take seconds, and start no thread, so a fork may inherit them.
SLOW_LIBRARIES = ("torch", "torchvision", "transformers")


class _MalformedError(Exception):
    pass


def is_users(file: str) -> bool:
    """Whether a frame is of the port's own code, and not a library's or parity's."""
    here = os.path.dirname(os.path.dirname(__file__))
    return not file.startswith(("<", here, os.path.dirname(os.__file__))) and "site-packages" not in file


def described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame for frame in reversed(frames) if is_users(frame.filename)), None)
    said = " ".join(str(error).split())[:LONGEST_MESSAGE]
    at = f" at {os.path.basename(place.filename)}:{place.lineno}" if place else ""
    return type(error).__name__ + at + (f" ({said})" if said else "")


def _packed(returned: Any) -> tuple[bytes, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[0], Mapping)):
        raise _MalformedError(f"returned a {type(returned).__name__}, and not a dict of tensors with a state")
    tensors, state = returned
    if not all(isinstance(name, str) for name in tensors):
        raise _MalformedError("returned a tensor whose name is no string")
    if not any(name.startswith("output.") for name in tensors):
        raise _MalformedError(f"returned no `output.logits`, but only: {', '.join(tensors) or 'nothing'}")
    try:
        return pack(tensors), state
    except TypeError as error:
        raise _MalformedError(f"returned what is no array of numbers, as {str(error).rstrip('.')}") from None


def _serve(port: Port, link: Connection) -> None:
    state = None
    while True:
        is_new, inputs = link.recv(), unpack(link.recv_bytes())
        state, frame = None if is_new else state, b""
        try:
            frame, state = _packed(port.step(inputs, state))
            reply = {"kind": "tensors"}
        except _MalformedError as error:
            reply = {"kind": "malformed", "message": str(error)}
        except StepFailedError as error:
            reply = {"kind": "raised", "message": str(error)}
        except BaseException as error:
            traceback.print_exc()
            reply = {"kind": "raised", "message": f"raised {described(error)}"}
        sys.stdout.flush()
        link.send(reply)
        link.send_bytes(frame)


def _reseed() -> None:
    """Forks would otherwise all draw the same numbers, where new processes do not."""
    for library, function in (("numpy.random", "seed"), ("torch", "seed")):
        if library in sys.modules:
            getattr(sys.modules[library], function)()


def run(job: dict[str, Any], link: Connection, stack_file: str) -> None:
    stack = os.open(stack_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(WHERE, stack, all_threads=False)
    _reseed()
    try:
        port = importlib.import_module(job["package"]).open_port(job["job"])
    except InputError as error:
        link.send({"kind": "refused", "message": str(error)})
    except RuntimeFailedError as error:
        link.send({"kind": "broken", "message": str(error)})
    else:
        slow = [name for name, module in sys.modules.items() if module and name.partition(".")[0] in SLOW_LIBRARIES]
        imports = {"modules": slow, "path": sys.path, "variables": dict(os.environ)}
        link.send({"kind": "ready", "facts": dataclasses.asdict(port.facts), "imports": imports})
        _serve(port, link)
