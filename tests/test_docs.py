"""The examples of the README and the docs, read from the pages and run on tiny models."""

import itertools
import re
import shlex
import shutil
import tomllib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import parity as package
import tracing
from helpers import ROOT, assert_passes, assert_refused

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def block(page, language, words):
    return next(found for found in blocks(page, language) if words in found)


def commands(page):
    lines = re.findall(r"^    (?:\./dev )?parity (.*)", PAGES[page].replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def flags_known_to(parity, command):
    return set(re.findall(r"--[\w-]+", parity(*command, "--help").stdout))


def test_every_command_on_every_page_exists_with_its_flags(parity):
    shown = {}
    for page, text in PAGES.items():
        for words in commands(page) + [line.split() for line in re.findall(r"`parity ([a-z][^`]*)`", text)]:
            command = tuple(words[: 2 if words[0] == "golden" else 1])
            shown.setdefault(command, set()).update(re.findall(r"(?<!\S)--[a-z][\w-]*", " ".join(words)))
    assert len(shown) > 10
    unknown = {command: (flags | {"--help"}) - flags_known_to(parity, command) for command, flags in shown.items()}
    assert {command: flags for command, flags in unknown.items() if flags} == {}


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            path = (ROOT / page).parent / file if file else ROOT / page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append((page, file, anchor))
    assert broken == []


def follow(parity, page, stand_ins, after=lambda words: None):
    """Runs, in order, each of the page's commands whose every file or model has a stand-in."""
    ran = []
    for words in commands(page):
        values = [word for word in words[1:] if not word.startswith("--") and " " not in word]
        if values and all(value in stand_ins for value in values):
            result = parity(*(stand_ins.get(word) or word for word in words))
            assert result.code == 0, (words, result)
            ran.append(words[0])
            after(words)
    return ran


def test_the_readmes_recorder_writes_a_trace_that_its_command_passes(parity, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tracing.load(tiny("llama")).requires_grad_(False)
    hidden = model.model.embed_tokens(tracing.IDS)
    positions = model.model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
    names = {
        "ids": tracing.IDS,
        "hidden": hidden,
        "blocks": [lambda x, layer=layer: layer(x, position_embeddings=positions) for layer in model.model.layers],
        "norm": model.model.norm,
        "head": model.lm_head,
    }
    for page in ("README.md", "docs/python.md"):
        (tmp_path / "trace.safetensors").unlink(missing_ok=True)
        exec(block(page, "python", "Recorder("), dict(names))
        assert follow(parity, "README.md", {"MODEL": tiny("llama"), "trace.safetensors": None}) == ["run"]


def test_the_check_in_a_test_passes(tiny):
    model = tracing.load(tiny("llama"), torch.bfloat16).requires_grad_(False)
    names = {"parity": package, "torch": torch, "ids": tracing.IDS}
    names["my_block"] = lambda ids: model(ids, output_hidden_states=True).hidden_states[1]
    exec(re.sub(r'"[\w-]+/[\w.-]+"', repr(str(tiny("llama"))), block("docs/python.md", "python", "def test_")), names)
    (test,) = (function for name, function in names.items() if name.startswith("test_"))
    test()


def test_the_worked_example_finds_the_stage_and_the_cause_that_the_page_shows(seeded):
    page, model = "docs/your-port.md", seeded("gpt2", vocab_size=16000, hidden_size=32, num_hidden_layers=4)
    with pytest.raises(AssertionError) as raised:
        exec(block(page, "python", "# the bug").replace("openai-community/gpt2", str(model)), {})
    stage, cause = re.match(r"FAIL  (\S+) .*(`mlp\.act`.*?)\.", block(page, "text", "FAIL")).groups()
    assert re.search(rf"FAIL  {re.escape(stage)} .*{re.escape(cause)}", str(raised.value)), raised.value


def test_the_commands_for_your_own_port(parity, stored):
    def port_answers(words):
        """transformers stands in for the port, on the inputs that parity captured."""
        if words[0] != "capture":
            return
        model, is_suite = tracing.load(stored / "model"), "--suite" in words
        shutil.rmtree(stored / "mine", ignore_errors=True)
        (stored / "mine").mkdir()
        for path in (stored / "suite").iterdir() if is_suite else [stored / "reference.safetensors"]:
            calls = {}
            for name, array in load_file(path).items():
                step, is_input, argument = name.partition("input.")
                if is_input:
                    calls.setdefault(int(step.split(".")[1]) if step else 0, {})[argument] = torch.from_numpy(array)
            calls = [calls[step] for step in sorted(calls)]
            for earlier, call in itertools.pairwise(calls):
                if "attention_mask" in earlier:
                    call.setdefault(
                        "attention_mask", torch.nn.functional.pad(earlier["attention_mask"], (0, 1), value=1)
                    )
            recorder = tracing.record_calls(model, calls)
            recorder.save(stored / "mine" / path.name if is_suite else stored / "dump.safetensors")

    names = ["Hello", "reference.safetensors", "dump.safetensors", "suite", "mine/"]
    ran = follow(parity, "docs/your-port.md", {"MODEL": "model"} | dict.fromkeys(names), port_answers)
    assert ran[:4] == ["capture", "run", "capture", "run"]

    np.savez(stored / "reference.npz", x=np.ones(3))
    (stored / "arrays").mkdir()
    np.save(stored / "arrays/x.npy", np.ones(3))
    assert follow(parity, "docs/your-port.md", {"reference.npz": None, "mine/": "arrays"}) == ["compare"]


def test_the_commands_for_goldens_and_reports(parity, stored, own_cache):
    def call(*words):
        return parity(*words, env=own_cache | {"BROWSER": "true"})

    stand_ins = {"DIR": "model", "goldens": "new-goldens", "record": None, "check": None}
    assert follow(call, "docs/gate.md", stand_ins) == ["golden", "run", "golden"]

    assert_passes(call("run", "--model", "model", "--golden", "--golden-dir", "new-goldens", "--out", "reports/a"))
    stand_ins = {"DIR": "reports/a", "vision.layer.7": "text.layer.1", "reports": None}
    assert follow(call, "docs/reports.md", stand_ins) == ["report"] * 3


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml")])
def test_every_gate_file_and_map_is_read(parity, stored, page):
    for text in blocks(page, "toml"):
        tables = tomllib.loads(text)
        (stored / "shown.toml").write_text(text)
        if "run" in tables:
            # The whole file is checked before it is cut into parts.
            assert_refused(parity("gate", "--config", "shown.toml", "--partition", "1/999"), "would check nothing")
        elif tables.keys() & {"rename", "dtype"}:
            # The map is read before the model is looked for.
            np.savez(stored / "x.npz", x=np.full(3, 0.1), ids=np.arange(3))
            assert_refused(parity("run", "--model", "./absent", "--trace", "x.npz", "--map", "shown.toml"), "./absent")
