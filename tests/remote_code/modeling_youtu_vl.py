"""Modelling code for a test checkpoint, written for transformers 5."""

from transformers import YoutuConfig, YoutuForCausalLM

from .youtu_tower import Seeing


class Config(YoutuConfig):
    model_type = "youtu_vl"


class Model(Seeing, YoutuForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.add_tower(config.vision_config)

    def forward(
        self, input_ids, pixel_values=None, spatial_shapes=None, pixel_attention_mask=None, cache=None, **options
    ):
        embeddings = self.embed(input_ids, pixel_values, spatial_shapes)
        return super().forward(inputs_embeds=embeddings, cache=cache, **options)
