"""The hooks in one of vLLM's workers. Every name of vLLM's goes through `_needed`, so that a missing one is named."""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ._arrays import first_array, is_array
from ._modules import blocks_among, matching
from ._recorder import Recorder

TRIED_VERSION = "0.36"
# With any of these above 1, no worker sees a whole step.
_SPLITS = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)
# A request with one of these computes more than the checkpoint does from its ids.
_EXTRAS = ("mm_features", "lora_request", "prompt_embeds")
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_NO_SUCH_TENSOR = (
    "A pattern may name a layer's projections, as transformers names them, and `kv.*.key` or `kv.*.value`."
)


class _RefusalError(Exception):
    pass


def _needed(owner: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        version = getattr(importlib.import_module("vllm"), "__version__", "")
        kind = getattr(owner, "__name__", type(owner).__name__)
        raise _RefusalError(
            f"vLLM {version} has no `{kind}.{path}`, which the recorder needs. It is tested with vLLM {TRIED_VERSION}."
        ) from None


@dataclass
class _Step:
    batch: Any
    prefixes: dict[str, list[int]]
    tensors: dict[str, Any] = field(default_factory=dict)
    # What each block has returned beside its first tensor, and whether the model adds the two up.
    seconds: dict[str, Any] = field(default_factory=dict)
    adds_up: bool = False
    last_branch: Any = None
    last_second: Any = None


class WorkerRecording:
    """Every rank runs the hooks, since they gather. The first one writes."""

    def __init__(self, worker: Any, path: Path, modules: list[str] | None) -> None:
        self.problem: str | None = None
        self._undo = ExitStack()
        self._step: _Step | None = None
        self._steps = 0
        self._requests: dict[str, int] = {}
        with self._guarded():
            self._ranks = _needed(importlib.import_module("vllm.distributed"), "get_tp_group")()
            self._config = _needed(worker, "vllm_config")
            self._check(self._config)
            self._recorder = Recorder(path) if _needed(self._ranks, "rank_in_group") == 0 else None
            model = _needed(worker, "get_model")()
            self._follow(_needed(worker, "model_runner"), "prepare_inputs", self._begin)
            self._follow(model, "compute_logits", self._end)
            self._watch(model, modules or [])
        if self.problem:
            self._undo.close()

    def stop(self, saves: bool) -> str | None:
        self._undo.close()
        with self._guarded():
            self._refuse_unfinished()
            if not self._steps:
                raise _RefusalError("vLLM ran no step through `prepare_inputs`. Generate within the `with` block.")
        if saves and self._recorder and not self.problem:
            with self._guarded():
                self._recorder.save()
        return self.problem

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The engine goes on whatever happens here, and the first problem is kept."""
        try:
            yield
        except Exception as error:
            said = str(error) if isinstance(error, _RefusalError) else f"{type(error).__name__}: {error}"
            self.problem, self._step = self.problem or said, None

    def _check(self, config: Any) -> None:
        if not _needed(config, "model_config.enforce_eager"):
            raise _RefusalError("a compiled model and a CUDA graph call no hooks. Give LLM enforce_eager=True.")
        for setting in _SPLITS:
            if getattr(_needed(config, "parallel_config"), setting, 1) > 1:
                raise _RefusalError(f"`{setting}` is above 1. Only tensor parallelism can be recorded.")

    def _follow(self, owner: Any, name: str, after: Callable[..., None]) -> None:
        """`after` gets the call's result, and then its arguments."""
        original = _needed(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not self.problem:
                with self._guarded():
                    after(result, *args, *kwargs.values())
            return result

        self._undo.enter_context(patch.object(owner, name, call))

    def _hook(self, module: Any, hook: Callable[[_Step, Any], None], is_before: bool = False) -> None:
        """`hook` gets the module's arguments, or its output. vLLM calls some modules' `forward` itself, past hooks."""
        forward = module.forward

        def tell(value: Any) -> None:
            # A profiling run has no step.
            if self._step:
                with self._guarded():
                    hook(self._step, value)

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_before:
                tell([*args, *kwargs.values()])
            output = forward(*args, **kwargs)
            if not is_before:
                tell(output)
            return output

        self._undo.enter_context(patch.object(module, "forward", call))

    def _watch(self, model: Any, patterns: list[str]) -> None:
        named = dict(model.named_modules())
        # The Transformers backend calls every model's body `model`.
        if body := getattr(getattr(model, "model", None), "base_model_prefix", None):
            named = {body + path[5:] if path.startswith("model.") else path: one for path, one in named.items()}
        blocks, inner = blocks_among(named), dict[str, Callable[[], None]]()
        for block in blocks:
            self._hook(named[block], functools.partial(self._block, block))
            for child in named[block].children():
                self._hook(child, self._note_residual, is_before=True)
                self._hook(child, lambda step, output: setattr(step, "last_branch", output))
        for path, module in named.items():
            for layer in (block.rpartition(".")[2] for block in blocks if path.startswith(f"{block}.")):
                inner |= self._inner_tensors(model, path, module, layer)
        self._wanted = {name for pattern in patterns for name in matching(pattern, inner, _NO_SUCH_TENSOR)}
        for name in sorted(self._wanted):
            inner[name]()

    def _inner_tensors(self, model: Any, path: str, module: Any, layer: str) -> dict[str, Callable[[], None]]:
        """By its name in a trace, what starts the recording of each."""
        kinds, (parent, _, own_name) = {kind.__name__ for kind in type(module).__mro__}, path.rpartition(".")

        def start(name: str, take: Callable[[Any], Any], is_before: bool = False) -> Callable[[], None]:
            return lambda: self._hook(module, lambda step, value: step.tensors.update({name: take(value)}), is_before)

        def cached(at: int, arguments: list[Any]) -> Any:
            heads = arguments[at].reshape(len(arguments[at]), _needed(module, "num_kv_heads"), -1)
            total = _needed(self._config, "model_config.get_total_num_kv_heads")()
            return self._gathered(heads, 1, max(1, _needed(self._ranks, "world_size") // total))

        def projected(at: int, count: int, output: Any) -> Any:
            part = first_array(output)
            part = part.split(_needed(module, "output_partition_sizes"), -1)[at] if count > 1 else part
            if _needed(module, "gather_output") or _needed(module, "tp_size") == 1:
                return part.clone()
            return self._gathered(part, -1, getattr(module, "num_kv_head_replicas", 1) if at else 1)

        if "Attention" in kinds and hasattr(module, "kv_cache"):
            names = {f"kv.{layer}.key": 1, f"kv.{layer}.value": 2}
            return {name: start(name, functools.partial(cached, at), is_before=True) for name, at in names.items()}
        if "RowParallelLinear" in kinds and (_needed(module, "reduce_results") or _needed(module, "tp_size") == 1):
            return {path: start(path, lambda output: first_array(output).clone())}
        if "ColumnParallelLinear" not in kinds:
            return {}
        parts = (getattr(model, "packed_modules_mapping", None) or {}).get(own_name) or _FUSED.get(own_name, [own_name])
        paths = [f"{parent}.{part}" for part in parts]
        return {name: start(name, functools.partial(projected, at, len(paths))) for at, name in enumerate(paths)}

    def _gathered(self, shard: Any, axis: int, replicas: int) -> Any:
        """Where there are more ranks than KV heads, `replicas` neighbours hold the same head."""
        count = _needed(self._ranks, "world_size")
        shards = _needed(self._ranks, "all_gather")(shard.contiguous(), axis).chunk(count, axis)
        return importlib.import_module("torch").cat(shards[::replicas], axis)

    def _note_residual(self, step: _Step, arguments: list[Any]) -> None:
        step.adds_up |= step.last_second is not None and any(one is step.last_second for one in arguments)

    def _block(self, name: str, step: _Step, output: Any) -> None:
        """Copies at once, since a fused norm works in place."""
        first = first_array(output)
        step.tensors[name] = first.clone()
        second: Any = output[1] if isinstance(output, tuple) and len(output) > 1 else None
        if is_array(second) and second.shape == first.shape:
            step.seconds[f"{name}:1"], step.last_second = second.clone(), second
            # Some models return a residual beside an output that already includes it.
            step.adds_up |= first is first_array(step.last_branch)

    def _refuse_unfinished(self) -> None:
        if self._step:
            raise _RefusalError("a step ended without `compute_logits`, as a pooling model's and sharded sampling do.")

    def _begin(self, batch: Any, scheduled: Any, *_: Any) -> None:
        self._refuse_unfinished()
        prefixes = {}
        # A request that was preempted comes back as a new one.
        for request in _needed(scheduled, "scheduled_new_reqs"):
            name = _needed(request, "req_id")
            for extra in _EXTRAS:
                if (value := getattr(request, extra, None)) is not None and (is_array(value) or value):
                    raise _RefusalError(f"request {name} has `{extra}`. Only plain text can be recorded.")
            self._requests.setdefault(name, len(self._requests))
            prefixes[name] = _needed(request, "prefill_token_ids")[: _needed(request, "num_computed_tokens")]
        if any(name not in self._requests for name in _needed(batch, "req_ids")):
            raise _RefusalError("a request was running before the recording began. Start it while vLLM is idle.")
        self._step = _Step(batch, prefixes)
        self._step.tensors = self._inputs(self._step)

    def _inputs(self, step: _Step) -> dict[str, Any]:
        ids, starts = _needed(step.batch, "input_ids"), _needed(step.batch, "query_start_loc").tolist()
        requests, counts = [-1] * len(ids), _needed(step.batch, "cu_num_logits").diff().tolist()
        # Not vLLM's own `logits_indices`, which could be wrong.
        with_logits = [row for end, count in zip(starts[1:], counts, strict=False) for row in range(end - count, end)]
        for name, start, end in zip(step.batch.req_ids, starts, starts[1:], strict=False):
            requests[start:end] = [self._requests[name]] * (end - start)
        inputs = {
            "request": requests,
            "input_ids": ids.clone(),
            "position_ids": _needed(step.batch, "positions").clone(),
            "logits_to_keep": with_logits,
            **{f"prefix_ids.{self._requests[name]}": prefix for name, prefix in step.prefixes.items() if prefix},
        }
        return {f"input.{name}": value for name, value in inputs.items()}

    def _end(self, logits: Any, *_: Any) -> None:
        """A step's first logits are those that it samples from. Any others are for the prompt's logprobs."""
        step, self._step = self._step, None
        if step is None:
            return
        if all(name.startswith("input.") for name in step.tensors):
            raise _RefusalError("the model ran, and called no layer's hook. Turn off its compilation.")
        if lacking := self._wanted - step.tensors.keys():
            raise _RefusalError(f"vLLM never called the module of `{min(lacking)}`. Leave it out of `modules`.")
        self._steps += 1
        if self._recorder:
            for name, tensor in (
                step.tensors | (step.seconds if step.adds_up else {}) | {"output.logits": logits}
            ).items():
                self._recorder.record(name, tensor)
            self._recorder.next_step()
