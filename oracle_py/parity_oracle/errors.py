class InputError(Exception):
    """The user's files or arguments are at fault. The message names the cause and the remedy."""
