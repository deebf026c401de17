//! Every fault: what it changes, and where it first shows.

use ndarray::Array2;

use super::{Earlier, Effect, Fault, Kind, steps};
use crate::plan::Holds;
use crate::ports::iree::blocks::{Accumulator, Activation, Frequencies, Norm, Pairing};
use crate::ports::iree::decoder::positions::{Causality, Routing};
use crate::ports::iree::decoder::{EMBEDDING, Mixer, Sharing};
use crate::ports::iree::families::llava;
use crate::ports::iree::media::{Filter, Packing, Processor, Ties, Views};
use crate::ports::iree::vision::{Geometry, Projection, Reach, Tower};
use crate::ports::iree::{Model, Spec};
use crate::tensor::{DType, Tensor};

const RESIZED: &str = "image.*.resized";
const FIRST_TEXT: &str = "text.layer.0";
const FIRST_VISION: &str = "vision.layer.0";
const FIRST_SUM: &str = "text.deepstack.0";
const DECODE: &str = "decode.*";

const fn fault(
    name: &'static str,
    summary: &'static str,
    first_stage: fn(&Spec) -> Option<String>,
    effect: Effect,
) -> Fault {
    Fault { name, summary, kind: Kind::Function, dtype: DType::F32, first_stage, effect }
}

fn is_resized(holds: &Holds) -> bool {
    matches!(holds, Holds::Resized { .. })
}

fn is_features(holds: &Holds) -> bool {
    *holds == Holds::Features
}

const fn precision(dtype: DType, fault: Fault) -> Fault {
    Fault { kind: Kind::Precision, dtype, ..fault }
}

const fn slot(fault: Fault) -> Fault {
    Fault { kind: Kind::Slot, ..fault }
}

use Effect::{Decode, Edit, Output};

#[rustfmt::skip]
pub static FAULTS: [Fault; 42] = [
    fault("exif-ignored", "the orientation tag is not applied",
        |spec| at(spec.vision.is_some(), RESIZED), Edit(|spec| processors(spec, |images| images.apply_exif = false))),
    fault("channel-order", "BGR for RGB",
        |spec| at(spec.vision.is_some(), RESIZED), Output(is_resized, swap_red_and_blue)),
    fault("resize-rounding", "ties are rounded up, not to even",
        |spec| at(spec.vision.as_ref()?.images.sizing.rounds_to_nearest(), RESIZED), Edit(|spec| processors(spec, |images| images.ties = Ties::Up))),
    fault("resize-filter", "bilinear for bicubic, or the reverse",
        |spec| at(spec.vision.is_some(), RESIZED), Edit(|spec| processors(spec, other_filter))),
    fault("normalise-constants", "the class's default mean and std, not the checkpoint's",
        |spec| spec.vision.as_ref().and_then(|vision| at((vision.images.mean, vision.images.std) != vision.images.class_defaults, "patches")),
        Edit(|spec| processors(spec, |images| (images.mean, images.std) = images.class_defaults))),
    fault("patch-channel-order", "(c, dy, dx) for (dy, dx, c), or the reverse",
        |spec| at(is_packed(spec), "patches"),
        Edit(|spec| processors(spec, |images| if let Packing::Rows { channel_last, .. } = &mut images.packing { *channel_last ^= true }))),
    fault("patch-row-order", "patches in raster order, not in merge groups",
        |spec| at(is_packed(spec), "patches"),
        Edit(|spec| processors(spec, |images| if let Packing::Rows { group, .. } = &mut images.packing { *group = 1 }))),
    fault("full-attention-everywhere", "window blocks attend to the whole picture",
        |spec| first_block(spec, Reach::Window), Edit(|spec| change_reach(spec, Reach::Window, Reach::Frame))),
    fault("window-attention-everywhere", "full blocks are never selected",
        |spec| first_block(spec, Reach::Frame).filter(|_| has_windows(spec)), Edit(|spec| change_reach(spec, Reach::Frame, Reach::Window))),
    fault("images-not-isolated", "one picture attends to another",
        |spec| first_block(spec, Reach::Frame).filter(|_| is_packed(spec)), Edit(|spec| change_reach(spec, Reach::Frame, Reach::Request))),
    fault("frames-not-isolated", "one segment for all of a video's frames",
        |spec| spec.vision.as_ref()?.video.as_ref().and(first_block(spec, Reach::Frame)), Edit(|spec| change_reach(spec, Reach::Frame, Reach::Clip))),
    fault("window-restore", "the window permutation is applied again, not inverted",
        |spec| at(has_windows(spec), "vision.features"),
        Output(is_features, |_, earlier, _| earlier[&Holds::Merger].take(&earlier[&Holds::WindowIndex].to_indexes()))),
    fault("rope-missing", "queries and keys are not rotated",
        first_rotation, Edit(|spec| change_pairing(spec, |_| Pairing::None))),
    fault("rope-pairing", "adjacent pairs for half-split ones, or the reverse",
        first_rotation, Edit(|spec| change_pairing(spec, |own| if own == Pairing::HalfSplit { Pairing::Adjacent } else { Pairing::HalfSplit }))),
    fault("rope-theta", "the default theta, not the config's",
        |spec| at(spec.decoder.rope.theta != 1e4, FIRST_TEXT), Edit(|spec| spec.decoder.rope.theta = 1e4)),
    precision(DType::F32, fault("rope-low-precision", "positions and frequencies are held in bf16",
        |_| at(true, FIRST_TEXT), Edit(|spec| spec.decoder.rope.precision = DType::Bf16))),
    fault("activation", "erf GELU for an approximation, or GELU for SiLU",
        first_layer, Edit(other_activation)),
    fault("norm-epsilon", "1e-5 for 1e-6, or the reverse",
        first_layer, Edit(other_epsilon)),
    fault("attention-scale", "the scale comes from the model's width, not the head's",
        first_layer, Edit(scale_from_width)),
    fault("gqa-order", "KV heads are tiled, not repeated",
        |spec| at(matches!(&spec.decoder.mixer, Mixer::Grouped(grouped) if (2..spec.decoder.heads).contains(&grouped.kv_heads)), FIRST_TEXT),
        Edit(|spec| if let Mixer::Grouped(grouped) = &mut spec.decoder.mixer { grouped.sharing = Sharing::Tiled })),
    fault("bias-dropped", "a bias is not loaded",
        |spec| first_layer(spec).filter(|_| spec.vision.is_some() || matches!(&spec.decoder.mixer, Mixer::Grouped(grouped) if grouped.query.bias)),
        Edit(drop_bias)),
    fault("class-token", "the class token is appended, not prepended",
        |spec| at(matches!(&tower(spec)?.geometry, Geometry::Tiles(tiles) if tiles.class_token.is_some()), "vision.embed"),
        Edit(|spec| edit_tower(spec, |tower| if let Geometry::Tiles(tiles) = &mut tower.geometry {
            tiles.class_token.iter_mut().for_each(|token| token.first = false);
        }))),
    fault("feature-layer", "the features come from the layer before the right one",
        |spec| at(tower(spec)?.merger.sources.iter().any(|&state| state > 0), "vision.merger"),
        Edit(steps::merge_earlier_states)),
    fault("position-table", "the position table is resized with its edges aligned, not its corners",
        |spec| at(steps::position_table(spec).is_some(), "vision.embed"), Edit(steps::align_table_at_edges)),
    fault("deepstack-dropped", "the first deepstack feature is not added",
        |spec| at(steps::adds_feature(spec, 0), FIRST_SUM),
        Output(|holds| *holds == Holds::DeepstackSum { index: 0 }, |_, earlier, _| earlier[&Holds::Layer { index: 0 }].clone())),
    fault("deepstack-layer", "the first two deepstack features are each added at the other's layer",
        |spec| at(steps::adds_feature(spec, 1), FIRST_SUM), Edit(steps::swap_features)),
    fault("mrope-sections", "each M-RoPE axis has one run of frequencies, where the axes should take turns",
        |spec| at(spec.decoder.rope.sharing == Frequencies::InTurn, FIRST_TEXT), Edit(|spec| spec.decoder.rope.sharing = Frequencies::InRuns)),
    fault("qk-norm-skipped", "queries and keys are not normalised",
        |spec| at(matches!(&spec.decoder.mixer, Mixer::Grouped(grouped) if grouped.head_norms.is_some()), FIRST_TEXT),
        Edit(|spec| if let Mixer::Grouped(grouped) = &mut spec.decoder.mixer { grouped.head_norms = None })),
    fault("extra-norm", "the tower's last norm is applied to the features",
        |spec| at(!tower(spec)?.merger.sources.is_empty(), "vision.merger"),
        Edit(|spec| edit_tower(spec, |tower| tower.merger.norm = Some(llava::unused_norm(tower))))),
    fault("extra-projection", "a projector follows a merger that needs none",
        |spec| at(has_windows(spec) && tower(spec)?.norm.is_some(), "vision.features"), Output(is_features, project_again)),
    fault("position-routing", "M-RoPE positions for a 1D model, or the reverse",
        |spec| at(spec.vision.is_some(), "position_ids"),
        Edit(|spec| spec.routing = if spec.routing == Routing::Spatial { Routing::Sequential } else { Routing::Spatial })),
    fault("placeholder-count", "one tile's placeholders for all of a picture's tiles",
        |spec| at(matches!(spec.vision.as_ref()?.images.sizing.largest().views, Views::TilesAndOverview(_)), "input_ids"),
        Edit(|spec| spec.vision.iter_mut().for_each(|vision| vision.placed_views = 1))),
    fault("mask-from-positions", "the causal mask is built from M-RoPE positions",
        |spec| at(spec.routing == Routing::Spatial, FIRST_TEXT), Edit(|spec| spec.causality = Causality::Position)),
    fault("tied-head", "the head is tied to the embedding although it has weights of its own",
        |spec| at(spec.decoder.head.name != EMBEDDING, "logits"), Edit(|spec| spec.decoder.head.name = EMBEDDING.into())),
    precision(DType::Bf16, fault("bf16-accumulator", "a matmul's partial sums are rounded to 16 bits",
        |spec| at(true, if spec.vision.is_some() { "vision.embed" } else { FIRST_TEXT }),
        Edit(|spec| spec.accumulators.matmul = Accumulator::Compute))),
    precision(DType::Bf16, fault("softmax-low-precision", "the softmax's denominator is summed in 16 bits",
        first_layer, Edit(|spec| spec.accumulators.softmax = Accumulator::Compute))),
    precision(DType::F16, fault("f16-overflow", "a decoder norm's sum of squares is held in f16",
        |_| at(true, FIRST_TEXT), Edit(|spec| decoder_norms(spec).into_iter().for_each(|norm| norm.squares = Accumulator::Compute)))),
    slot(fault("mrope-delta-lost", "decode ignores the M-RoPE delta",
        |spec| at(spec.routing == Routing::Spatial, DECODE), Decode(|rows, _| rows.iter_mut().for_each(|row| row.delta = 0)))),
    slot(fault("mrope-delta-shared", "the latest request's M-RoPE delta serves every slot",
        |spec| at(spec.routing == Routing::Spatial, DECODE), Decode(|rows, _| {
            let latest = rows.iter().max_by_key(|row| row.request).map_or(0, |row| row.delta);
            rows.iter_mut().for_each(|row| row.delta = latest);
        }))),
    slot(fault("cache-write-lost", "prefill computes its keys and values, and never writes them to the cache",
        |_| at(true, "kv.0.key"), Edit(steps::lose_prefill_writes))),
    slot(fault("stale-slot", "a reused slot keeps its last request's length",
        |_| at(true, DECODE), Decode(|rows, history| for row in rows {
            row.visible = *history.entry(row.slot).and_modify(|filled| *filled = row.visible.max(*filled)).or_insert(row.visible);
        }))),
    slot(fault("padding-unmasked", "decode attends as far as the longest request in the batch",
        |_| at(true, DECODE), Decode(|rows, _| {
            let longest = rows.iter().map(|row| row.visible).max().unwrap_or(0);
            rows.iter_mut().for_each(|row| row.visible = longest);
        }))),
];

fn at(applies: bool, stage: &str) -> Option<String> {
    applies.then(|| stage.to_owned())
}

fn tower(spec: &Spec) -> Option<&Tower> {
    spec.vision.as_ref().map(|vision| &vision.tower)
}

fn is_packed(spec: &Spec) -> bool {
    tower(spec).is_some_and(|tower| matches!(tower.geometry, Geometry::Packed(_)))
}

fn has_windows(spec: &Spec) -> bool {
    tower(spec).is_some_and(Tower::has_windows)
}

fn first_layer(spec: &Spec) -> Option<String> {
    at(true, if spec.vision.is_some() { FIRST_VISION } else { FIRST_TEXT })
}

fn first_rotation(spec: &Spec) -> Option<String> {
    at(true, if is_packed(spec) { FIRST_VISION } else { FIRST_TEXT })
}

fn first_block(spec: &Spec, reach: Reach) -> Option<String> {
    tower(spec)?.reaches.iter().position(|&own| own == reach).map(|layer| format!("vision.layer.{layer}"))
}

fn edit_tower(spec: &mut Spec, edit: impl FnOnce(&mut Tower)) {
    if let Some(vision) = &mut spec.vision {
        edit(&mut vision.tower);
    }
}

fn processors(spec: &mut Spec, edit: impl Fn(&mut Processor)) {
    if let Some(vision) = &mut spec.vision {
        edit(&mut vision.images);
        vision.video.iter_mut().for_each(|video| edit(&mut video.processor));
    }
}

fn other_filter(images: &mut Processor) {
    images.filter = if images.filter == Filter::Bicubic { Filter::Bilinear } else { Filter::Bicubic };
}

fn change_reach(spec: &mut Spec, from: Reach, to: Reach) {
    edit_tower(spec, |tower| {
        tower.reaches.iter_mut().filter(|reach| **reach == from).for_each(|reach| *reach = to)
    });
}

// The faults below edit the first component that has the part: the tower, or else the decoder.

fn change_pairing(spec: &mut Spec, change: fn(Pairing) -> Pairing) {
    let rope = match spec.vision.as_mut().map(|vision| &mut vision.tower.geometry) {
        Some(Geometry::Packed(packed)) => &mut packed.rope,
        _ => &mut spec.decoder.rope,
    };
    rope.pairing = change(rope.pairing);
}

fn other_activation(spec: &mut Spec) {
    let mlp = spec.vision.as_mut().map_or(&mut spec.decoder.mlp, |vision| &mut vision.tower.block.mlp);
    mlp.activation = if mlp.activation == Activation::Gelu { Activation::GeluTanh } else { Activation::Gelu };
}

fn decoder_norms(spec: &mut Spec) -> [&mut Norm; 2] {
    [&mut spec.decoder.norm1, &mut spec.decoder.norm2]
}

fn other_epsilon(spec: &mut Spec) {
    let swap = |norm: &mut Norm| norm.epsilon = if norm.epsilon == 1e-5 { 1e-6 } else { 1e-5 };
    match spec.vision.as_mut().map(|vision| &mut vision.tower.block) {
        Some(block) => [&mut block.norm1, &mut block.norm2].map(swap),
        None => decoder_norms(spec).map(swap),
    };
}

fn scale_from_width(spec: &mut Spec) {
    match &mut spec.vision {
        Some(vision) => vision.tower.block.scale = (vision.tower.width() as f64).powf(-0.5),
        None => spec.decoder.scale = (spec.decoder.width as f64).powf(-0.5),
    }
}

fn drop_bias(spec: &mut Spec) {
    match (&mut spec.vision, &mut spec.decoder.mixer) {
        (Some(vision), _) => vision.tower.block.projection.bias = false,
        (None, Mixer::Grouped(grouped)) => grouped.query.bias = false,
        (None, Mixer::Latent(_)) => {}
    }
}

fn swap_red_and_blue(pixels: &Tensor, _: &Earlier, _: &Model) -> Tensor {
    Tensor::new(
        pixels.shape(),
        pixels.bytes().as_chunks().0.iter().flat_map(|&[red, green, blue]| [blue, green, red]).collect(),
    )
}

/// The checkpoint has no projector, so a loader that expects one finds the merger's last layer.
fn project_again(features: &Tensor, _: &Earlier, model: &Model) -> Tensor {
    let Some(Projection::Mlp(mlp)) = tower(&model.spec).map(|tower| &tower.merger.projection) else {
        return features.clone();
    };
    let (weight, width) = (model.weights.get(&format!("{}.weight", mlp.down.name)), features.width());
    let matrix = |tensor: &Tensor| {
        Array2::from_shape_fn((tensor.shape()[0], width), |(row, column)| {
            tensor.at(row * tensor.width() + column % tensor.width())
        })
    };
    Tensor::new(features.shape(), matrix(features).dot(&matrix(weight).t()).iter().copied().collect())
        .cast(features.dtype())
}
