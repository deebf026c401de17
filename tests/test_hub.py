"""Hub ids, against a stand-in hub on loopback."""

import http.server
import threading

import pytest

from helpers import assert_refused

ANSWERS = {"gated": (403, "GatedRepo"), "unknown": (404, "RepoNotFound"), "old": (404, "RevisionNotFound")}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, code = next((answer for name, answer in ANSWERS.items() if f"/org/{name}" in self.path), (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"),
    [("org/gated", "is gated"), ("org/unknown", "unknown to the hub"), ("org/old@v0", "no such revision")],
)
def test_a_refusal_says_which_it_is(parity, hub, model, words):
    assert_refused(parity("floor", "--model", model, env=hub), words)


def test_offline_a_cached_model_works_and_another_is_unreachable(parity, hub, checkpoint, tmp_path):
    offline, revision = hub | {"HF_HUB_OFFLINE": "1"}, "a" * 40
    checkpoint("llama", f"hub/models--org--cached/snapshots/{revision}")
    (tmp_path / "hub/models--org--cached/refs").mkdir()
    (tmp_path / "hub/models--org--cached/refs/main").write_text(revision)
    result = parity("run", "--model", "org/cached", "--case", "text_only", env=offline)
    assert (result.code, result.report["provenance"]["checkpoint"]["revision"]) == (0, revision)
    assert_refused(parity("floor", "--model", "org/other", env=offline), "unreachable")
    assert_refused(parity("floor", "--model", "./absent", env=offline), "neither a folder nor a hub id")
