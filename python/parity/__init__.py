"""Dump a port's tensors with `Recorder`, judge them in a test with `check`, or `hunt` a live port."""

from parity_recorder import Recorder

from ._check import check
from ._hunt import hunt

__all__ = ["Recorder", "check", "hunt"]
