"""What can go wrong, sorted by who has to act."""


class InputError(Exception):
    """The module or its inputs are bad. The message names the cause and the remedy."""


class BrokenError(Exception):
    """The machine lacks a compiler, a library or a device."""


class CannotRunError(Exception):
    """One side cannot compute an operation or a group. What does not depend on it can still be judged."""
