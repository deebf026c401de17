"""Where Rust's calls begin."""

import gc
import importlib.metadata
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from ..backends.torch import load_module
from ..engine import products
from ..engine.reuse import KEPT_PRODUCTS
from ..protocol import messages
from ..protocol.wire import Endpoint
from .model import ModelOracle
from .ray.ray_pool import RayPool
from .ray.spread import Recorded

# Each package's name, and its module's.
PACKAGES = {
    "torch": "torch",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "pillow": "PIL",
    "numpy": "numpy",
}


def versions() -> dict[str, str]:
    """Of those that are installed. None is imported for this."""
    found = {}
    for package, module in PACKAGES.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = str(
                getattr(sys.modules.get(module), "__version__", None) or importlib.metadata.version(package)
            )
    return found


class Root(Endpoint):
    """transformers is imported only for a model that needs it."""

    _pool: RayPool | None = None

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Start(threads, keeps_products):
                KEPT_PRODUCTS.is_on = keeps_products
                torch.set_num_threads(threads)
                warnings.simplefilter("ignore")
                return versions()
            case messages.UseDevice(name):
                products.use_device(name)
            case messages.JoinCluster(address, threads):
                self._pool = RayPool(address, threads, versions())
                return self._pool.size
            case messages.LeaveCluster():
                pool, self._pool = self._pool, None
                if pool:
                    pool.leave()
            case messages.LoadFamily():
                from .family import FamilyOracle

                gc.collect()
                return FamilyOracle(message)
            case messages.LoadModel(source):
                from ..backends.transformers.checkpoint import load_checkpoint

                gc.collect()
                KEPT_PRODUCTS.begin_run()
                model = ModelOracle(load_checkpoint(source), source)
                return Recorded(self._pool, model, [message]) if self._pool else model
            case messages.LoadModule(file, function):
                KEPT_PRODUCTS.begin_run()
                return ModelOracle(load_module(Path(file), function))
            case _:
                raise self.unexpected(message)
        return None
