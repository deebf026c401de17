from typing import Any

from ...engine.taps import Rows, Tap
from ...protocol.stages import INPUT_IDS, Holds, Stage
from .qwen import Qwen2


class Qwen3VL(Qwen2):
    model_class = "Qwen3VLForConditionalGeneration"
    text_norm = "model.language_model.norm"

    def _deepstack_mergers(self) -> dict[int, str]:
        """The merger that follows each tapped block, in the blocks' order."""
        tapped = list(self.oracle.modules[self.tower].deepstack_visual_indexes)
        blocks = [block for block in range(self.depth(self.vision_layers)) if block in tapped]
        return {block: f"{self.tower}.deepstack_merger_list.{tapped.index(block)}" for block in blocks}

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        taps = super().vision_taps(inputs)
        for feature, (block, merger) in enumerate(self._deepstack_mergers().items()):
            place = [tap.stage for tap in taps].index(Stage(Holds.VISION_LAYER, block))
            taps.insert(place + 1, Tap(Stage(Holds.DEEPSTACK_FEATURE, feature), merger))
        return taps

    def taps_after_layer(self, layer: int) -> list[Tap]:
        if layer >= len(self._deepstack_mergers()):
            return []
        # The sum is made outside any module, so it is caught as the next one's input.
        is_last = layer + 1 == self.depth(self.text_layers)
        following = self.text_norm if is_last else f"{self.text_layers}.{layer + 1}"
        return [Tap(Stage(Holds.DEEPSTACK_SUM, layer), following, "input", view=Rows(), depends=(INPUT_IDS,))]
