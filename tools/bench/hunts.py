"""A hunt's own work on a twin, against one forward pass over the same inputs."""

from collections.abc import Iterator
from pathlib import Path

from .measure import PARITY, Row, at_most, command, judged

INPUTS = 200
# It is the reference itself, and notes how long each call takes.
PORT = """\
import time, torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(
    {model!r}, dtype=torch.float32, attn_implementation="eager"
)
log = open({log!r}, "a", buffering=1)


@torch.no_grad()
def step(inputs, state):
    given = {{name: torch.from_numpy(array) for name, array in inputs.items()}}
    start = time.perf_counter()
    output = model(**given, past_key_values=state)
    print(time.perf_counter() - start, file=log)
    return {{"output.logits": output.logits}}, output.past_key_values
"""


def rows(folder: Path) -> Iterator[Row]:
    model, port, log = folder / "twin", folder / "port.py", folder / "seconds"
    command(PARITY, "twin", "--architecture", "qwen3", "--out", model)
    port.write_text(PORT.format(model=str(model), log=str(log)), encoding="utf-8")
    words = ("--model", model, "--port", "python", "--artifact", port, "--max-inputs", INPUTS, "--threads", 1)
    hunt = judged("hunt", *words).report["hunt"]
    # The hunt's clock starts after its first input, which runs twice, and stops before that runs for the report.
    forward = sum(map(float, log.read_text(encoding="utf-8").split()[6:-3]))
    own = hunt["seconds"] - forward
    what = f"a hunt's own work for each of {INPUTS} inputs, on a twin of Qwen3"
    yield at_most(
        what, f"{1e3 * own / INPUTS:.0f} ms", f"a forward pass, {1e3 * forward / INPUTS:.0f} ms", own / forward, 5
    )
