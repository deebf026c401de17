"""A config may name a model with a head where the checkpoint, or the trace, is of its body: `AutoModel`'s class."""

from ..instrument import Instrumented
from ..stages import Role
from .calls import can_generate
from .names import Place, parse


def _has_a_body(oracle: Instrumented) -> bool:
    body = getattr(oracle.model, "base_model", oracle.model)
    return body is not oracle.model and body.config is oracle.model.config


def is_only_a_body(oracle: Instrumented) -> bool:
    """Embedding models are published so. A language model without its head is a damaged one."""
    if not (oracle.absent and _has_a_body(oracle)) or can_generate(oracle.model):
        return False
    shared = set(map(id, oracle.model.base_model.parameters()))
    head = {name for name, weight in oracle.model.named_parameters() if id(weight) not in shared}
    return bool(head) and head <= set(oracle.absent)


def is_of_the_body(oracle: Instrumented, traced: list[str]) -> bool:
    places = {name.place for name in parse(traced)}
    has_known_module = any(place.role == Role.MODULE and place.module in oracle.modules for place in places)
    return Place(Role.OUTPUT, "last_hidden_state") in places and not has_known_module and _has_a_body(oracle)
