"""Requests to the given URL and to no other: `http.client` follows no redirect and reads no proxy's variable."""

import http.client
import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from parity_child import InputError, RuntimeFailedError

KEY_VARIABLES = ("PARITY_API_KEY", "OPENAI_API_KEY")
# The pause before each new try, unless the server asks for a longer one.
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
LONGEST_PAUSE = 30.0
QUOTED_CHARACTERS = 300


class RefusedError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405, 501)

    @property
    def is_of_the_request(self) -> bool:
        """Whether a plainer request may be taken."""
        return self.status < 500 and self.status not in (408, 429)


class MalformedError(Exception):
    """The message completes "its reply ...", and holds none of the server's own text."""


def _key() -> tuple[str, str]:
    name = next((name for name in KEY_VARIABLES if os.environ.get(name, "").strip()), KEY_VARIABLES[0])
    key = os.environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} has a character that no key has, such as a line break. Set it again.")
    return name, key


def _asked_pause(header: str | None) -> float:
    with suppress(ValueError):
        return min(LONGEST_PAUSE, max(0.0, float(header or 0)))
    return 0.0


class Connection:
    def __init__(self, url: str, seconds: float, reply_bytes: int) -> None:
        self.url, self._seconds, self._reply_bytes = url.rstrip("/"), seconds, reply_bytes
        self._variable, self._key = _key()

    def allow_for_a_queue(self) -> None:
        """Requests that are sent together share the server."""
        self._seconds *= 3

    def cleaned(self, text: str) -> str:
        """The server's text, fit to be shown: a server may repeat the key, and may send a terminal's codes."""
        for form in (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")) if self._key else ():
            text = text.replace(form, "[key]")
        shown = " ".join(text[:QUOTED_CHARACTERS].split())
        return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in shown)

    def malformed(self, route: str, problem: object) -> RuntimeFailedError:
        return RuntimeFailedError(f"the reply of {self.url}/{route} {problem}, so it proves nothing. Mend the server.")

    def _complaint(self, body: bytes) -> str:
        said: Any = body.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for name in ("error", "message", "detail"):
            said = said.get(name) or said if isinstance(said, dict) else said
        text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
        # Some servers show a key's first and last characters.
        ends = [self._key[:8], self._key[-4:]] if len(self._key) >= 12 else []
        return self.cleaned(" ".join("[key]" if any(end in word for end in ends) else word for word in text.split()))

    def _exchange(self, route: str, body: bytes | None) -> tuple[http.client.HTTPResponse, bytes]:
        parts = urlsplit(f"{self.url}/{route}")
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection, is_late = kind(parts.netloc, timeout=self._seconds), threading.Event()
        headers = {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "parity"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        connection.connect()
        line = connection.sock

        def hang_up() -> None:
            is_late.set()
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        # A socket's own timeout starts anew with every byte.
        alarm = threading.Timer(self._seconds, hang_up)
        alarm.start()
        try:
            connection.request("GET" if body is None else "POST", parts.path, body, headers)
            response = connection.getresponse()
            return response, response.read(self._reply_bytes + 1)
        finally:
            alarm.cancel()
            connection.close()
            if is_late.is_set():
                raise TimeoutError

    def _once(self, route: str, body: bytes | None) -> tuple[http.client.HTTPResponse, bytes]:
        try:
            response, content = self._exchange(route, body)
        except TimeoutError:
            raise RuntimeFailedError(
                f"{self.url}/{route} timed out: it gave no whole reply in {self._seconds:g} s. "
                "If the server is only slow, raise --request-seconds."
            ) from None
        except http.client.InvalidURL:
            raise InputError("--url is not a valid address. Give one like http://127.0.0.1:8080/v1.") from None
        except http.client.HTTPException as error:
            raise self.malformed(route, f"is cut off or is not HTTP ({type(error).__name__})") from None
        except (OSError, UnicodeError) as error:
            raise RuntimeFailedError(
                f"cannot reach {self.url}/{route} ({error}). Check --url, and that the server is running."
            ) from None
        if len(content) > self._reply_bytes:
            raise self.malformed(route, f"is over the limit of {self._reply_bytes >> 20} MiB")
        if response.length:
            raise self.malformed(route, f"is cut off, {response.length} bytes short of its stated length")
        return response, content

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        for pause in (*PAUSES, None):
            response, content = self._once(route, None if body is None else json.dumps(body).encode())
            status = response.status
            if pause is None or not (status in (408, 429) or (status >= 500 and status != 501)):
                break
            time.sleep(max(pause, _asked_pause(response.getheader("Retry-After"))))
        if status in (401, 403):
            # What it says of a key is not shown, in whatever form it may hold that key.
            remedy = f"Check the key in {self._variable}" if self._key else f"Set {' or '.join(KEY_VARIABLES)}"
            raise InputError(f"{self.url} refuses access (HTTP {status}). {remedy}.")
        if 300 <= status < 400:
            raise InputError(
                f"{self.url}/{route} answers with a redirect (HTTP {status}), and parity contacts only the given URL. "
                "Give the server's own address as --url."
            )
        if status != 200:
            tries = f" {len(PAUSES) + 1} times" if pause is None else ""
            raise RefusedError(status, f'/{route} answers HTTP {status}{tries}: "{self._complaint(content)}"')
        try:
            return json.loads(content.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise MalformedError("is malformed: it is not JSON, or it is cut off") from None
