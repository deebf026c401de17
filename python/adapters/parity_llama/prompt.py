"""The text that llama.cpp tokenizes: the request, through the chat template that the file carries."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from parity_child import InputError
from parity_child.job import Job

# Where mtmd puts a picture. llama.cpp gives it to the template as part of the text.
MARKER = "<__media__>"


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _render(template: str, messages: list[dict[str, str]], facts: dict[str, Any]) -> str:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals |= {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
    tokens = {name: facts[name] for name in ("bos_token", "eos_token")}
    # This tag only marks text for training.
    template = re.sub(
        r"(?<={%)(-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )
    try:
        return environment.from_string(template).render(messages=messages, add_generation_prompt=True, **tokens)
    except (jinja2.TemplateError, TypeError) as error:
        raise InputError(f"the chat template cannot be rendered ({error}). Convert the model again.") from error


def prompt_for(job: Job, facts: dict[str, Any], changes: list[str]) -> str:
    messages = [
        {"role": message["role"], "content": "".join(part.get("text", MARKER) for part in message["content"])}
        for message in job.request["conversation"]
    ]
    template, own = facts["chat_template"], Path(job.checkpoint, "chat_template.jinja")
    if not template and own.exists():
        template = own.read_text(encoding="utf-8")
        changes.append("The file has no chat template, so the checkpoint's was used.")
    return _render(template, messages, facts) if template else "\n".join(message["content"] for message in messages)
