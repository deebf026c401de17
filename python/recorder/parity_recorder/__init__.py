"""Records a port's tensors as a trace, for parity to judge."""

from ._recorder import Recorder

__all__ = ["Recorder"]
