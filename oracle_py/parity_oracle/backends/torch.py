"""Any torch module as the reference: `--reference FILE.py:FUNCTION`."""

import dataclasses
import functools
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..protocol.errors import InputError, MissingError
from .base import Backend, Function

MODULE_NAME = "parity_reference"


def _called(file: Path, function: str) -> object:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is no Python file. Give --reference as FILE.py:FUNCTION.")
    source = sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
    # As when Python runs a script, the files beside it can be imported.
    sys.path.insert(0, str(file.parent))
    spec.loader.exec_module(source)
    if not callable(make := getattr(source, function, None)):
        known = [name for name, value in vars(source).items() if getattr(value, "__module__", None) == MODULE_NAME]
        raise InputError(f"{file} has no function `{function}`. It defines: {', '.join(known) or 'none'}.")
    return make()


def _with_named_fields(forward: Function) -> Function:
    """A result with fields becomes a dict, so that a trace can name each."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if dataclasses.is_dataclass(output) and not isinstance(output, dict):
            return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
        return output._asdict() if hasattr(output, "_asdict") else output

    return call


def load_module(file: Path, function: str) -> Backend:
    """What the function returns, on the CPU and ready for inference."""
    try:
        made = _called(file, function)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise MissingError(
            f"{file} needs `{error.name}`. Install it, or name its environment with --python."
        ) from error
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}," if lines else str(file)
        raise InputError(f"{place} raised {type(error).__name__}: {error}. Mend it, and run again.") from error
    if not isinstance(made, nn.Module):
        raise InputError(f"`{function}` of {file} returns {type(made).__name__}. It must return a torch.nn.Module.")
    # The reference is the code that `torch.compile` was given.
    module: nn.Module = getattr(made, "_orig_mod", made)
    if any(isinstance(member, torch.jit.ScriptModule) for member in module.modules()):
        raise InputError(
            "the reference is TorchScript, which cannot run in another precision. Return its eager module."
        )
    if any(tensor.is_meta for tensor in module.state_dict().values() if isinstance(tensor, torch.Tensor)):
        raise InputError("the reference has weights on the meta device, with no values. Load them first.")
    is_training = any(member.training for member in module.modules())
    vars(module)["forward"] = _with_named_fields(module.forward)
    backend = Backend(module.cpu().eval())
    backend.notes += ["the reference was in training mode, and was put in eval mode"] if is_training else []
    return backend
