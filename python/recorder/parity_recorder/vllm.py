"""Records vLLM's own batches as a flat trace, with no change to vLLM. It imports nothing of vLLM's until it runs.

llm = LLM(model, enforce_eager=True, worker_extension_cls="parity_recorder.vllm.WorkerExtension")
with recording(llm, "trace.safetensors"):
    llm.generate(prompts)
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._vllm_worker import WorkerRecording

__all__ = ["WorkerExtension", "recording"]


class WorkerExtension:
    """vLLM mixes this into each worker, and `collective_rpc` calls it. Both methods return a problem, or None.

    They do not raise it, since an exception in a worker may end the engine.
    """

    _parity_recording: WorkerRecording | None = None

    def parity_start(self, path: str, modules: list[str] | None = None) -> str | None:
        if self._parity_recording:
            return "a recording is under way already. End it first."
        started = WorkerRecording(self, Path(path), modules)
        self._parity_recording = None if started.problem else started
        return started.problem

    def parity_stop(self, saves: bool = True) -> str | None:
        ended, self._parity_recording = self._parity_recording, None
        return ended.stop(saves) if ended else "no recording was started."


@contextmanager
def recording(llm: Any, path: str | os.PathLike[str], modules: Iterable[str] | None = None) -> Iterator[None]:
    """Records every step that a `vllm.LLM` runs within a `with` block, and then writes the trace, whole or not at all.

    The trace has each layer's output and the logits. `modules` adds projections under transformers' names, such as
    `model.layers.*.self_attn.q_proj`, and `kv.*.key` and `kv.*.value`.
    """

    def ask(method: str, *arguments: object) -> None:
        if problem := next(filter(None, llm.collective_rpc(method, args=arguments)), None):
            raise RuntimeError(f"parity recorded nothing: {problem}")

    if not llm.llm_engine.vllm_config.parallel_config.worker_extension_cls:
        raise RuntimeError(f'parity recorded nothing: give LLM worker_extension_cls="{__name__}.WorkerExtension".')
    patterns = [modules] if isinstance(modules, str) else list(modules or ())
    ask("parity_start", str(Path(path).absolute()), patterns)
    try:
        yield
    except BaseException:
        llm.collective_rpc("parity_stop", args=(False,))
        raise
    ask("parity_stop")
