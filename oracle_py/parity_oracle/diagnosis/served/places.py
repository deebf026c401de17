"""Says which of a case's logprobs are wrong, in a server's terms: by request, by position, in decode."""

import torch
from torch import Tensor

from ...evidence.served.metric import LogprobMetric
from ...scripts.served.script import ServedScript

# A row is spoken of as wrong from this many times an honest row's error. No verdict rests on it.
WRONG = 4
FEWEST_RIGHT_ROWS = 4


def sentences(script: ServedScript, metric: LogprobMetric, truth: Tensor, honest_floors: float) -> list[str]:
    errors = metric.between(metric.port, truth).square().sum(1) / script.is_listed.sum(1).clamp(min=1)
    is_wrong = errors.sqrt() > WRONG * honest_floors
    if not is_wrong.any():
        return []
    requests, positions = script.places()
    offsets, first = torch.tensor([row.offset for _, row in script.rows]), int(is_wrong.int().argmax())
    found = [
        f"{int(is_wrong.sum())} of {len(is_wrong)} rows stand out. The first is row {first}, which follows position "
        f"{int(positions[first])} of request {int(requests[first])}."
    ]
    wrong_requests, count = requests[is_wrong].unique().tolist(), len(script.transcripts)
    earliest = int(positions[is_wrong].min())
    if (offsets[is_wrong] > 0).all() and (offsets == 0).sum() >= FEWEST_RIGHT_ROWS and is_wrong[offsets == 1].sum() > 1:
        found.append("Each answer's first token is right, so the prompt's pass is right and the decode steps are not.")
    elif (positions < earliest).sum() >= FEWEST_RIGHT_ROWS:
        found.append(f"Every row before position {earliest} is right.")
    if len(wrong_requests) < count:
        found.append(f"Of {count} requests, they are in {', '.join(map(str, wrong_requests))} only.")
    return found
