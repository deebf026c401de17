"""Dump a port's tensors with `Recorder`, and judge them in a test with `check`."""

from parity_recorder import Recorder

from ._check import check

__all__ = ["Recorder", "check"]
