"""Lends a `step` of this process to a hunt, whose Python port only passes each call on over a private socket."""

import contextlib
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any

from parity_recorder._arrays import store

from . import _command
from ._steps import Step

_PORT = """\
import socket
from multiprocessing.connection import Connection

from parity_live.port import StepFailedError

plug = socket.socket(socket.AF_UNIX)
plug.connect({address!a})
link = Connection(plug.detach())


def step(inputs, state):
    link.send((inputs, state is None))
    returned, failure = link.recv()
    if failure:
        raise StepFailedError(failure)
    return returned


step.is_remote = True
"""
# It interrupts a call that the hunt has given up on. pytest-timeout has SIGALRM.
_GIVE_UP = signal.SIGUSR2


class _GivenUpError(BaseException):
    pass


class Relay:
    def __init__(self, step: Step, file: Path) -> None:
        self._step, self._is_in_step = step, False
        self._address = str(file.with_name("socket"))
        file.write_text(_PORT.format(address=self._address), encoding="utf-8")

    def _give_up(self, _: int, __: FrameType | None) -> None:
        if self._is_in_step:
            raise _GivenUpError

    def _answer(self, inputs: dict[str, Any], state: Any) -> tuple[Any, Any]:
        """What the port's process is to return, and the next state. It is that process that checks the form."""
        self._is_in_step = True
        try:
            returned = self._step(inputs, state)
        finally:
            self._is_in_step = False
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[0], Mapping)):
            return {} if isinstance(returned, Mapping) else None, None
        return ({name: store(value) for name, value in returned[0].items()}, True), returned[1]

    @contextlib.contextmanager
    def _watching(self, link: Connection) -> Iterator[None]:
        """While a call runs, the only thing that can come down the link is its end."""
        done, far_end = os.pipe()
        is_main, caller = threading.current_thread() is threading.main_thread(), threading.get_ident()

        def watch() -> None:
            if done not in wait([link, done]) and is_main:
                signal.pthread_kill(caller, _GIVE_UP)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            os.close(far_end)
            watcher.join()
            os.close(done)

    def _serve(self, link: Connection) -> None:
        state = None
        while True:
            inputs, is_new = link.recv()
            try:
                with self._watching(link):
                    returned, state = self._answer(inputs, None if is_new else state)
                reply: tuple[Any, str | None] = returned, None
            except (Exception, SystemExit) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                said = " ".join(str(error).split())[:300]
                reply = None, f"raised {type(error).__name__} at {Path(place.filename).name}:{place.lineno} ({said})"
            link.send(reply)

    def serving(self, command: Callable[[], _command.Done]) -> _command.Done:
        """Runs the command on another thread, so that the port stays on the caller's."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, _GIVE_UP, signal.signal(_GIVE_UP, self._give_up))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(self._address)
            listener.listen()
            ended, far_end = map(stack.enter_context, socket.socketpair())
            running = stack.enter_context(ThreadPoolExecutor(1)).submit(command)
            running.add_done_callback(lambda _: far_end.shutdown(socket.SHUT_WR))
            try:
                while ended not in wait([listener, ended]):
                    # The port's process is replaced after a hang, and ends with the hunt.
                    link = Connection(listener.accept()[0].detach())
                    with link, contextlib.suppress(EOFError, OSError, _GivenUpError):
                        self._serve(link)
            except BaseException:
                _command.interrupt()
                raise
            return running.result()
