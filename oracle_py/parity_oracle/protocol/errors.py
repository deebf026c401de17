class InputError(Exception):
    """The user's files or arguments are at fault. The message names the cause and the remedy."""


class MissingError(Exception):
    """The environment lacks a package or a device. The message names it and the remedy."""
