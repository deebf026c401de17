"""Dump a port's tensors with `Recorder`, and judge them in a test with `check`."""

from ._check import check
from ._recorder import Recorder

__all__ = ["Recorder", "check"]
