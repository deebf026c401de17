"""A config may name a model with a head where the checkpoint, or the trace, is of its body: `AutoModel`'s class."""

from ..base import Backend


def has_a_body(backend: Backend) -> bool:
    body = getattr(backend.model, "base_model", backend.model)
    return backend.has_tokens and body is not backend.model and body.config is backend.config


def is_only_a_body(backend: Backend) -> bool:
    """Embedding models are published so. A language model without its head is a damaged one."""
    if not (backend.absent and has_a_body(backend)) or backend.can_generate:
        return False
    shared = set(map(id, backend.model.base_model.parameters()))
    head = {name for name, weight in backend.model.named_parameters() if id(weight) not in shared}
    return bool(head) and head <= set(backend.absent)
