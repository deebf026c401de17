"""Makes the forward calls as `generate` would: with its cache, its encoder's output and its pictures."""

from typing import Any

from torch import Tensor

from ..backends.base import Backend
from ..protocol.errors import InputError
from . import inputs
from .calls import ABOUT_THE_CACHE, Call, follow_cache
from .media import Media, pixels_of
from .positions import Positions


class Driver:
    def __init__(self, backend: Backend, calls: list[Call]) -> None:
        self._backend, self._prefix = backend, backend.token_prefix
        self._hands_over = backend.generation is not None and backend.generation.hands_over
        self.calls: list[Call] = []
        self.media = Media(backend, self.calls)
        self.positions = Positions(backend, self.calls, self.media)
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        follow_cache(
            self._backend, self.calls[-1 if call.follows is None else call.follows] if self.calls else Call(), call
        )
        self.calls.append(call)
        self.media.add(len(self.calls) - 1)
        self.positions.add(len(self.calls) - 1)

    def encoder_mask(self, index: int) -> Tensor | None:
        """Later steps may leave it out."""
        for step in range(index, -1, -1):
            given = self.calls[step].given
            if "attention_mask" in given or given.keys() & {self._backend.main_input, "inputs_embeds"}:
                mask = given.get("attention_mask")
                return mask if mask is not None and mask.ndim == 2 else None
            if step and "attention_mask" not in self.calls[0].given:
                break
        return None

    def arguments(self, index: int, checks: dict[str, inputs.Check], from_ids: bool) -> dict[str, Any]:
        """The call's own, but for those that the oracle derives. With `from_ids` it also makes the embeddings."""
        call, mask_name = self.calls[index], f"{self._prefix}attention_mask"
        given: dict[str, Any] = {name: self._backend.as_argument(name, tensor) for name, tensor in call.given.items()}
        if not self._backend.has_tokens:
            return given
        given = {name: value for name, value in given.items() if name not in ABOUT_THE_CACHE}
        given |= {name: check.derived for name, check in checks.items() if check.derived is not None}
        if "cache_position" not in self._backend.arguments:
            given.pop("cache_position", None)
        if from_ids:
            del given["inputs_embeds"]
        if call.length:
            given.pop(mask_name, None)
            mask = call.custom_mask if call.custom_mask is not None or call.mask is None else call.mask.long()
            given |= {} if mask is None else {mask_name: mask}
        types_name = inputs.token_types_name(self._backend)
        if (
            types_name in self._backend.arguments
            and call.ids is not None
            and (not call.past or self.media.types(index).any())
        ):
            given.setdefault(types_name, self.media.types(index))
        name = f"{self._prefix}position_ids"
        if name not in given and (positions := self.positions.unstated(index)) is not None:
            given[name] = positions
        return given

    def cache_for(self, index: int, left: Any) -> Any:
        """What a call makes of the cache that the one before it has left."""
        call, generation = self.calls[index], self._backend.generation
        if not call.past:
            goes_on = index + 1 < len(self.calls) and self.calls[index + 1].past
            return generation.first_cache() if generation and goes_on else None
        if left is None:
            raise InputError("the trace has later steps, but this model keeps no cache. Make one trace for each call.")
        if "beam_idx" in call.given:
            left.reorder_cache(call.given["beam_idx"])
        if call.dropped:
            left.crop(-call.dropped)
        return left

    def call(self, index: int, cache: Any, carried: dict[str, Any], given: dict[str, Any]) -> Any:
        """Calls the model on `given`. `carried` holds what earlier steps encoded, and takes what this one does."""
        backend, call = self._backend, self.calls[index]
        if backend.generation is None:
            return backend.call(given)
        cache = self.cache_for(index, cache)
        if not call.past:
            backend.generation.forget_positions()
        # With no attention, nothing looks back at earlier tokens, and a model may not expect their mask.
        elif call.mask is not None and all(getattr(cache, "is_linear", [False])):
            given = given | {f"{self._prefix}attention_mask": call.real_tokens().long()}
        if argument := backend.caches.argument:
            given, is_cached = given | {argument: cache}, bool(call.given.get("use_cache", True))
            # A model that takes it only among its other keywords may hand it on to an encoder, which refuses it.
            if "use_cache" in self._backend.arguments or getattr(backend.config, "use_cache", None) != is_cached:
                given["use_cache"] = is_cached
        if self.media.encodes_apart(index):
            given = self.media.with_features(index, given, carried["features"])
        if not (self._prefix or self._hands_over):
            return backend.call(given)
        output = backend.call(self._with_encoded(index, given, carried))
        carried["encoded"] = output.get("encoder_last_hidden_state", carried["encoded"])
        return output

    def _with_encoded(self, index: int, given: dict[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
        """The encoder runs once, on one row for all of its beams."""
        if self._hands_over and (pixels_of(given) or carried["encoded"] is None):
            return given
        if not self._prefix:
            return given | {"encoder_hidden_states": carried["encoded"]}
        batch = self.calls[index].batch
        sources = [name for name in (self._backend.main_input, "inputs_embeds") if name in given]
        if sources and len(given[sources[0]]) < batch:
            own = {
                name: value
                for name, value in given.items()
                if isinstance(value, Tensor) and not name.startswith(self._prefix)
            }
            carried["encoded"] = self._backend.model.get_encoder()(**own)[0]
            given = {name: value for name, value in given.items() if name not in own}
        elif sources or carried["encoded"] is None:
            return given

        def for_each_beam(tensor: Tensor) -> Tensor:
            return tensor.repeat_interleave(max(1, batch // len(tensor)), dim=0)

        mask = self.encoder_mask(index)
        masks = {} if mask is None else {"attention_mask": for_each_beam(mask)}
        assert self._backend.generation
        return given | masks | {"encoder_outputs": self._backend.generation.encoded(for_each_beam(carried["encoded"]))}
