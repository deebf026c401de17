"""Modelling code for a test checkpoint, which needs transformers 4 and caches every head's key and value."""

from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .youtu_tower import Seeing

# transformers 5 has no such entry, so this code fails there, as much code of its age does.
DEFAULT_ROPE = ROPE_INIT_FUNCTIONS["default"]


class Config(DeepseekV3Config):
    model_type = "youtu_vl"

    def __init__(self, **options):
        super().__init__(**options | {"first_k_dense_replace": options.get("num_hidden_layers", 0)})


class Model(Seeing, DeepseekV3ForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.add_tower(config.vision_config)

    def forward(
        self,
        input_ids,
        pixel_values=None,
        spatial_shapes=None,
        pixel_attention_mask=None,
        past_key_values=None,
        **options,
    ):
        embeddings = self.embed(input_ids, pixel_values, spatial_shapes)
        return super().forward(inputs_embeds=embeddings, past_key_values=past_key_values, **options)
