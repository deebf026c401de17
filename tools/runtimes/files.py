"""Trials of `parity weights` on all that the real converters and quantisers write, from twins."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import forked

from .converters import to_gguf, twin
from .damage import DAMAGE, is_named
from .install import python_of
from .quantisers import FORMATS, quantise
from .to_gguf import rewrite

ARCHITECTURES = """afmoe apertus arcee bert bloom cohere cohere2 dbrx deepseek_v2 deepseek_v3 distilbert dots1 ernie4_5
ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba gemma gemma2 gemma3_text gemma3n_text gemma4_text glm4 glm4_moe gpt2
gpt_bigcode gpt_oss granite granitemoe granitemoehybrid granitemoeshared jamba lfm2 lfm2_moe llama llama4_text mamba
mamba2 minimax_m2 ministral3 mistral mixtral modernbert nemotron nemotron_h olmo olmo2 olmo3 olmoe phi phi3 qwen2
qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2 xlm-roberta"""
_IN_MLX = ("qwen3_moe", "mixtral", "qwen3_next", "deepseek_v3", "mamba2", "granitemoe", "gemma3_text", "gpt2")
QUANTISED = [(format, "llama") for format in FORMATS] + [("mlx-4", model_type) for model_type in _IN_MLX]
QUANTISED += [("genai-int4", "phi3"), ("genai-int4", "qwen3"), ("compressed-W4A16", "phi3")]


def _judged(model: Path, file: Path, out: Path) -> forked.Result:
    result = forked.run("weights", "--model", model, file, "--keep-going", "--out", out / "report")
    print(f"{out.name}: {result.report['verdict'] if result.code < 2 else result}", flush=True)
    return result


def _converted(model_type: str, flags: tuple[str, ...], out: Path) -> bool:
    model = twin(model_type, out / "model")
    return _judged(model, to_gguf(model, out / "file.gguf", *flags), out).code == 0


def _damaged(name: str, out: Path) -> bool:
    damage = DAMAGE[name]
    model = twin(damage.model_type, out / "model", **damage.config)
    honest = to_gguf(model, out / "honest.gguf")
    file = rewrite(honest, out / "damaged.gguf", "F16", damage.edit, damage.settings)
    return _judged(model, honest, out / "honest").code == 0 and is_named(damage, _judged(model, file, out).report)


def _quantised(format: str, model_type: str, out: Path) -> bool:
    model = twin(model_type, out / "model")
    quantise(python_of("quantisers"), [(format, model, out / "folder")])
    return _judged(model, out / "folder", out).code == 0


def file_trials() -> Iterator[tuple[str, Callable[[Path], bool]]]:
    """Each takes a new folder, and says whether parity was right."""
    for model_type in ARCHITECTURES.split():
        yield f"GGUF of {model_type}", partial(_converted, model_type, ("--outtype=q8_0",))
    yield "GGUF with fused qkv", partial(_converted, "llama", ("--fuse-qkv",))
    for name in DAMAGE:
        yield f"damaged: {name}", partial(_damaged, name)
    for format, model_type in QUANTISED:
        yield f"{format} of {model_type}", partial(_quantised, format, model_type)
