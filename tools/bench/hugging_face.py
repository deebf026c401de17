"""Times Hugging Face's own model, untouched by parity. Usage: MODEL DTYPE PICTURE PROMPT STEPS THREADS."""

import json
import sys
import time
import timeit
from typing import Any

import PIL.Image
import torch
import transformers


def inputs_for(processor: Any, prompt: str, picture: str | None) -> Any:
    content: list[dict[str, Any]] = [{"type": "image", "image": PIL.Image.open(picture)}] if picture else []
    turn = {"role": "user", "content": [*content, {"type": "text", "text": prompt}]}
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([turn], **options)


def time_decoding(model: Any, inputs: Any, steps: int) -> float:
    output = model(**inputs, logits_to_keep=1)
    start = time.perf_counter()
    for _ in range(steps):
        output = model(input_ids=output.logits.argmax(-1), cache=output.cache)
    return steps / (time.perf_counter() - start)


def time_prompt(model: Any, inputs: Any) -> dict[str, float]:
    decoder_starts: list[float] = []
    with model.get_decoder().register_forward_pre_hook(lambda *_: decoder_starts.append(time.perf_counter())):
        start = time.perf_counter()
        model(**inputs, logits_to_keep=1)
        return {"tower": decoder_starts[0] - start, "prefill": time.perf_counter() - decoder_starts[0]}


def time_bare_read(model: Any) -> float:
    """How often a second the CPU can read as many bytes as a decode step does. It reads one row of the embeddings."""
    parts = (model.get_decoder().layers, model.get_output_embeddings())
    block = torch.ones(sum(weight.nbytes for part in parts for weight in part.parameters()) // 4)
    return 1 / min(timeit.repeat(block.sum, number=1, repeat=5))


@torch.no_grad()
def main(name: str, dtype: str, picture: str, prompt: str, steps: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    compute = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=compute, attn_implementation="eager")
    processor = transformers.AutoProcessor.from_pretrained(name)
    # Mapped weights are read in before the clock starts.
    for weight in model.parameters():
        weight.sum()
    rates = [time_decoding(model, inputs_for(processor, prompt, None), int(steps)) for _ in range(3)]
    results: dict[str, Any] = {"tokens_per_second": max(rates)}
    if dtype == "bf16":
        results["bare_reads_per_second"] = time_bare_read(model)
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        results[attention] = time_prompt(model, inputs_for(processor, prompt, picture).to(compute))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
