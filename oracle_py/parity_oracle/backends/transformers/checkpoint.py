"""A checkpoint's folder as a backend: the class that it names, with its adapter and its sentence modules."""

from ...protocol.errors import InputError
from ...protocol.messages import Source
from . import adapters, loading, sentences
from .backend import TransformersBackend
from .body import is_only_a_body
from .processors import Processors


def _assembled_youtu(source: Source) -> TransformersBackend:
    from .youtu.assembly import assemble
    from .youtu.processor import YoutuProcessor

    if adapters.has_adapter(source.folder):
        raise InputError("Youtu-VL takes an adapter only with its own code. Pass --trust-remote-code.")
    return TransformersBackend(
        assemble(source.folder), Processors(source.folder, False, YoutuProcessor(source.folder, None))
    )


def _load(source: Source, model_class: type) -> TransformersBackend:
    folder, trust = source.folder, source.trust_remote_code
    model, absent = loading.load_with_gaps(model_class, folder, source.dtype, trust_remote_code=trust)
    is_adapted = adapters.has_adapter(folder)
    backend = TransformersBackend(
        adapters.with_adapter(model, folder) if is_adapted else model, Processors(folder, trust), absent
    )
    backend.path_prefix = adapters.PATH_PREFIX if is_adapted else ""
    backend.addition = sentences.as_addition(backend.model, folder)
    return backend


def load_body(source: Source, whole: object, reason: str) -> TransformersBackend:
    """`whole` is the model that the config names."""
    body = type(getattr(whole, "base_model", whole))
    backend = _load(source, body)
    backend.notes.append(f"the oracle is {body.__name__}, not the config's {type(whole).__name__}: {reason}")
    return backend


def load_checkpoint(source: Source) -> TransformersBackend:
    loading.quieten()
    config = loading.read_config(source.folder)
    if config.get("model_type") == "youtu_vl" and not (source.trust_remote_code and config.get("auto_map")):
        return _assembled_youtu(source)
    backend = _load(source, loading.own_model_class(source.folder, source.trust_remote_code))
    return load_body(source, backend.model, "the checkpoint holds no head") if is_only_a_body(backend) else backend
