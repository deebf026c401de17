"""Faults written into a port's code, as a porter would make them. Each replaces some text of one method."""

import inspect
import re
import textwrap
import types
from dataclasses import dataclass
from typing import Any

from .fault import Planted, last_block


@dataclass
class Written:
    architecture: str
    title: str
    # Within the last block. Its `forward` is rewritten.
    module: str
    text: str
    replacement: str
    right_cause: str | None

    def __call__(self, port: Any) -> Planted:
        module = last_block(port).get_submodule(self.module)
        method = inspect.unwrap(type(module).forward)
        source = textwrap.dedent(inspect.getsource(method))
        if self.text not in source:
            raise ValueError(f"{type(module).__name__}.forward no longer has `{self.text}`")
        scope = dict(method.__globals__)
        exec(source.replace(self.text, self.replacement, 1), scope)
        module.forward = types.MethodType(scope["forward"], module)
        return Planted(self.title, self.right_cause, re.escape(f"`{self.module}`"))


GATED = "self.act_fn(self.gate_proj(x)) * self.up_proj(x)"
RESIDUAL = "hidden_states = residual + hidden_states"
VARIANCE = "variance + self.variance_epsilon"
ROTATION = "apply_rotary_pos_emb(query_states, key_states, cos, sin)"
SCALE = "scaling=self.scaling"
NORM, ATTENTION = "post_attention_layernorm", "self_attn"

WRITTEN = [
    Written(
        "llama",
        "activation on the wrong branch",
        "mlp",
        GATED,
        "self.gate_proj(x) * self.act_fn(self.up_proj(x))",
        "swapped",
    ),
    Written(
        "qwen2",
        "activation after the product",
        "mlp",
        GATED,
        "self.act_fn(self.gate_proj(x) * self.up_proj(x))",
        "after the multiplication",
    ),
    Written("mistral", "no gate", "mlp", GATED, "self.act_fn(self.gate_proj(x))", "leaves out the multiplication"),
    Written(
        "smollm3",
        "branches added",
        "mlp",
        GATED,
        "self.act_fn(self.gate_proj(x)) + self.up_proj(x)",
        "an addition for the multiplication",
    ),
    Written("llama", "no residual around attention", "", RESIDUAL, "pass", "leaves out the addition|lacks its input"),
    Written(
        "qwen3",
        "residual taken after the norm",
        "",
        RESIDUAL,
        "hidden_states = self.input_layernorm(residual) + hidden_states",
        "taken after `input_layernorm`",
    ),
    Written(
        "qwen2",
        "residual added twice",
        "",
        RESIDUAL,
        "hidden_states = 2 * residual + hidden_states",
        "the residual .* is 2 times",
    ),
    Written(
        "llama",
        "sum of squares for their mean",
        NORM,
        ".mean(-1, keepdim=True)",
        ".sum(-1, keepdim=True)",
        "module-gain|a sum for the mean",
    ),
    Written(
        "qwen3",
        "variance about the mean",
        NORM,
        "hidden_states.pow(2).mean(-1, keepdim=True)",
        "hidden_states.var(-1, correction=0, keepdim=True)",
        None,
    ),
    Written("mistral", "mean over one element fewer", NORM, VARIANCE, f"48 / 47 * {VARIANCE}", "module-gain"),
    Written(
        "olmo2",
        "norm without its weight",
        NORM,
        "self.weight * hidden_states",
        "hidden_states",
        "ones|leaves out the multiplication",
    ),
    Written("llama", "sine negated", ATTENTION, ROTATION, ROTATION.replace("sin", "-sin"), "rope-direction"),
    Written(
        "qwen2",
        "sine and cosine swapped",
        ATTENTION,
        ROTATION,
        ROTATION.replace("cos, sin", "sin, cos"),
        "rope-direction",
    ),
    Written(
        "qwen3",
        "rotated twice",
        ATTENTION,
        ROTATION,
        f"apply_rotary_pos_emb(*{ROTATION}, cos, sin)",
        "positions.*(twice|double)",
    ),
    Written("gemma", "keys left unrotated", ATTENTION, ROTATION, f"{ROTATION}[0], key_states", "keys are not rotated"),
    Written("smollm3", "RoPE in a layer that has none", ATTENTION, "if self.use_rope:", "if True:", "use_rope|no_rope"),
    Written("phi3", "scale applied twice", ATTENTION, SCALE, f"{SCALE} ** 2", "attention-scale"),
    Written("cohere2", "scale left out", ATTENTION, SCALE, "scaling=1.0", "attention-scale"),
    Written(
        "qwen3",
        "one norm for queries and keys",
        ATTENTION,
        "self.k_norm(",
        "self.q_norm(",
        "k_norm` has the weights of",
    ),
    Written(
        "starcoder2",
        "values from the keys' matrix",
        ATTENTION,
        "self.v_proj(",
        "self.k_proj(",
        "v_proj` has the weights of",
    ),
    Written(
        "phi3", "halves taken in the other order", "mlp", "gate, up_states =", "up_states, gate =", "halves swapped"
    ),
    Written(
        "granite",
        "multiplier on the residual",
        "",
        "residual + hidden_states * self",
        "hidden_states + residual * self",
        "the residual .* is 0.3 times",
    ),
    Written(
        "mixtral",
        "the worst experts chosen",
        "mlp.gate",
        "self.top_k, dim=-1",
        "self.top_k, dim=-1, largest=False",
        None,
    ),
    Written(
        "gemma2",
        "no norm after the MLP",
        "",
        "self.post_feedforward_layernorm(hidden_states)",
        "hidden_states",
        "post_feedforward_layernorm` is skipped",
    ),
    Written("llama", "mean over the tokens", NORM, ".mean(-1,", ".mean(-2,", "the mean over axis -2"),
    Written(
        "mixtral", "softmax over the tokens", "mlp.gate", "float(), dim=-1)", "float(), dim=0)", "softmax over axis -2"
    ),
    Written("qwen2", "root for its inverse", NORM, "torch.rsqrt", "torch.sqrt", "a division for the multiplication"),
    Written(
        "mamba2", "sigmoid for SiLU", "mixer.norm", "nn.functional.silu", "torch.sigmoid", "a sigmoid for the silu"
    ),
    Written(
        "llama",
        "norm after the sum",
        "",
        f"self.{NORM}(hidden_states)\n    hidden_states = self.mlp(hidden_states)\n    {RESIDUAL}",
        f"self.{NORM}(residual + self.mlp(hidden_states))",
        "out of turn, after the addition",
    ),
    Written(
        "olmo2",
        "norm before its branch",
        "",
        "self.mlp(hidden_states)\n    hidden_states = self.post_feedforward_layernorm(hidden_states)",
        "self.mlp(self.post_feedforward_layernorm(hidden_states))",
        "out of turn, before `mlp`",
    ),
    Written(
        "qwen3",
        "norms after RoPE",
        ATTENTION,
        ROTATION,
        "[norm(turned) for norm, turned in zip((self.q_norm, self.k_norm), apply_rotary_pos_emb("
        "*(one(hidden_states).view(hidden_shape).transpose(1, 2) for one in (self.q_proj, self.k_proj)), cos, sin))]",
        "applied after RoPE",
    ),
]
