"""Asks a server with OpenAI's API. Only this process ever holds the key."""

import sys
from pathlib import Path

import msgspec
from parity_child import leaving_on_error

from .client import Client
from .connection import Connection
from .messages import Ask, Job, ListModels, TryRoutes


def main(job_file: str) -> None:
    job = msgspec.json.decode(Path(job_file).read_bytes(), type=Job)
    answer: object
    with leaving_on_error():
        client = Client(Connection(job.url, job.seconds, job.reply_bytes))
        match job.task:
            case ListModels(name, is_stated):
                answer = client.model(name, is_stated)
            case TryRoutes(model, prompts):
                answer = client.abilities(model, prompts)
            case Ask(abilities, questions, is_together):
                answer = client.answers(abilities, questions, is_together)
    sys.stdout.buffer.write(msgspec.json.encode(answer))
