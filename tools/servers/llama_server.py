"""Starts llama.cpp's own server on loopback."""

import http.client
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import transformers
from safetensors.torch import load_file, save_file

STARTING_SECONDS = 300


def speak_only_text(folder: Path) -> Path:
    """llama-server answers HTTP 500 where a model writes bytes that are no UTF-8, as a seeded one does."""
    tokenizer, weights = transformers.AutoTokenizer.from_pretrained(folder), load_file(folder / "model.safetensors")
    head = weights["lm_head.weight"] = weights["lm_head.weight"].clone()
    head[[token for token in range(len(head)) if "\ufffd" in tokenizer.decode([token])]] /= 16
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def llama_server(build: Path, file: Path, *flags: str) -> Iterator[str]:
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [build / "bin/llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-t", 1, "-c", 4096, *flags]
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + STARTING_SECONDS
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start: {words}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
