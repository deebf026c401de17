"""Hub ids, against a stand-in hub on loopback."""

import hashlib
import http.server
import json
import threading

import pytest

from helpers import assert_passes, assert_refused, edit_json

ANSWERS = {"gated": (403, "GatedRepo"), "unknown": (404, "RepoNotFound"), "old": (404, "RevisionNotFound")}
COMMIT = "c" * 40
QUICK = ("--case", "text_only", "--max-new-tokens", 1)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the server's `folder` as org/model, and lists what was downloaded in `sent` beside it."""

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        folder = self.server.folder
        if "/org/model" not in self.path:
            status, code = next((answer for name, answer in ANSWERS.items() if f"/org/{name}" in self.path), (404, ""))
            return self.answer(status, X_Error_Code=code)
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return self.answer(200, json.dumps(listing).encode())
        if "/resolve/" not in self.path:
            return self.answer(200, json.dumps({"id": "org/model", "sha": COMMIT}).encode())
        name = self.path.rsplit("/", 1)[1]
        if self.command == "GET":
            (folder.parent / "sent" / name).touch()
        return self.answer(200, files[name], X_Repo_Commit=COMMIT, ETag=f'"{tags[name]}"')

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    (tmp_path / "sent").mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "published"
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


def test_a_family_is_refused_before_its_weights_are_fetched(parity, hub, checkpoint, tmp_path):
    edit_json(checkpoint("llama", "published") / "config.json", lambda config: config.update(model_type="mamba"))
    assert_refused(parity("run", "--model", "org/model", env=hub), "there are built-in ports for")
    sent = {path.name for path in (tmp_path / "sent").iterdir()}
    assert "config.json" in sent
    assert "model.safetensors" not in sent


def test_a_download_shows_progress_and_what_from_pretrained_keeps_of_it_is_enough(parity, hub, checkpoint, tmp_path):
    (checkpoint("llama", "published") / "trainer_state.json").write_text("{}")
    fetched = parity("run", "--model", "org/model", *QUICK, env=hub)
    assert_passes(fetched)
    assert "fetching the weights of org/model" in fetched.stderr
    assert "100%" in fetched.stderr

    # The cache still lists the file, as it does after `from_pretrained`, which never reads it.
    snapshot, offline = tmp_path / "hub/models--org--model/snapshots" / COMMIT, hub | {"HF_HUB_OFFLINE": "1"}
    (snapshot / "trainer_state.json").unlink()
    cached = parity("run", "--model", "org/model", *QUICK, env=offline)
    assert_passes(cached)
    assert "fetching" not in cached.stderr
    (snapshot / "model.safetensors").unlink()
    assert_refused(parity("run", "--model", "org/model", env=offline), "no whole weights in the cache")
