"""One request through mlx-vlm's own generation loop, as the built-in stages."""

from contextlib import closing
from typing import Any

import mlx.core as mx
from mlx_vlm.generate import generate_step
from mlx_vlm.models.cache import make_prompt_cache

from .family import Family, Stages, rows
from .job import Request
from .watch import Call, Watch


def _generate(model: Any, inputs: dict[str, Any], request: Request, cache: Any, steps: list[Call]) -> list[int]:
    others = dict(inputs)
    ids, pixels, mask = (others.pop(name, None) for name in ("input_ids", "pixel_values", "attention_mask"))
    generation = generate_step(
        ids,
        model,
        pixels,
        mask,
        max_tokens=request.max_new_tokens,
        prompt_cache=cache,
        # A stage holds the whole prompt.
        prefill_step_size=None,
        # The sampler is offered log-probabilities, whose rounding can make ties that the logits lack.
        sampler=lambda _: mx.argmax(steps[-1].result.logits[:, -1], axis=-1),
        **others,
    )
    tokens: list[int] = []
    with closing(generation):
        for token, _ in generation:
            tokens.append(token)
            if token in request.end_tokens:
                break
    return tokens


def _text_stages(family: Family, cache: Any, layers: list[list[Call]], steps: list[Call]) -> Stages:
    stages, start = {"embeddings": rows(layers[0][0].input)}, 0
    for index, step in enumerate(steps):
        prefix = f"decode.{index - 1}." if index else ""
        count = layers[0][index].input.shape[1]
        for at, calls in enumerate(layers):
            stages[f"{prefix or 'text.'}layer.{at}"] = rows(calls[index].result)
            for name, held in zip(("key", "value"), family.cached(cache[at]), strict=True):
                stages[f"{prefix}kv.{at}.{name}"] = held[0, :, start : start + count].swapaxes(0, 1).reshape(count, -1)
        stages[f"{prefix}logits"] = step.result.logits[:, -1]
        start += count
    return stages


def capture(family: Family, request: Request) -> Stages:
    model, has_media = family.model, bool(request.pictures or request.video)
    cache = make_prompt_cache(model.language_model)
    with Watch() as watch:
        readers = [family.watch_positions(watch)]
        if has_media:
            readers += [family.watch_pixels(watch), family.watch_tower(watch)]
        layers, steps = [watch.calls(layer) for layer in model.layers], watch.calls(model.language_model)
        inputs = family.inputs(request)
        tokens = _generate(model, inputs, request, cache, steps)
    stages = {"input_ids": inputs["input_ids"][0], "tokens": mx.array(tokens, mx.int64)}
    if has_media:
        stages["patches"] = inputs["pixel_values_videos" if request.video else "pixel_values"]
    for read in readers:
        stages |= read()
    # The loop runs one step ahead of the tokens that it yields.
    return stages | _text_stages(family, cache, layers, steps[: len(tokens)])
