"""Where Rust's calls begin. `src/references/oracle/messages.rs` lists every message."""

import gc
import warnings

import numpy as np
import PIL
import torch
import torchvision
import transformers

from .case import CaseScript
from .families import FAMILIES
from .families.base import Family, Options
from .loading import Source
from .lockstep import Lockstep
from .processing import Request
from .session import Passes, Session
from .stages import RequestPlan
from .traces.oracle import ModelOracle
from .wire import Endpoint


class Root(Endpoint):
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

    def family(self, name: str, source: Source, max_patches: int | None) -> "FamilyOracle":
        gc.collect()
        return FamilyOracle(FAMILIES[name](source.folder, Options(source.dtype, source.trust_remote_code, max_patches)))

    def model(self, source: Source) -> ModelOracle:
        gc.collect()
        return ModelOracle(source)


class FamilyOracle(Endpoint):
    def __init__(self, family: Family) -> None:
        self._family = family

    def origin(self) -> str:
        return self._family.origin

    def plan(self, request: Request) -> RequestPlan:
        return CaseScript(self._family, request).plan()

    def session(self, request: Request, dtype: torch.dtype, passes: Passes) -> Lockstep:
        return Lockstep(Session(CaseScript(self._family, request), dtype, passes))
