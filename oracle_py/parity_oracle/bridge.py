"""Where Rust's calls begin. `src/references/oracle/messages.rs` lists every message."""

import gc
import warnings
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
import transformers

from . import products
from .case import CaseScript
from .cluster.crew import Crew
from .cluster.parcels import Message
from .cluster.spread import Recorded
from .either_tokenisation import EitherTokenisation
from .families import FAMILIES
from .families.base import Family, Options
from .loading import Source
from .lockstep import Lockstep
from .processing import Request
from .session import Passes, Session
from .stages import RequestPlan
from .traces.oracle import ModelOracle
from .wire import Endpoint, Offered


class Root(Endpoint):
    _crew: Crew | None = None

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        reply = super().call(method, message, tensors)
        if self._crew and isinstance(reply, ModelOracle):
            return Recorded(self._crew, reply, [Message(method, message, [])])
        return reply

    def start(self, threads: int) -> dict[str, str]:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        warnings.simplefilter("ignore")
        packages = {
            "torch": torch,
            "torchvision": torchvision,
            "transformers": transformers,
            "pillow": PIL,
            "numpy": np,
        }
        return {name: str(package.__version__) for name, package in packages.items()}

    def use_device(self, name: str) -> None:
        products.use_device(name)

    def join_cluster(self, address: str, threads: int) -> int:
        """How many workers share the layers."""
        self._crew = Crew(address, threads, self.start(threads))
        return self._crew.size

    def leave_cluster(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.leave()

    def family(self, name: str, source: Source, max_patches: int | None) -> "FamilyOracle":
        gc.collect()
        return FamilyOracle(FAMILIES[name](source.folder, Options(source.dtype, source.trust_remote_code, max_patches)))

    def model(self, source: Source) -> ModelOracle:
        gc.collect()
        return ModelOracle(source)


class FamilyOracle(Endpoint):
    def __init__(self, family: Family) -> None:
        self._family = family
        self._notes: set[str] = set()

    def origin(self) -> str:
        return self._family.origin

    def plan(self, request: Request) -> RequestPlan:
        return CaseScript(self._family, request).plan()

    def session(self, request: Request, dtype: torch.dtype, passes: Passes) -> Lockstep:
        script = CaseScript(self._family, request)
        return EitherTokenisation(Session(script, dtype, passes), script, self._notes)

    def notes(self) -> list[str]:
        return sorted(self._notes)
