"""Tiny seeded checkpoints of many architectures, and honest ports of them.

`ARCHITECTURES` is the table. `save_checkpoint`, `load_port` and `record` make a trace of one entry.
"""

from .architecture import Architecture, Kind
from .ports import DTYPES, load_port, record, record_generation, save_checkpoint
from .table import ARCHITECTURES

__all__ = [
    "ARCHITECTURES",
    "DTYPES",
    "Architecture",
    "Kind",
    "load_port",
    "record",
    "record_generation",
    "save_checkpoint",
]
