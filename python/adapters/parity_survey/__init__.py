"""Makes twins and converts them, one request after another, so that torch is imported once for a whole survey.

`src/commands/survey/server.rs` has the other side. What the tools print goes to stderr.
"""

import json
import os
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import parity_twin
from parity_child import InputError, RuntimeFailedError, needing
from parity_convert import UnsupportedError, converter_for

_REPLY = "parity-reply "
_LONGEST_MESSAGE = 400


def _architectures(request: dict[str, Any]) -> list[dict[str, str]]:
    with needing("torch transformers"):
        from parity_twin.architectures import architectures
    return [{"model_type": name, **found._asdict()} for name, found in sorted(architectures().items())]


def _known(request: dict[str, Any]) -> dict[str, Any]:
    converter = converter_for(request["port"])
    known = [each for each in request["among"] if converter.knows(each["model_type"], each["model_class"])]
    return {"converter": converter.version(), "architectures": known}


def _twin(request: dict[str, Any]) -> None:
    # A converter that folds a factor into 16-bit weights rounds them again, which f32 would show as a fault.
    parity_twin.make(request, dtype="float32", torch_dtype="float32")


def _convert(request: dict[str, Any]) -> str:
    return str(converter_for(request["port"]).convert(Path(request["model"]), Path(request["out"])))


_ANSWERS = {"architectures": _architectures, "known": _known, "twin": _twin, "convert": _convert}


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"done": _ANSWERS[request["ask"]](request)}
    except UnsupportedError as error:
        return {"unsupported": str(error)}
    except RuntimeFailedError as error:
        return {"broken": str(error)}
    except InputError as error:
        return {"refused": " ".join(str(error).split())}
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_MESSAGE]
        return {"refused": f"{said} ({Path(place.filename).name}:{place.lineno})"}


def _listen(descriptor: int, requests: "queue.Queue[str]") -> None:
    """The end of stdin is the end of the parent, and whatever is running must not outlive that."""
    with open(descriptor, encoding="utf-8") as lines:
        for line in lines:
            requests.put(line)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve() -> None:
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=(os.dup(0), requests), daemon=True).start()
    # A tool that asks a question gets no answer.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open(os.dup(1), "w", encoding="utf-8") as replies:
        os.dup2(2, 1)
        while True:
            reply = _answer(json.loads(requests.get()))
            sys.stdout.flush()
            print(_REPLY + json.dumps(reply), file=replies, flush=True)
