"""A job from its folder to its trace, through mlx-lm's own loader, modules and cache."""

import importlib.metadata
import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes, load_model
from parity_child import InputError, RuntimeFailedError

DTYPES = {"f32": mx.float32, "bf16": mx.bfloat16, "f16": mx.float16}
# Every position's logits can be larger than the model.
LOGIT_ROWS = 32
_LAYER = re.compile(r"(.*?)\.([0-9]+)\.")


@dataclass(frozen=True)
class Job:
    # What mlx-lm loads: the checkpoint, or a folder that was converted from it.
    folder: str
    # What to cast the weights to. Without it they stay as they are stored.
    dtype: str | None
    # The names of the parameters in transformers' model.
    parameters: list[str]
    # A safetensors file with the prompt's `input_ids`.
    inputs: str
    new_tokens: int
    out: str
    result: str


def _cast(weight: Any, dtype: Any) -> Any:
    return weight.astype(dtype) if mx.issubdtype(weight.dtype, mx.floating) else weight


def _widening(config: dict[str, Any]) -> tuple[Any, Any]:
    """Some models fold factors into their weights as they load. In f32, that must not round to the stored type."""
    original, arguments = _get_classes(config)

    def sanitize(self: Any, weights: dict[str, Any]) -> dict[str, Any]:
        wide = {name: _cast(weight, mx.float32) for name, weight in weights.items()}
        return original.sanitize(self, wide) if hasattr(original, "sanitize") else wide

    return type(original.__name__, (original,), {"sanitize": sanitize}), arguments


def load(job: Job) -> Any:
    try:
        model, _ = load_model(Path(job.folder), get_model_classes=_widening if job.dtype == "f32" else _get_classes)
    except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError) as error:
        said = " ".join(str(error).split())[:300]
        raise InputError(f"it cannot load the model ({said}). Check that this version supports it.") from error
    if job.dtype:
        # As `mlx_lm.convert` casts.
        dtype, is_cast = DTYPES[job.dtype], getattr(model, "cast_predicate", lambda name: True)
        model.update(tree_map_with_path(lambda name, it: _cast(it, dtype) if is_cast(name) else it, model.parameters()))
    return model


def main_dtype(model: Any) -> str:
    sizes: Counter[Any] = Counter()
    for _, weight in tree_flatten(model.parameters()):
        sizes[weight.dtype] += weight.size
    return max(DTYPES, key=lambda name: sizes[DTYPES[name]])


def _stack_of(layers: int, parameters: list[str]) -> str:
    """The path of transformers' list of decoder layers. A tower's list may be as long."""
    members: dict[str, set[str]] = defaultdict(set)
    for found in filter(None, map(_LAYER.match, parameters)):
        members[found[1]].add(found[2])
    alike = [path for path, numbers in members.items() if len(numbers) == layers]
    # A checkpoint that transformers renames throughout gives no names, and its model then has the usual ones.
    return min(alike, key=lambda path: (bool(re.search("vis|audio|image", path)), path), default="model.layers")


def _watch(layer: Any, outputs: list[Any]) -> None:
    """MLX has no hooks, and Python looks `__call__` up on the class, so the layer gets a subclass."""
    original = type(layer)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original.__call__(self, *args, **kwargs)
        outputs.append(output[0] if isinstance(output, tuple | list) else output)
        return output

    object.__setattr__(layer, "__class__", type(original.__name__, (original,), {"__call__": call}))


class Watched:
    """A model whose calls give each layer's output too."""

    def __init__(self, model: Any, job: Job) -> None:
        stack, self._model = _stack_of(len(model.layers), job.parameters), model
        self._outputs: dict[str, list[Any]] = {f"{stack}.{at}": [] for at in range(len(model.layers))}
        for layer, calls in zip(model.layers, self._outputs.values(), strict=True):
            _watch(layer, calls)

    def __call__(self, ids: Any, cache: Any) -> dict[str, Any]:
        for calls in self._outputs.values():
            calls.clear()
        tensors = {"output.logits": self._model(ids, cache=cache)}
        for name, calls in self._outputs.items():
            tensors |= {f"{name}#{at}" if at else name: output for at, output in enumerate(calls)}
        return tensors


def versions() -> dict[str, str]:
    return {"mlx": importlib.metadata.version("mlx"), "mlx-lm": mlx_lm.__version__}


def _trace(model: Any, job: Job) -> dict[str, Any]:
    watched = Watched(model, job)
    trace: dict[str, Any] = {}
    given: Any = mx.load(job.inputs)
    ids, cache = given["input_ids"], make_prompt_cache(model)
    for step in range(job.new_tokens):
        tensors = watched(ids, cache)
        logits = tensors["output.logits"]
        tensors |= {"input.input_ids": ids, "output.logits": logits[:, -LOGIT_ROWS:]}
        mx.eval(tensors)
        trace |= {f"step.{step}.{name}" if step else name: tensor for name, tensor in tensors.items()}
        ids = logits[:, -1:].argmax(-1).astype(ids.dtype)
    return trace


def run(job: Job) -> None:
    model = load(job)
    try:
        trace = _trace(model, job)
    except Exception as error:
        raise RuntimeFailedError(f"the runtime failed, and said: {type(error).__name__}: {error}") from error
    mx.save_safetensors(job.out, trace)
    device = "GPU" if mx.default_device() == mx.gpu else "CPU"
    facts = {
        "versions": versions(),
        "changes": [
            f"It ran on the {device}, with the prompt in one piece. Each new token is the argmax of its logits."
        ],
        "dtype": main_dtype(model),
    }
    Path(job.result).write_text(json.dumps(facts), encoding="utf-8")
