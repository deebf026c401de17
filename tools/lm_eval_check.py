"""Runs a small local task through lm-evaluation-harness's own client, against `parity serve` on loopback.

Each answer must be what transformers generates for that question, cut at the task's stop strings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parent.parent
PARITY = ROOT / "target/release/parity"
# Its packages would move those that the lock file pins, so it has an environment of its own.
CLIENT = "lm-eval[api]==0.4.13"
ENVIRONMENT = ROOT / "target/lm-eval"

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
STOP = [".", "\n"]
NEW_TOKENS = 16


def install_client() -> None:
    uv, env = Path(sys.executable).with_name("uv"), os.environ | {"UV_SYSTEM_CERTS": "1"}
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, ENVIRONMENT], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", ENVIRONMENT / "bin/python", CLIENT], env=env, check=True)


def write_task(folder: Path) -> None:
    rows = [{"question": f"What is the capital of {country}?", "city": city} for country, city in CAPITALS.items()]
    (folder / "capitals.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    last_word = [{"function": "regex", "regex_pattern": r"(\w+)\W*$"}, {"function": "take_first"}]
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "city",
        "generation_kwargs": {"until": STOP, "max_gen_toks": NEW_TOKENS, "do_sample": False},
        "filter_list": [{"name": "last-word", "filter": last_word}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    # JSON is YAML too.
    (folder / "capitals.yaml").write_text(json.dumps(task))


@contextmanager
def serving(model: str) -> Iterator[str]:
    flags = ["--model", model, "--unqualified", "--port", "0", "--slots", "2", "--context", "128"]
    with subprocess.Popen([PARITY, "serve", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (line := server.stdout.readline()):
                sys.exit("The server did not start.")
            yield line.split()[-1]
        finally:
            server.terminate()


def evaluate(url: str, folder: Path) -> dict[str, str]:
    """The server's answer to each question."""
    client = ["--model", "local-chat-completions", "--apply_chat_template", "--model_args"]
    client += [f"model=any,base_url={url}/v1/chat/completions,num_concurrent=2,max_retries=1"]
    task = ["--tasks", "capitals", "--include_path", str(folder), "--log_samples", "--output_path", str(folder / "out")]
    # Offline, so that it reaches nothing but the server.
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder), "PYTHONPATH": ""}
    subprocess.run([ENVIRONMENT / "bin/lm_eval", *client, *task], cwd=folder, env=env, check=True)
    (samples,) = (folder / "out").rglob("samples_capitals_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    return {row["doc"]["question"]: row["resps"][0][0] for row in rows}


def expected_answers(name: str, questions: list[str]) -> Iterator[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question in questions:
        turn = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, repetition_penalty=1.0)
        text = tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        yield min((text.partition(stop)[0] for stop in STOP), key=len)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev lm-eval", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a text model")
    model = parser.parse_args().model
    install_client()
    with tempfile.TemporaryDirectory() as folder, serving(model) as url:
        write_task(Path(folder))
        answers = evaluate(url, Path(folder))
    pairs = list(zip(answers.values(), expected_answers(model, list(answers)), strict=True))
    for served, expected in pairs:
        print(f"served {served!r}; transformers gives {expected!r}")
    agreeing = sum(served == expected for served, expected in pairs)
    print(f"{agreeing} of {len(CAPITALS)} answers are those of transformers.")
    sys.exit(agreeing != len(CAPITALS))


if __name__ == "__main__":
    main()
