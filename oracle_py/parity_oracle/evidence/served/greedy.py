"""How each token that a server chose stands by the truth's scores."""

import torch

from ...engine.passes import TappedTensor
from ...protocol.stages import TokenMargin
from ...scripts.served.script import ServedScript

# A server may take these from the checkpoint's `generation_config.json`, and no request switches them off.
_BANS = (
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_length",
    "min_new_tokens",
)


def _banned(script: ServedScript, logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """`[rows, vocabulary]`."""
    generation, is_banned = script.backend.generation, torch.zeros(len(rows), logits.shape[1], dtype=torch.bool)
    config = getattr(script.oracle.model, "generation_config", None)
    for at, index in enumerate(rows) if generation and any(getattr(config, name, None) for name in _BANS) else ():
        assert generation
        transcript, row = script.transcripts[script.rows[index][0]], script.rows[index][1]
        settings = generation.settings({"do_sample": False}, len(transcript.prompt))
        processors = generation.logits_processors(settings, len(transcript.prompt), None, {})
        so_far = torch.tensor([transcript.prompt + transcript.generated[: row.offset]])
        is_banned[at] = processors(so_far, logits[index : index + 1].float().clone())[0].isneginf()
    return is_banned


def margins(script: ServedScript, truth: TappedTensor, baseline: TappedTensor, dtype: torch.dtype) -> list[TokenMargin]:
    rows = [at for at, (_, row) in enumerate(script.rows) if row.chosen is not None]
    chosen, logits = torch.tensor([script.rows[at][1].chosen for at in rows]), truth.whole[0]
    noise = (baseline.whole[0] - logits).abs_().nan_to_num_(0, 0, 0).amax(1)
    # The server's logprobs have passed, so their own error is an honest one too.
    noise = torch.maximum(noise.clamp(min=noise.median()), (script.port - truth.tensor).abs().amax(1).to(noise.dtype))
    own = logits[rows, chosen]
    best_scores, best = logits[rows].masked_fill_(_banned(script, logits, rows), -torch.inf).max(1)
    columns = (one.tolist() for one in (chosen, best, best_scores, best_scores - own, noise[rows]))
    return [
        TokenMargin(at, token, other, score, shortfall, error, dtype)
        for at, (token, other, score, shortfall, error) in enumerate(zip(*columns, strict=True))
    ]
