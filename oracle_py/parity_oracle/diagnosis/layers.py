"""Hypotheses about norms, activations, biases and the output head."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers.activations import ACT2CLS, get_activation

from .replay import Change
from .scene import Hypothesis, Scene, has_weight

EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
ACTIVATIONS = {
    "gelu": "erf GELU",
    "gelu_pytorch_tanh": "tanh GELU",
    "quick_gelu": "quick GELU",
    "silu": "SiLU",
    "relu": "ReLU",
}
_ACTIVATION_CLASSES = (
    nn.GELU,
    nn.SiLU,
    *(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()),
)


def _epsilon_name(module: nn.Module) -> str | None:
    return next((name for name in ("variance_epsilon", "eps") if isinstance(getattr(module, name, None), float)), None)


def _plain(number: float) -> str:
    return f"{number:g}".replace("e-0", "e-")


def norm_epsilon(scene: Scene) -> Iterator[Hypothesis]:
    for names, paths in scene.target_sets(scene.of_kind(lambda module: bool(_epsilon_name(module)))):
        places = [(scene.modules[path], str(_epsilon_name(scene.modules[path]))) for path in paths]
        own = getattr(*places[0])
        for epsilon in EPSILONS:
            if epsilon != own:
                verb = "uses" if len(paths) == 1 else "use"
                detail = f"{names} {verb} epsilon {_plain(epsilon)}; the reference uses {_plain(own)}"
                patches = [partial(patch.object, module, name, epsilon) for module, name in places]
                yield Hypothesis("norm-epsilon", detail, Change(patches=list(patches)))


def activation(scene: Scene) -> Iterator[Hypothesis]:
    for names, paths in scene.target_sets(scene.of_kind(lambda module: isinstance(module, _ACTIVATION_CLASSES))):
        own = type(scene.modules[paths[0]]).__name__.removesuffix("Activation")
        for key, title in ACTIVATIONS.items():

            def swapped(forward: Any, x: Tensor, other: Any = get_activation(key)) -> Any:  # noqa: B008
                return other(x)

            yield Hypothesis(
                "activation", f"{names} is {title}; the reference uses {own}", Change(dict.fromkeys(paths, swapped))
            )


def bias_dropped(scene: Scene) -> Iterator[Hypothesis]:
    biased = scene.of_kind(lambda module: has_weight(module, "bias"))
    sets = dict(scene.target_sets(biased))
    qkv = [path for path in biased if path.endswith(("q_proj", "k_proj", "v_proj"))]
    for names, paths in (sets | ({"q, k and v": qkv} if qkv else {})).items():
        held = [scene.modules[path]._parameters for path in paths]
        zeroed = [partial(_without_bias, parameters, parameters["bias"] * 0) for parameters in held]
        yield Hypothesis("bias-dropped", f"the bias of {names} is missing", Change(patches=list(zeroed)))


@contextmanager
def _without_bias(parameters: dict[str, Any], zeros: Tensor) -> Iterator[None]:
    stored, parameters["bias"] = parameters["bias"], zeros
    try:
        yield
    finally:
        parameters["bias"] = stored


def tied_head(scene: Scene) -> Iterator[Hypothesis]:
    def tied(forward: Any, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, scene.model.get_input_embeddings().weight)

    for path in scene.span:
        if path.endswith("lm_head"):
            yield Hypothesis(
                "tied-head", "the head is the embedding; the checkpoint has a head of its own", Change({path: tied})
            )


HYPOTHESES = [norm_epsilon, activation, bias_dropped, tied_head]
