"""Joins or starts a Ray cluster, and keeps a worker running in each place on it."""

import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from ...backends.refusals import missing_package
from ...protocol.errors import MissingError
from .payloads import Assignment
from .worker import Worker

# A worker that dies is started again this often, each time at the stage that it had reached.
RESTARTS = 3
PACKAGE = __name__.partition(".")[0]


@contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """Keeps a cluster that is started within it on loopback.

    Ray reads its switch for that once, on import, which an earlier run may have done. The variables are for
    the processes that it starts. Its dashboard process asks cloud metadata services where it runs even when
    usage reporting is off, and has no switch of its own.
    """
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        yield


def _sources() -> dict[str, str]:
    """A node needs no parity installed, and cannot run another version of it."""
    modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == PACKAGE}
    return {
        name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py"): inspect.getsource(module)
        for name, module in modules.items()
    }


def _actor_class() -> type:
    # Defined in a function so that Ray sends its code, which may use nothing of this module's.
    class OracleWorker:
        def __init__(self, package: str, sources: dict[str, str], threads: int) -> None:
            import importlib
            import pathlib
            import sys
            import tempfile

            self._folder = tempfile.TemporaryDirectory()
            for name, source in sources.items():
                path = pathlib.Path(self._folder.name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(source, encoding="utf-8")
            sys.path.insert(0, self._folder.name)
            root = importlib.import_module(f"{package}.rpc.root").Root()
            self._worker = importlib.import_module(f"{package}.rpc.ray.worker").Worker(root, threads)

        def call(self, method: Any, *args: Any) -> Any:
            return method(self._worker, *args)

    return OracleWorker


class RayPool:
    def __init__(self, address: str, threads: int, versions: dict[str, str]) -> None:
        try:
            with ExitStack() as joining:
                self.ray = _joined(address, threads, joining)
                self._lifetime = joining.pop_all()
        except ImportError as error:
            raise missing_package(error, "--ray") from error
        except (ConnectionError, ValueError) as error:
            raise MissingError(
                f"no Ray cluster answers at `{address}` ({error}). Start one, or use --ray local."
            ) from None
        self.versions = versions
        nodes = [node for node in self.ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self.size = max(2, len(nodes))
        self._nodes = nodes or self.ray.nodes()
        self._class = self.ray.remote(num_cpus=0)(_actor_class())
        self._actors: dict[int, Any] = {}

    def actor(self, place: int, anew: bool = False) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if anew or place not in self._actors:
            node = self._nodes[place % len(self._nodes)]
            threads = max(1, int(node["Resources"].get("CPU", 1)) * len(self._nodes) // self.size)
            where = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            self._actors[place] = self._class.options(scheduling_strategy=where).remote(PACKAGE, _sources(), threads)
        return self._actors[place]

    def leave(self) -> None:
        self._lifetime.close()


def _joined(address: str, threads: int, lifetime: ExitStack) -> Any:
    import ray

    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        lifetime.enter_context(keeping_to_this_machine())
        options |= {"num_cpus": threads, "include_dashboard": False}
    ray.init(address, **options)
    lifetime.callback(ray.shutdown)
    return ray


class WorkerHandle:
    """One worker's part in one trace. Whatever it has been asked since its stage began is asked again if it dies."""

    def __init__(self, pool: RayPool, place: int, assignment: Assignment) -> None:
        self._pool, self._place = pool, place
        self._opening: list[tuple[Any, ...]] = [(Worker.versions,), (Worker.open, assignment)]
        self._asked: list[tuple[Any, ...]] = []
        self._restarts = 0
        self._start(anew=False)

    def _start(self, anew: bool) -> None:
        self._actor = self._pool.actor(self._place, anew)
        self._pending = [self._actor.call.remote(*call) for call in (*self._opening, *self._asked)]
        self._is_checked = False

    def send(self, *call: Any) -> None:
        self._asked.append(call)
        self._pending.append(self._actor.call.remote(*call))

    def head_for(self, stage: int) -> None:
        """It works towards that stage while others are judged."""
        self._asked = []
        self.send(Worker.reach, stage)

    def reply(self) -> Any:
        """To what was sent last."""
        errors = self._pool.ray.exceptions
        while True:
            try:
                replies = self._pool.ray.get(self._pending)
                break
            except errors.RayTaskError as error:
                raise error.cause from None
            except errors.RayError as error:
                self._restarts += 1
                if self._restarts > RESTARTS:
                    raise MissingError(
                        f"a Ray worker was lost {self._restarts} times. Its node needs torch and transformers, and "
                        f"memory for one layer. Ray says: {' '.join(str(error).split())[-600:]}"
                    ) from None
                self._start(anew=True)
        if not self._is_checked and replies[0] != self._pool.versions:
            raise MissingError(f"a Ray node has {replies[0]}, and this one {self._pool.versions}. Install the same.")
        self._pending, self._is_checked = [], True
        return replies[-1]

    def close(self) -> None:
        self._actor.call.remote(Worker.close)
