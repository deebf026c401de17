"""Keeps a port loaded, and runs one forward call after another on it. It needs only numpy.

A supervisor speaks with parity, and the port lives in a fork of it. So a port that crashes or hangs is an answer
like any other, and a new one starts without importing its libraries again.
"""

import os

from .supervisor import Supervisor


def main(job_path: str) -> None:
    # Whatever the port prints or reads must stay off parity's pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    Supervisor(job_path).serve(requests, replies)
