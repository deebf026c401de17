"""The faults of `numpy_port.py`, each with the smallest input that shows it."""

from dataclasses import dataclass, field
from typing import Any

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


@dataclass(frozen=True)
class Fault:
    name: str
    # As a hunt's report describes it.
    smallest: str
    # What the trigger must say.
    trigger: str
    # The public report that it is rebuilt from.
    report: str = ""
    model_type: str = "llama"
    settings: dict[str, Any] = field(default_factory=dict)


FAULTS = [
    Fault("tail-tile-unmasked", "65 tokens", "with 65 tokens; 64 and 128 pass", "flashinfer-ai/flashinfer#5090"),
    Fault(
        "page-past-the-end",
        "15 tokens, 1 decode step",
        "with 15 prompt tokens (14, 16, 17, 28, 29 and 30 pass; 31 fails too)",
        "pegainfer-project/pegainfer#291",
    ),
    Fault(
        "chunk-mask-from-the-top",
        "4 tokens in chunks of 2 and 2",
        "only with the prompt in 2 chunks",
        "hyprstream/hyprstream#1521",
    ),
    Fault(
        "chunk-not-causal", "3 tokens in chunks of 1 and 2", "only with the prompt in 2 chunks", "mlx-node/mlx-node#24"
    ),
    Fault(
        "chunk-leaks-past-a-tile",
        "66 tokens in chunks of 64 and 2",
        "from 64 tokens in chunk 1 on",
        "tenstorrent/tt-metal#48899",
    ),
    Fault("bf16-positions", "258 tokens", "fails from 258 tokens on; 257 passes", "EleutherAI/gpt-neox#1016"),
    Fault(
        "end-token-as-padding",
        "2 tokens, id 511 at position 0",
        "with token id 511",
        "microsoft/onnxruntime-genai#1694",
    ),
    Fault(
        "ids-in-16-bits",
        "1 token, id 32768 at position 0",
        "with token id 32768 or more",
        "urvashik/knnlm#6",
        settings={"vocab_size": 32772},
    ),
    Fault("cache-never-grows", "32 tokens, 2 decode steps", "only in decode", "Pushkinist/rMLX#238"),
    Fault(
        "no-graph-for-the-batch",
        "3 prompts of 1 token, 1 decode step",
        "crashes only in decode (as one prompt it passes), with 3 sequences",
        "xLLM-AI/xllm#1939",
    ),
    Fault(
        "padded-graph-hangs",
        "9 prompts of 1 token, 1 decode step",
        "with 9 sequences (8 and 16 pass",
        "vllm-project/vllm#13418",
    ),
    Fault(
        "window-rolls-early",
        "19 tokens, 1 decode step",
        "with 19 prompt tokens",
        "huggingface/transformers#37574",
        "mistral",
        {"sliding_window": 20},
    ),
    Fault(
        "shared-prefix-not-trimmed",
        "33 tokens, after a request of (33 tokens) that begins alike",
        "only after an earlier request",
        "nicedreamzapp/claude-code-local#47",
    ),
    Fault("first-tile-lost", "129 tokens", "fails from 129 tokens on; 128 passes"),
    Fault(
        "two-slots-only",
        "3 prompts of 1 token, 1 decode step",
        "only in decode (as one prompt it passes), with 3 or more sequences (2 passes)",
    ),
    Fault("slot-keeps-its-length", "1 token, after a request of (2 tokens)", "only after an earlier request"),
    Fault("padding-of-one-page", "prompts of 1 and 18 tokens", "with 17 or more tokens of padding"),
    Fault("layout-guessed-from-shape", "16 tokens", "fails with 16 tokens; 15, 17"),
    Fault("step-counter-wraps", "1 token, 33 decode steps", "with 33 or more decode steps"),
    Fault("one-odd-length", "77 tokens", "fails with 77 tokens; 76, 78"),
    Fault("workspace-overrun", "201 tokens", "crashes from 201 tokens on; 200 passes"),
    Fault("race", "41 tokens", "is not deterministic"),
]
