"""Writes a twin's folder."""

import copy
import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from parity_child import InputError, RuntimeFailedError, needing

from .architectures import config_of
from .config import differences, load, shrink
from .published import STORED_AS_BODY, STORED_AS_BUILT
from .sizes import Settings
from .tokenizer import write_tokenizer
from .weights import seed_weights

# What a twin says of itself.
RECORD, SCHEMA = "twin.json", 1
# Four gigabytes while they are drawn.
MOST_WEIGHTS = 10**9
_DTYPES = ("float32", "float16", "bfloat16")


def _model_class(config: Any) -> Any:
    known = [name for name in config.architectures or () if hasattr(transformers, name)]
    if known:
        return getattr(transformers, known[0])
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]


def _build(written: Settings, seed: int) -> Any:
    config = load(written)
    with torch.device("meta"):
        outline = _model_class(config)(copy.deepcopy(config))
    if (count := outline.num_parameters()) > MOST_WEIGHTS:
        name, largest = max(outline.named_parameters(), key=lambda named: named[1].numel())
        raise InputError(
            f"its twin would have {count:,} weights, and the limit is {MOST_WEIGHTS:,}. "
            f"The largest, {name}, is {list(largest.shape)}. Make that size smaller in a copy of config.json."
        )
    torch.manual_seed(seed)
    # A part whose own config states a dtype is built in that one.
    model = _model_class(config)(config).float().eval()
    seed_weights(model)
    return model


@torch.no_grad()
def _try_text(model: Any) -> None:
    """Sizes that do not fit each other may show only in a forward pass."""
    config = model.config
    takes_text = model.main_input_name == "input_ids" and (model.can_generate() or not config.sub_configs)
    if takes_text and not config.is_encoder_decoder and not model(torch.arange(4, 8)[None])[0].isfinite().all():
        raise ValueError("its output is not finite")


def _save(model: Any, written: Settings, out: Path, *, as_body: bool) -> None:
    """In the published dtype, but for what transformers keeps in f32."""
    stated = written.get("dtype") or written.get("torch_dtype")
    dtype = getattr(torch, stated) if stated in _DTYPES else torch.float32
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight.is_floating_point() and not any(part in name for part in model._keep_in_fp32_modules_strict or ()):
            weight.data = weight.data.to(dtype)
    stored = model.base_model if as_body else model
    stored.save_pretrained(out, save_original_format=written["model_type"] not in STORED_AS_BUILT)


@contextmanager
def _refusing_what_fails() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    try:
        with needing("the package that it names"):
            yield
    except (InputError, RuntimeFailedError, OSError):
        raise
    except Exception as error:
        raise InputError(
            f"transformers cannot run it at a smaller size ({type(error).__name__}: {error}). "
            "Check config.json, or make its sizes smaller in a copy, which parity will then keep."
        ) from error


def _write(published: Settings, out: Path, record: Settings) -> None:
    with _refusing_what_fails():
        written = shrink(published, record["width"])
        model = _build(written, record["seed"])
        _try_text(model)
    _save(model, written, out, as_body=record["of"] in STORED_AS_BODY)
    (out / "config.json").write_text(json.dumps(written, indent=2) + "\n", encoding="utf-8")
    record = {"schema": SCHEMA, **record, "weights": model.num_parameters()}
    record["changes"] = list(differences(published, written))
    (out / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def twin_of_model(folder: Path, label: str, out: Path, *, width: int, seed: int = 0, **settings: Any) -> None:
    """`folder` has the model's settings, as plain UTF-8, and nothing else."""
    published = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    _write(published | settings, out, {"of": label, "width": width, "seed": seed})
    for file in folder.iterdir():
        if file.name != "config.json":
            shutil.copyfile(file, out / file.name)


def twin_of_architecture(model_type: str, out: Path, *, width: int, seed: int = 0, **settings: Any) -> None:
    """`settings` go over the config's own, before it is made smaller."""
    with _refusing_what_fails():
        published = config_of(model_type) | settings
    _write(published, out, {"of": model_type, "width": width, "seed": seed})
    write_tokenizer(out)
