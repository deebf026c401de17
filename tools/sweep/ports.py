"""Seeds a checkpoint, and records unmodified transformers running it: an honest port."""

import copy
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from parity_recorder import Recorder

from .architecture import Architecture
from .inputs import Inputs

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


def _seed_weights(model: Any) -> None:
    """Freshly built weights are so small that a block barely changes its input, and no fault would show."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    width = getattr(model.config.get_text_config(), "hidden_size", 48)
    for name, weight in model.state_dict(keep_vars=True).items():
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape)
        if name.endswith("running_var"):
            weight.data = 1 + 0.5 * torch.rand(weight.shape)
        elif id(weight) in tables:
            weight.data = 0.3 * noise
        elif weight.squeeze().ndim < 2 or name.endswith(("A_log", "bias")):
            weight.data = weight.data + 0.1 * noise
        else:
            is_stack = weight.ndim == 3 and "expert" in name
            weight.data = noise * (width if is_stack else weight[0].numel()) ** -0.5


def save_checkpoint(architecture: Architecture, folder: Path, seed: int) -> None:
    """Stored as most are published: in bf16, but for what transformers keeps in f32."""
    torch.manual_seed(seed)
    model_class = getattr(transformers, architecture.model_class)
    model = model_class(model_class.config_class(**copy.deepcopy(architecture.settings)))
    _seed_weights(model)
    draft = folder.with_name(f"{folder.name}-f32")
    model.save_pretrained(draft)
    model_class.from_pretrained(draft, dtype=torch.bfloat16).save_pretrained(folder)


def load_port(architecture: Architecture, folder: Path, dtype: str) -> Any:
    """With transformers' default kernels, which are not the oracle's."""
    options = {"attn_implementation": "eager"} if architecture.eager_only else {}
    return getattr(transformers, architecture.model_class).from_pretrained(folder, dtype=DTYPES[dtype], **options)


def _in_dtype(inputs: Inputs, model: Any) -> dict[str, Tensor]:
    return {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in inputs.items()}


@torch.no_grad()
def record(model: Any, inputs: Inputs, path: Path, steps: int = 2, modules: list[str] | None = None) -> None:
    """The prompt, and then cached steps on fixed tokens if the model can generate."""
    recorder = Recorder()
    carried: dict[str, Any] = {}

    def keep_encoded(encoder: nn.Module, args: Any, encoded: Any) -> None:
        carried["encoder_outputs"] = encoded

    with recorder.attach(model, modules):
        with ExitStack() as hooks:
            if "decoder_input_ids" in inputs:
                hooks.enter_context(model.get_encoder().register_forward_hook(keep_encoded))
            output = model(**_in_dtype(inputs, model))
        token_argument = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        arguments = inspect.signature(model.forward).parameters
        # Where `generate` runs the tower itself, `forward` wants a picture at every call.
        goes_on = model.can_generate() and "pixel_values" not in inspect.signature(model.generate).parameters
        for step in range(steps if goes_on else 0):
            name = next((name for name in CACHE_ARGUMENTS if name in arguments and name in output), None)
            if name is None:
                break  # Only `generate` can go on from a model that does not return its cache.
            ids = torch.full((len(inputs[token_argument]), 1), 30 + 7 * step)
            output = model(**carried, **{token_argument: ids, name: output[name]})
    recorder.save(path)


@torch.no_grad()
def record_generation(model: Any, inputs: Inputs, path: Path, new_tokens: int = 3) -> None:
    recorder = Recorder()
    prompt = {name: value for name, value in _in_dtype(inputs, model).items() if name != "decoder_input_ids"}
    with recorder.attach(model):
        model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False)
    recorder.save(path)
