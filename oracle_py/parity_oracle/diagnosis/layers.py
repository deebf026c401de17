"""Hypotheses about norms, activations, biases and the output head."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import get_activation

from . import edits
from .hypothesis import Change, Fit, Hypothesis, plain
from .prefix import is_activation
from .scene import Scene, Source, has_weight, verb

RARE_EPSILONS = (1e-4, 1e-3, 1e-2)
EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5, *RARE_EPSILONS)
ACTIVATIONS = {
    "gelu": "erf GELU",
    "gelu_pytorch_tanh": "tanh GELU",
    "quick_gelu": "quick GELU",
    "silu": "SiLU",
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "sigmoid": "a sigmoid",
}


def epsilon_name(module: nn.Module) -> str | None:
    names = (name for name, value in vars(module).items() if isinstance(value, float))
    return next((name for name in names if name.endswith(("eps", "epsilon"))), None)


def epsilon_fits(scene: Scene, norms: list[str]) -> Iterator[Fit]:
    for names, paths in scene.target_sets(norms):
        places = [(path, str(epsilon_name(scene.modules[path]))) for path in paths]
        owns = {getattr(scene.modules[path], name) for path, name in places}
        if len(owns) > 1:
            continue
        own, subject = owns.pop(), f"{names} {verb(paths, 'uses', 'use')}"

        def sentence(value: str, own: float = own, subject: str = subject) -> str:
            epsilon = f"epsilon {value}" if value[0].isdigit() else f"an epsilon that is {value}"
            return f"{subject} {epsilon}; the reference uses {plain(own)}"

        change = partial(edits.with_attributes, scene, places)
        yield Fit("norm-epsilon", own, change, sentence, EPSILONS, step=max(own, 1e-5), rare=RARE_EPSILONS)


def norm_epsilon(scene: Scene) -> Iterator[Fit]:
    return epsilon_fits(scene, scene.of_kind(lambda module: bool(epsilon_name(module))))


def norm_kind(scene: Scene) -> Iterator[Hypothesis]:
    def centred(forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(x - x.mean(-1, keepdim=True), *args, **kwargs)

    def uncentred(norm: Any, forward: Any, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x, norm.normalized_shape, norm.weight, norm.eps)
        return normed if norm.bias is None else normed + norm.bias

    for names, paths in scene.target_sets(scene.of_kind(lambda module: "RMS" in type(module).__name__)):
        detail = f"{names} {verb(paths, 'subtracts', 'subtract')} the mean; the reference uses an RMSNorm"
        yield Hypothesis("norm-kind", detail, Change(dict.fromkeys(paths, centred)))
    for names, paths in scene.target_sets(scene.of_kind(lambda module: type(module) is nn.LayerNorm)):
        detail = f"{names} {verb(paths, 'does', 'do')} not subtract the mean; the reference uses a LayerNorm"
        yield Hypothesis("norm-kind", detail, Change({path: partial(uncentred, scene.modules[path]) for path in paths}))


def activation_key(module: nn.Module) -> str | None:
    """By what it computes, since transformers has several classes for each."""
    if module._parameters:
        return None
    x = torch.linspace(-4, 4, 33, dtype=torch.float64)
    own = type(module).forward(module, x.clone())
    return next((key for key in ACTIVATIONS if torch.allclose(own, get_activation(key)(x), atol=1e-6)), None)


def other_activation(scene: Scene, paths: list[str], key: str) -> Hypothesis:
    module, other = scene.modules[paths[0]], get_activation(key)
    own = ACTIVATIONS.get(activation_key(module) or "", type(module).__name__.removesuffix("Activation"))
    detail = f"{scene.spelt(paths)} {verb(paths, 'is', 'are')} {ACTIVATIONS[key]}; the reference uses {own}"
    return Hypothesis("activation", detail, Change(dict.fromkeys(paths, lambda forward, x: other(x))))


def activation(scene: Scene) -> Iterator[Hypothesis]:
    for _, paths in scene.target_sets(scene.of_kind(is_activation)):
        owns = {activation_key(scene.modules[path]) for path in paths}
        if len(owns) == 1:
            yield from (other_activation(scene, paths, key) for key in ACTIVATIONS if key not in owns)


def bias_dropped(scene: Scene) -> Iterator[Hypothesis]:
    biased = scene.of_kind(lambda module: has_weight(module, "bias"))
    sets = [paths for _, paths in scene.target_sets(biased)]
    qkv = [path for path in biased if path.endswith(("q_proj", "k_proj", "v_proj"))]
    for paths in [*sets, *([qkv] if qkv and qkv not in sets else [])]:
        zeros = {f"{path}.bias": partial(torch.zeros_like, edits.stored(scene, f"{path}.bias")) for path in paths}
        detail = f"the bias of {scene.spelt(paths)} is missing"
        yield Hypothesis("bias-dropped", detail, edits.with_tensors(scene, zeros))


def tied_head(scene: Scene) -> Iterator[Hypothesis]:
    def tied(forward: Any, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, scene.model.get_input_embeddings().weight)

    for path in scene.span:
        if path.endswith("lm_head"):
            yield Hypothesis(
                "tied-head", "the head is the embedding; the checkpoint has a head of its own", Change({path: tied})
            )


HYPOTHESES: list[Source] = [activation, norm_epsilon, bias_dropped, tied_head, norm_kind]
