"""For each family: its classes in transformers, and which module holds each stage."""

from . import llava, qwen, smolvlm, text, youtu
from .base import Family

FAMILIES: dict[str, type[Family]] = {
    "qwen2_5_vl": qwen.Qwen25,
    "qwen2_vl": qwen.Qwen2,
    "youtu_vl": youtu.YoutuVL,
    "llava": llava.Llava,
    "smolvlm": smolvlm.SmolVLM,
    "qwen2": text.TextOnly,
    "llama": text.TextOnly,
    "youtu": text.TextOnly,
}
