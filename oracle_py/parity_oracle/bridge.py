"""All that Rust calls. Tensors cross as `(dtype, shape, bytes as a numpy array)`; the rest as JSON."""

import gc
import json
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
import transformers
from torch import Tensor

from . import loading
from .case import CaseScript
from .diagnosis.inquiry import Inquiry
from .diagnosis.parts import materials, parts, to_dump_next
from .diagnosis.replay import Change, replay
from .errors import InputError
from .families import FAMILIES
from .families.base import Options
from .instrument import Instrumented
from .passes import MixedPrecision
from .precision import DTYPES
from .processing import Request, run_processor
from .session import Session
from .traces.capture import capture
from .traces.names import parse
from .traces.script import TraceScript
from .traces.survey import survey

Wire = tuple[str, list[int], Any]


def to_wire(tensor: Tensor) -> Wire:
    # A one-element tensor counts as contiguous whatever its stride.
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), flat.view(torch.uint8).numpy()


def from_wire(wire: Wire) -> Tensor:
    dtype, shape, raw = getattr(torch, wire[0]), wire[1], wire[2]
    return torch.from_numpy(raw).view(dtype).reshape(shape) if len(raw) else torch.empty(shape, dtype=dtype)


class Endpoint:
    """An object that Rust calls by method name."""

    def call(self, method: str, settings: str, tensors: dict[str, Wire]) -> Any:
        given = {"tensors": {name: from_wire(wire) for name, wire in tensors.items()}} if tensors else {}
        result = getattr(self, method)(**json.loads(settings), **given)
        if isinstance(result, Endpoint):
            return result
        facts, outputs = result if isinstance(result, tuple) else (result, {})
        return json.dumps(facts), {name: to_wire(tensor) for name, tensor in outputs.items()}


def _request(description: dict[str, Any], tensors: dict[str, Tensor] | None) -> Request:
    files = {name: tensor.numpy().tobytes() for name, tensor in (tensors or {}).items()}
    pictures, video = ([files[f"{kind}.{at}"] for at in range(description[kind])] for kind in ("pictures", "video"))
    return Request(
        description["conversation"],
        description["plain_conversation"],
        pictures,
        video,
        description["fps"],
        description["patch_cap"],
    )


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

    def family(self, name: str, folder: str, dtype: str, **options: Any) -> "FamilyOracle":
        gc.collect()
        return FamilyOracle(FAMILIES[name](folder, Options(DTYPES[dtype], **options)))

    def model(self, folder: str, dtype: str, trust_remote_code: bool) -> "ModelOracle":
        gc.collect()
        return ModelOracle(folder, DTYPES[dtype], trust_remote_code)


class FamilyOracle(Endpoint):
    def __init__(self, family: Any) -> None:
        self._family = family

    def origin(self) -> Any:
        return self._family.origin

    def stage_names(self, request: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> list[str]:
        return CaseScript(self._family, _request(request, tensors)).stage_names()

    def session(
        self, request: dict[str, Any], dtype: str, extras: list[str], tensors: dict[str, Tensor] | None = None
    ) -> "Lockstep":
        return Lockstep(Session(CaseScript(self._family, _request(request, tensors)), DTYPES[dtype], extras))


class ModelOracle(Endpoint):
    """Any model, by its module paths."""

    def __init__(self, folder: str, dtype: torch.dtype, trust_remote_code: bool) -> None:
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

    def unknown_names(self, names: list[str]) -> list[str]:
        return [name.text for name in parse(names) if not name.cache and name.module not in self._oracle.modules]

    def lay_over(self, tensors: dict[str, Tensor]) -> None:
        loading.lay_over(self._oracle, tensors)

    def _script(self, shapes: dict[str, list[int]], tensors: dict[str, Tensor] | None) -> TraceScript:
        inputs = {name: tensor for name, tensor in (tensors or {}).items() if name not in shapes}
        return TraceScript(self._oracle, inputs, {name: tuple(shape) for name, shape in shapes.items()})

    def survey(self, shapes: dict[str, list[int]], tensors: dict[str, Tensor] | None = None) -> dict[str, Any]:
        unknown = {name: tensor for name, tensor in (tensors or {}).items() if name in shapes}
        return asdict(survey(self._script(shapes, tensors), torch.float32, unknown))

    def session(
        self,
        shapes: dict[str, list[int]],
        dtype: str,
        extras: list[str],
        module_dtypes: dict[str, str],
        cache_dtype: str | None,
        tensors: dict[str, Tensor],
    ) -> "Lockstep":
        modules = {pattern: DTYPES[name] for pattern, name in module_dtypes.items()}
        mixed = MixedPrecision(modules, DTYPES[cache_dtype] if cache_dtype else None)
        return Lockstep(Session(self._script(shapes, tensors), DTYPES[dtype], extras, mixed))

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

    def process(self, request: dict[str, Any], backend: str, tensors: dict[str, Tensor] | None = None) -> Any:
        return None, self._process(_request(request, tensors), backend if request["pictures"] else None)

    def capture(
        self, request: dict[str, Any], dtype: str, new_tokens: int, tensors: dict[str, Tensor] | None = None
    ) -> Any:
        captured = capture(self._oracle, self._process(_request(request, tensors)), DTYPES[dtype], new_tokens)
        return list(captured), captured


class Lockstep(Endpoint):
    def __init__(self, session: Session) -> None:
        self._session = session

    def advance(self) -> Any:
        offers = self._session.advance()
        if not offers:
            return None
        truth, baseline = offers["truth"], offers["baseline"]
        tensors = {name: offer.tensor for name, offer in offers.items()}
        if truth.masked_rows is not None:
            tensors = {name: tensor.masked_fill(truth.masked_rows[..., None], 0) for name, tensor in tensors.items()}
            tensors["masked_rows"] = truth.masked_rows
        dtype = next(name for name, dtype in DTYPES.items() if dtype == baseline.dtype)
        return {
            "stage": truth.tap.stage,
            "depends": truth.tap.depends,
            "span": self._session.span,
            "dtype": dtype,
            "longest_sum": baseline.longest_sum,
        }, tensors

    def supply(self, tensors: dict[str, Tensor]) -> None:
        self._session.supply(tensors["port"])

    def token(self, token: int) -> None:
        assert isinstance(self._session.script, CaseScript)
        self._session.script.tokens.append(token)

    def in_f32(self) -> Any:
        passes = {"truth": True, "baseline": False}
        return None, {
            name: replay(self._session, Change(), is_truth=is_truth, dtype=torch.float32)
            for name, is_truth in passes.items()
        }

    def inquire(self, tensors: dict[str, Tensor]) -> "Questions":
        return Questions(Inquiry(self._session, tensors["port"]))

    def close(self) -> None:
        self._session.close()


class Questions(Endpoint):
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry

    def outline(self) -> dict[str, Any]:
        scene = self._inquiry.scene
        attention = scene.functions.get("attention")
        return {
            "hypotheses": [{"name": h.name, "detail": h.detail} for h in self._inquiry.hypotheses],
            "dump_next": to_dump_next(scene),
            "heads": attention.args[1].shape[1] if attention else None,
        }

    def materials(self) -> Any:
        return None, materials(self._inquiry.scene)

    def parts(self, is_truth: bool) -> Any:
        return None, parts(self._inquiry.scene, is_truth)

    def evaluate(self, index: int) -> Any:
        result = self._inquiry.evaluate(index)
        return None, dict(zip(("truth", "baseline"), result, strict=True)) if result else {}
