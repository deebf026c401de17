"""Edits of each number and switch that the stage's modules hold, or read from their config."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...engine.change import Change
from .. import edits
from ..context import StageContext, role_of
from ..hypothesis import Fit, Hypothesis, Rank, plain
from ..own_code import own_methods
from .layers import epsilon_name

# Sizes decide shapes, so a port with a wrong one would not run. The rest do nothing in inference.
NO_SETTING = re.compile(
    r"^_|(size|dim|dims|heads|features|channels|idx|index|_id|groups?|width|rank|len|length|cached|layers|positions)$"
    r"|^(training|gradient_checkpointing|use_cache|return_dict|is_causal|inplace|(num|n)_\w*experts|num_patches)$"
    r"|^(nf|n_layer)$|^output_|drop|jitter|loss|^is_|^has_|_size_|(patches|tokens)_per_"
)
# Large enough to limit nothing, and still finite in f16.
NO_LIMIT = 6e4


@dataclass
class Setting:
    # As the checkpoint has it, where that is known.
    title: str
    # The same setting may be held by several modules, of which each has a path and an attribute.
    key: str
    reference: bool | int | float
    change: Callable[[Any], Change]
    # What the config's class has when a checkpoint says nothing.
    default: Any = None


@functools.cache
def _config_keys(kind: type) -> dict[str, str]:
    """The attributes that a class copies from its config, each with its key there."""
    try:
        source = inspect.getsource(kind.__init__)  # type: ignore[misc]
    except (OSError, TypeError):
        return {}
    return dict(re.findall(r"self\.(\w+)(?:: \w+)? = (?:self\.)?config\.(\w+)(?:\[\w+\])?$", source, re.MULTILINE))


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, bool | int | float) and not NO_SETTING.search(name)


def _default(config: Any, key: str) -> Any:
    return inspect.getattr_static(type(config), key, None)


def _attributes(context: StageContext) -> Iterator[Setting]:
    places: dict[tuple[str, str, Any], list[str]] = {}
    for path in context.holders:
        module = context.modules[path]
        # These have hypotheses of their own.
        known = {epsilon_name(module), *(("scaling", "scale", "sliding_window") if path in context.attentions else ())}
        for name, value in vars(module).items() if own_methods(module) else ():
            if _is_setting(name, value) and name not in known:
                places.setdefault((role_of(path), name, value), []).append(path)
    for (_, name, value), paths in places.items():
        kind: type = type(context.modules[paths[0]])
        key = _config_keys(kind).get(name)
        default = _default(getattr(context.modules[paths[0]], "config", context.backend.config), key) if key else None
        for chosen in [paths, *([path] for path in paths if len(paths) > 1)]:
            where = f" in {context.spelt(chosen)}" if any(chosen) else ""
            change = functools.partial(edits.with_attributes, context, [(path, name) for path in chosen])
            yield Setting(f"`{key or name}`{where}", key or name, value, change, default)


def _read_from_config(context: StageContext) -> Iterator[Setting]:
    readers: dict[tuple[int, str], list[str]] = {}
    for path in context.holders:
        module = context.modules[path]
        config = getattr(module, "config", None)
        names = {name for method in own_methods(module).values() for name in inspect.unwrap(method).__code__.co_names}
        parts = [config, *(getattr(config, part, None) for part in sorted(names) if part.endswith("_config"))]
        for part in parts if "config" in names else ():
            for key in sorted(names & getattr(part, "__dict__", {}).keys()):
                if _is_setting(key, vars(part)[key]) and (id(part), key) not in readers:
                    readers[id(part), key] = [path]
                    yield _config_setting(part, key)


def _config_setting(config: Any, key: str) -> Setting:
    def change(value: Any) -> Change:
        return Change(patches=[edits.attribute(config, key, value)])

    return Setting(f"`{key}`", key, vars(config)[key], change, _default(config, key))


def ignoring(key: str) -> list[float | None]:
    """The values that make a number do nothing."""
    if "cap" in key and "capacity" not in key:
        # Some modules switch a cap off with `None`, and others with 0.
        return [None, NO_LIMIT]
    return [NO_LIMIT] if re.search("clip|limit|clamp", key) else [1.0, 0.0]


def _edits(setting: Setting) -> Iterator[Hypothesis | Fit]:
    title, reference = setting.title, setting.reference

    def edit(sentence: str, value: Any) -> Hypothesis:
        return Hypothesis("setting", sentence, setting.change(value), Rank.SETTING)

    if isinstance(reference, bool):
        # A part that the reference was built without has no weights.
        if reference or not re.search("(^|_)(use|with|bias)(_|$)", setting.key):
            yield edit(
                f"{title} is {str(not reference).lower()}; the reference has {str(reference).lower()}", not reference
            )
        return
    is_count = isinstance(reference, int) and not re.search("scal|multipl|factor|cap|limit", setting.key)
    others = [reference - 1, reference + 1, 1] if is_count else []
    if isinstance(setting.default, int | float) and not is_count:
        others.append(setting.default)
    for value in [] if is_count else ignoring(setting.key):
        if value != reference and (value != 0 or not re.search("scal|temperature|theta", setting.key)):
            taken = f" (taken as {plain(value)})" if value in (0, 1) else ""
            state = f"ignored{taken}" if reference or value != 1 else "1"
            yield edit(f"{title} is {state}; the reference has {plain(reference)}", value)
    for value in dict.fromkeys(value for value in others if value != reference and value > 0):
        yield edit(f"{title} is {plain(value)}; the reference has {plain(reference)}", value)
    if not is_count and reference > 0:
        yield Fit(
            "setting",
            reference,
            setting.change,
            lambda value: f"{title} is {value}; the reference has {plain(reference)}",
            likely=[1 / reference, reference**2, reference**0.5],
            rank=Rank.SETTING,
        )


def settings(context: StageContext) -> Iterator[Hypothesis | Fit]:
    for setting in (*_attributes(context), *_read_from_config(context)):
        yield from _edits(setting)


HYPOTHESES = [settings]
