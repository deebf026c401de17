"""The vision side of a test checkpoint's modelling code, with the module paths that Youtu-VL's weights name."""

import torch
from torch import nn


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


def windows(height, width, side):
    """The merge groups of one picture, window by window."""
    groups = torch.arange(height * width).reshape(height, width)
    return [window.flatten() for band in groups.split(side) for window in band.split(side, 1)]


class Seeing:
    def add_tower(self, vision):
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
        groups, places, side = [], [], vision["window_size"] // vision["patch_size"] // 2
        for height, width in shapes.tolist():
            start = sum(map(len, groups))
            groups += [start + window for window in windows(height // 2, width // 2, side)]
            raster = torch.cartesian_prod(torch.arange(height), torch.arange(width))
            places.append(raster.reshape(height // 2, 2, width // 2, 2, 2).transpose(1, 2).reshape(-1, 2))
        order = (4 * torch.cat(groups)[:, None] + torch.arange(4)).flatten()
        quarter = vision["hidden_size"] // vision["num_attention_heads"] // 4
        frequencies = 1e4 ** -(torch.arange(quarter).float() / quarter)
        angles = (torch.cat(places)[order, :, None] * frequencies).flatten(1).repeat(1, 2)
        hidden = tower.embeddings.patch_embedding(patches[0])[order]
        for at, layer in enumerate(tower.encoder.layers):
            is_full = at in vision["fullatt_block_indexes"]
            lengths = shapes.prod(1) if is_full else torch.tensor([4 * len(window) for window in groups])
            hidden = layer(hidden, torch.repeat_interleave(lengths), position_embeddings=(angles.cos(), angles.sin()))
        return self.merger(tower.post_layernorm(hidden[order.argsort()]))

    def embed(self, input_ids, pixel_values, spatial_shapes):
        embeddings = self.model.embed_tokens(input_ids)
        if pixel_values is None:
            return embeddings
        places = input_ids == self.config.image_token_id
        places = places if places.any() else input_ids == self.config.video_token_id
        return embeddings.masked_scatter(places[..., None], self.see(pixel_values, spatial_shapes))
