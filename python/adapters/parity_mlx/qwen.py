"""Qwen2-VL and Qwen2.5-VL. mlx-vlm has processors of its own for both."""

import mlx.core as mx
from mlx_vlm.models.qwen3_vl import processing_qwen3_vl

from .family import Family, Reader, Stages, layer_stages, resized_stages
from .packed import rope_table, segment_stages
from .watch import Call, Watch

POSITION_AXES = 3


class Qwen2(Family):
    def watch_pixels(self, watch: Watch) -> Reader:
        # Both families borrow Qwen3-VL's processors, where pictures and videos share one resize.
        resizes = watch.function(processing_qwen3_vl, "_resize_video_frames")
        return lambda: resized_stages([call.result for call in resizes])

    def watch_tower(self, watch: Watch) -> Reader:
        tower = self.model.vision_tower
        whole, merger = watch.calls(tower), watch.calls(tower.merger)
        blocks = [watch.calls(block) for block in tower.blocks]
        plan = self.watch_plan(watch, blocks)
        return lambda: {
            "grid": whole[0].arguments["grid_thw"],
            **plan(),
            "vision.rope": rope_table(blocks[0][0].arguments["rotary_pos_emb"]),
            **layer_stages(blocks),
            "vision.merger": merger[0].result,
            "vision.features": whole[0].result,
        }

    def watch_plan(self, watch: Watch, blocks: list[list[Call]]) -> Reader:
        return lambda: {"cu_seqlens": blocks[0][0].arguments["cu_seqlens"]}

    def watch_positions(self, watch: Watch) -> Reader:
        layer = watch.calls(self.model.layers[0])

        def read() -> Stages:
            # A prompt with no picture has one row of positions, which serves every axis.
            positions = layer[0].arguments["position_ids"]
            length = positions.shape[-1]
            return {"position_ids": mx.broadcast_to(positions.reshape(-1, length), (POSITION_AXES, length))}

        return read


class Qwen25(Qwen2):
    def watch_plan(self, watch: Watch, blocks: list[list[Call]]) -> Reader:
        tower = self.model.vision_tower
        plans = watch.calls(tower, "get_window_index")
        return lambda: {"window_index": plans[0].result[0], **segment_stages(blocks, tower.fullatt_block_indexes)}
