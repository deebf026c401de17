"""Modelling code for a test checkpoint, with the module paths that Youtu-VL's weights name."""

import torch
from torch import nn
from transformers import YoutuConfig, YoutuForCausalLM
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids, get_vision_window_index


class Config(YoutuConfig):
    model_type = "youtu_vl"


def group(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


class Layer(nn.Module):
    def __init__(self, width, inner, heads):
        super().__init__()
        self.heads = heads
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.self_attn = group(**{f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})
        self.mlp = group(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width))

    def forward(self, hidden, segment, position_embeddings):
        attention, normed, (cos, sin) = self.self_attn, self.layer_norm1(hidden), position_embeddings
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (linear(normed).unflatten(1, (self.heads, -1)).transpose(0, 1) for linear in projections)
        q, k = (x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, segment[:, None] == segment)
        hidden = hidden + attention.out_proj(mixed.transpose(0, 1).flatten(1))
        return hidden + self.mlp.fc2(nn.functional.gelu(self.mlp.fc1(self.layer_norm2(hidden)), approximate="tanh"))


class Merger(nn.Module):
    def __init__(self, width, output):
        super().__init__()
        self.ln_q = nn.RMSNorm(width, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(4 * width, 4 * width), nn.GELU(), nn.Linear(4 * width, output))

    def forward(self, hidden):
        return self.mlp(self.ln_q(hidden).reshape(-1, 4 * hidden.shape[-1]))


class Model(YoutuForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        vision = config.vision_config
        width, sizes = vision["hidden_size"], (vision["intermediate_size"], vision["num_attention_heads"])
        tower = group(
            embeddings=group(patch_embedding=nn.Linear(3 * vision["patch_size"] ** 2, width)),
            encoder=group(layers=nn.ModuleList(Layer(width, *sizes) for _ in range(vision["num_hidden_layers"]))),
            post_layernorm=nn.LayerNorm(width, 1e-6),
        )
        self.siglip2, self.merger = group(vision_model=tower), Merger(width, vision["out_hidden_size"])
        self.post_init()

    def see(self, patches, shapes):
        vision, tower = self.config.vision_config, self.siglip2.vision_model
        grid = nn.functional.pad(shapes, (1, 0), value=1)
        index, windows = get_vision_window_index(grid, 2, vision["window_size"], vision["patch_size"])
        order = (4 * index[:, None] + torch.arange(4)).flatten()
        quarter = vision["hidden_size"] // vision["num_attention_heads"] // 4
        frequencies = 1e4 ** -(torch.arange(quarter).float() / quarter)
        angles = (get_vision_position_ids(grid, 2)[order, :, None] * frequencies).flatten(1).repeat(1, 2)
        hidden = tower.embeddings.patch_embedding(patches[0])[order]
        for at, layer in enumerate(tower.encoder.layers):
            bounds = get_vision_cu_seqlens(grid) if at in vision["fullatt_block_indexes"] else windows
            segment = torch.bucketize(torch.arange(len(hidden)), bounds, right=True)
            hidden = layer(hidden, segment, position_embeddings=(angles.cos(), angles.sin()))
        return self.merger(tower.post_layernorm(hidden[order.argsort()]))

    def forward(
        self, input_ids, pixel_values=None, spatial_shapes=None, pixel_attention_mask=None, cache=None, **options
    ):
        embeddings = self.model.embed_tokens(input_ids)
        if pixel_values is not None:
            places = (input_ids == self.config.image_token_id)[..., None]
            embeddings = embeddings.masked_scatter(places, self.see(pixel_values, spatial_shapes))
        return super().forward(inputs_embeds=embeddings, cache=cache, **options)
