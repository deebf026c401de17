"""For each family: its classes in transformers, and which module holds each stage."""

from . import llava, qwen, qwen3, smolvlm, text, youtu
from .base import Family

FAMILIES: dict[str, type[Family]] = {
    "qwen2_5_vl": qwen.Qwen25,
    "qwen2_vl": qwen.Qwen2,
    "qwen3_vl": qwen3.Qwen3VL,
    "youtu_vl": youtu.YoutuVL,
    "llava": llava.Llava,
    "smolvlm": smolvlm.SmolVLM,
    "qwen2": text.TextOnly,
    "qwen3": text.TextOnly,
    "llama": text.TextOnly,
    "youtu": text.TextOnly,
}
