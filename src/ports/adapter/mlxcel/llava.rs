//! Where the arrays of a LLaVA capture lie in transformers' model.

use super::{Capture, one_row};
use crate::error::Result;

const BLOCKS: &str = "model.vision_tower.encoder.layers";
const FIRST_BLOCK: [(&str, &str); 11] = [
    ("layer_norm1", "layer_norm1"),
    ("q_proj", "self_attn.q_proj"),
    ("k_proj", "self_attn.k_proj"),
    ("v_proj", "self_attn.v_proj"),
    ("attention_context", "self_attn.out_proj:input"),
    ("attention_output", "self_attn.out_proj"),
    ("attention_residual", "layer_norm2:input"),
    ("layer_norm2", "layer_norm2"),
    ("mlp_fc1", "mlp.fc1"),
    ("mlp_activation", "mlp.activation_fn"),
    ("mlp_fc2", "mlp.fc2"),
];

pub(super) fn lay_out(capture: &mut Capture) -> Result<()> {
    let ids = one_row(&capture.require("expanded_token_ids")?);
    for (name, argument) in [("positions", "input.position_ids"), ("attention_mask", "input.attention_mask")]
    {
        if let Some(tensor) = capture.peek(name).filter(|tensor| tensor.len() == ids.len()) {
            capture.take(name);
            capture.add(argument, one_row(&tensor));
        }
    }
    capture.add("input.input_ids", ids);
    // A case with no picture has no tower.
    capture.rename("processor_pixel_values", "input.pixel_values");
    capture.hold_to("vision_block0_output", capture.peek("vision_hidden_state_01"));
    for (part, module) in FIRST_BLOCK {
        capture.rename(&format!("vision_block0_{part}"), &format!("{BLOCKS}.0.{module}"));
    }
    for name in capture.names() {
        match name.strip_prefix("vision_hidden_state_").and_then(|number| number.parse::<usize>().ok()) {
            Some(0) => capture.rename(&name, &format!("{BLOCKS}.0:input")),
            Some(after) => capture.rename(&name, &format!("{BLOCKS}.{}", after - 1)),
            None => {}
        }
    }
    capture.rename("selected_vision_features", "model.multi_modal_projector:input");
    capture.rename("projected_image_features", "model.multi_modal_projector");
    capture.rename("merged_embeddings", "model.language_model.layers.0:input");
    capture.logits("first_prefill_logits", "lm_head");
    Ok(())
}
