"""What Rust asks of a model that has no family, and of a trace of it."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import loading
from ..errors import InputError
from ..families import FAMILIES
from ..families.base import Options
from ..instrument import Instrumented
from ..lockstep import Lockstep
from ..passes import MixedPrecision
from ..processing import Request, run_processor
from ..session import Passes, Session
from ..stages import Gaps, RequestPlan
from ..wire import Endpoint, Offered, read
from .capture import capture
from .names import parse
from .script import TraceScript
from .survey import survey


class ModelOracle(Endpoint):
    """Any model, by its module paths."""

    def __init__(self, source: loading.Source) -> None:
        folder, dtype, trust_remote_code = source.folder, source.dtype, source.trust_remote_code
        self._folder, self._trust = folder, trust_remote_code
        self._family = None
        config = loading.read_config(folder)
        if config.get("model_type") == "youtu_vl" and not (trust_remote_code and config.get("auto_map")):
            self._family = FAMILIES["youtu_vl"](folder, Options(dtype))
            self._oracle = self._family.oracle
        else:
            model_class = loading.own_model_class(folder, trust_remote_code)
            self._oracle = Instrumented(loading.load(model_class, folder, dtype, trust_remote_code=trust_remote_code))

    def origin(self) -> str:
        is_remote = type(self._oracle.model).__module__.startswith("transformers_modules")
        return "assembled" if self._family else "remote code" if is_remote else "native"

    def lay_over(self, name: str, weight: Tensor) -> None:
        loading.lay_over(self._oracle, {name: weight})

    def trace(
        self,
        tensors: list[tuple[str, Offered]],
        dtype: torch.dtype,
        module_dtypes: list[tuple[str, torch.dtype]],
        cache_dtype: torch.dtype | None,
    ) -> "Trace":
        return Trace(self._oracle, dict(tensors), dtype, MixedPrecision(dict(module_dtypes), cache_dtype))

    def _processor(self, backend: str | None) -> Any:
        if self._family:
            return self._family.processor
        processor = transformers.AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)
        if backend is None or hasattr(processor, "encode"):
            return processor
        # Video processors have one backend only, so the choice is made for pictures alone.
        images = transformers.AutoImageProcessor.from_pretrained(
            self._folder, trust_remote_code=self._trust, backend=backend
        )
        if not hasattr(processor, "image_processor"):
            return images
        processor.image_processor = images
        return processor

    def _process(self, request: Request, backend: str | None = None) -> dict[str, Tensor]:
        try:
            processor = self._processor(backend)
            if request.pictures and hasattr(processor, "encode"):
                raise InputError("this model takes no pictures. Leave out --image.")
            return run_processor(processor, request)
        except (OSError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"the model's processor does not take this --image and --prompt ({error}).") from error

    def process(self, request: Request, backend: str) -> dict[str, Tensor]:
        return self._process(request, backend if request.pictures else None)

    def capture(self, request: Request, dtype: torch.dtype, new_tokens: int) -> list[tuple[str, Tensor]]:
        return list(capture(self._oracle, self._process(request), dtype, new_tokens).items())


@dataclass
class Surveyed:
    plan: RequestPlan
    notes: list[str]


class Trace(Endpoint):
    def __init__(
        self, oracle: Instrumented, tensors: dict[str, Offered], dtype: torch.dtype, mixed: MixedPrecision
    ) -> None:
        self._dtype, self._mixed = dtype, mixed
        names = parse(list(tensors))
        inputs = {name.text: read(tensors[name.text]) for name in names if name.argument}
        shapes = {name.text: tuple(tensors[name.text].shape) for name in names if not name.argument}
        unknown = [name.text for name in names if name.module and name.module not in oracle.modules]
        self._unknown = {name: read(tensors[name]) for name in unknown}
        self._script = TraceScript(oracle, inputs, shapes)

    def survey(self) -> Surveyed:
        found = survey(self._script, torch.float32, self._unknown)
        is_narrow = self._dtype.itemsize == 2 or bool(self._mixed.modules)
        gaps = Gaps(coarse=is_narrow and found.widest_span > 1, uncovered=found.uncovered)
        blocks = found.untraced_blocks
        notes = (
            [f"{len(blocks)} blocks, from {blocks[0]} on, are judged only as part of a longer span"] if blocks else []
        )
        return Surveyed(RequestPlan(found.stages, gaps), notes)

    def session(self, passes: Passes) -> Lockstep:
        return Lockstep(Session(self._script, self._dtype, passes, self._mixed))
