//! Where the arrays of a Youtu-VL capture lie in the assembled model.

use super::{Capture, one_row};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::tensor::{DType, Tensor};

const BLOCKS: &str = "visual.blocks";
const IMAGE_TOKEN: usize = 128_264;

pub(super) fn lay_out(capture: &mut Capture, checkpoint: &Checkpoint) -> Result<()> {
    for name in ["prefill_logits", "selected_kv", "greedy_tokens"] {
        capture.hold_to(&format!("reuse_{name}"), capture.peek(name));
    }
    let (ids, patches) = (capture.require("expanded_input_ids")?, capture.require("flattened_patches")?);
    let (image, tokens) = (checkpoint.config.or("image_token_id", IMAGE_TOKEN)?, ids.to_indexes());
    let placeholders = (0..tokens.len()).filter(|&at| tokens[at] == image).collect();
    capture.hold_to("placeholder_positions", Some(Tensor::index_vector(placeholders)));
    hold_to_the_window_order(capture, &patches);

    let shapes = capture.require("spatial_shapes")?.to_indexes();
    let grids: Vec<usize> = shapes.chunks_exact(2).flat_map(|shape| [1, shape[0], shape[1]]).collect();
    capture.add("input.image_grid_thw", Tensor::indexes(&[grids.len() / 3, 3], grids));
    capture.add("input.input_ids", one_row(&ids));
    capture.add("input.pixel_values", patches);

    tower(capture, checkpoint)?;
    capture.rename("prepared_embeddings", "text.model.layers.0:input");
    cache(capture, checkpoint)?;
    capture.logits("prefill_logits", "text.lm_head");
    Ok(())
}

/// The order itself is judged where the model applies it, at the first block's input.
fn hold_to_the_window_order(capture: &mut Capture, patches: &Tensor) {
    let Some(order) = capture.peek("window_group_index").map(|order| order.to_indexes()) else { return };
    if order.is_empty()
        || !patches.len().is_multiple_of(order.len())
        || order.iter().any(|&at| at >= order.len())
    {
        return;
    }
    capture.take("window_group_index");
    let groups = patches.reshape(&[order.len(), patches.len() / order.len()]);
    capture.hold_to("patches.window_order", Some(groups.take(&order)));
    let mut reverse: Vec<usize> = (0..order.len()).collect();
    reverse.sort_by_key(|&at| order[at]);
    capture.hold_to("reverse_group_index", Some(Tensor::index_vector(reverse)));
}

fn tower(capture: &mut Capture, checkpoint: &Checkpoint) -> Result<()> {
    let vision = checkpoint.config.section("vision_config")?;
    let full: Vec<usize> = vision.require("fullatt_block_indexes")?;
    let windowed = (0..vision.size("num_hidden_layers")?).find(|block| !full.contains(block));
    for (name, block) in [("window_cu_seqlens", windowed), ("full_cu_seqlens", full.first().copied())] {
        if let Some(block) = block {
            capture.rename(name, &format!("{BLOCKS}.{block}:argument.cu_seqlens"));
        }
    }
    if let Some(angles) = capture.take("vision_rope.freqs").filter(|angles| angles.len() > 0) {
        capture.add(&format!("{BLOCKS}.0:argument.position_embeddings"), cosines_then_sines(&angles));
    }
    capture.rename("patch_projection", &format!("{BLOCKS}.0:input"));
    for name in capture.names() {
        if let ["layer", block, "window" | "full"] = name.split('.').collect::<Vec<_>>()[..] {
            capture.rename(&name, &format!("{BLOCKS}.{block}"));
        }
    }
    capture.rename("post_layernorm", "visual.merger.post_layernorm");
    capture.rename("merger.window_order", "visual.merger");
    capture.rename("merger.restored_order", "visual:pooler_output");
    Ok(())
}

/// Each angle turns a channel in both halves of a head.
fn cosines_then_sines(angles: &Tensor) -> Tensor {
    let (values, width) = (angles.to_f64(), angles.width());
    let table = values.chunks(width).flat_map(|row| {
        [f64::cos, f64::cos, f64::sin, f64::sin]
            .into_iter()
            .flat_map(move |of| row.iter().map(move |&angle| of(angle)))
    });
    Tensor::new(&[values.len() / width, 4 * width], table.collect()).cast(DType::F32)
}

/// Row 0 of a layer starts with the latent. Row 1 ends with the rotated key, its pairs side by side.
fn cache(capture: &mut Capture, checkpoint: &Checkpoint) -> Result<()> {
    let Some(selected) = capture.take("selected_kv") else { return Ok(()) };
    let text = checkpoint.text_config()?;
    let (latent, rotated) = (text.size("kv_lora_rank")?, text.size("qk_rope_head_dim")?);
    let wanted = [text.size("num_hidden_layers")?, 2, latent + rotated];
    if selected.shape() != wanted || !rotated.is_multiple_of(2) {
        refuse!("`selected_kv` is {:?}, and this model's is {wanted:?}. Check --model.", selected.shape());
    }
    for layer in 0..wanted[0] {
        let row = |row: usize| selected.slice(0, layer..layer + 1).slice(1, row..row + 1);
        let halves = row(1).slice(2, latent..latent + rotated).reshape(&[rotated / 2, 2]).permute(&[1, 0]);
        capture.add(&format!("kv.{layer}.key"), row(0).slice(2, 0..latent).reshape(&[1, 1, 1, latent]));
        capture.add(&format!("kv.{layer}.value"), halves.reshape(&[1, 1, 1, rotated]));
    }
    Ok(())
}
