//! The port's host code against transformers, over generated sizes.

use std::ffi::CString;

use proptest::prelude::*;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use super::{noise, seeded, shallow};
use crate::files::digest;
use crate::limits::PATCHES_PER_REQUEST;
use crate::ports::iree::families::qwen::SmartResize;
use crate::ports::iree::families::youtu::PatchCap;
use crate::ports::iree::media::{Filter, Size, Sizing, Ties, resize};
use crate::ports::iree::vision::Geometry;
use crate::ports::iree::vision::plan::{Grid, Plan, inverse};
use crate::ports::iree::{SpecOptions, Vision};
use crate::references::oracle::Interpreter;
use crate::tensor::{DType, Tensor};

/// Runs Python that sets `answer`, with `data` as its bytes.
fn python<T: DeserializeOwned>(code: &str, data: &[u8]) -> T {
    Interpreter::get().unwrap();
    let code =
        CString::new(format!("import hashlib, json, torch\n{code}\nanswer = json.dumps(answer)")).unwrap();
    Python::attach(|py| {
        let scope = pyo3::types::PyDict::new(py);
        scope.set_item("data", data).unwrap();
        py.run(&code, Some(&scope), None).unwrap();
        serde_json::from_str(&scope.get_item("answer").unwrap().unwrap().extract::<String>().unwrap())
            .unwrap()
    })
}

/// Tiny, ordinary, or on or midway between two multiples of 28.
fn edge() -> impl Strategy<Value = usize> {
    prop_oneof![1..60_usize, 1..6000_usize, (1..200_usize).prop_map(|halves| halves * 14)]
}

fn vision(family: &str) -> Vision {
    shallow(family, DType::F32).1.spec.vision.unwrap()
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn resized_pixels_are_bit_equal(from in [1..300_usize, 1..300], to in [1..200_usize, 1..200], filter in 1..=3_usize, seed: u64) {
        let levels: Vec<u8> = noise(seed, from[0] * from[1] * 3).into_iter().map(|value| (128.0 + 90.0 * value) as u8).collect();
        let expected: String = python(&format!(
            "from transformers.image_processing_backends import TorchvisionBackend, SizeDict\n\
             pixels = torch.tensor(list(data), dtype=torch.uint8).reshape(*{from:?}, 3).permute(2, 0, 1).contiguous()\n\
             pixels = TorchvisionBackend().resize(pixels, SizeDict(height={}, width={}), {filter})\n\
             answer = hashlib.sha256(pixels.permute(1, 2, 0).numpy().tobytes()).hexdigest()", to[0], to[1]), &levels);
        let filter = [Filter::Lanczos, Filter::Bilinear, Filter::Bicubic][filter - 1];
        let resized = resize::resize(&Tensor::new(&[from[0], from[1], 3], levels), Size { height: to[0], width: to[1] }, filter).unwrap();
        prop_assert_eq!(digest::of(resized.bytes()), expected);
    }

    #[test]
    fn smart_resize_gives_the_same_size_or_the_same_refusal(
        edges in [edge(), edge()],
        min_pixels in 1..200_000_usize,
        max_pixels in 3136..13_000_000_usize,
    ) {
        let [height, width] = edges;
        let expected: Option<[usize; 2]> = python(&format!(
            "from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize\n\
             try: answer = smart_resize({height}, {width}, 28, {min_pixels}, {max_pixels})\n\
             except ValueError: answer = None"), &[]);
        let layout = SmartResize { factor: 28, min_pixels, max_pixels }.layout(Size { height, width }, Ties::ToEven);
        prop_assert_eq!(layout.ok().map(|layout| [layout.resized().height, layout.resized().width]), expected);
    }
}

#[test]
fn a_qwen3_video_gets_the_same_size_or_the_same_refusal() {
    let sizing = vision("qwen3_vl").video.unwrap().processor.sizing;
    proptest!(seeded(200), |(height in edge(), width in edge(), frames in prop_oneof![1..5_usize, 1..=768_usize])| {
        let expected: Option<[usize; 2]> = python(&format!(
            "from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize\n\
             try: answer = smart_resize({frames}, {height}, {width}, 2, 32, 4096, 25165824)\n\
             except ValueError: answer = None"), &[]);
        let layout = sizing.for_frames(frames).unwrap().layout(Size { height, width }, Ties::ToEven);
        prop_assert_eq!(layout.ok().map(|layout| [layout.resized().height, layout.resized().width]), expected);
    });
}

#[test]
fn the_window_plan_is_transformers_own() {
    let tower = vision("qwen2_5_vl").tower;
    proptest!(seeded(96), |(groups in prop::collection::vec([1..4_usize, 1..20, 1..20], 1..4), merge in 1..4_usize, window in 1..9_usize)| {
        let mut tower = tower.clone();
        let Geometry::Packed(packed) = &mut tower.geometry else { unreachable!() };
        (packed.merge, packed.window) = (merge, Some(window));
        let sizes: Vec<_> = groups.iter().map(|[frames, height, width]| [*frames, height * merge, width * merge]).collect();
        let expected: [Vec<usize>; 4] = python(&format!(
            "from transformers import vision_utils as v\n\
             grid = torch.tensor({sizes:?})\n\
             index, bounds = v.get_vision_window_index(grid, {merge}, {window} * {merge} * 14, 14)\n\
             answer = [t.tolist() for t in (index, index.argsort(), bounds, v.get_vision_cu_seqlens(grid))]"), &[]);
        let grids: Vec<Grid> = sizes.iter().map(|&[frames, height, width]| Grid { frames, height, width }).collect();
        let plan = Plan::new(&tower, &grids).unwrap();
        prop_assert_eq!([plan.window_index.clone(), inverse(&plan.window_index), plan.window_bounds, plan.frame_bounds], expected);
    });
}

#[test]
fn youtu_grids_and_windows_are_the_published_ones() {
    let youtu = vision("youtu_vl");
    let grid = |height, width, cap| {
        youtu.grid(
            &PatchCap { patch: 16, group: 2, cap }.layout(Size { height, width }, Ties::ToEven).unwrap(),
        )
    };
    for (height, width, uncapped, capped) in [
        (224, 224, [14, 14], [14, 14]),
        (336, 336, [22, 22], [16, 16]),
        (480, 640, [30, 40], [14, 18]),
        (3000, 4000, [166, 220], [12, 16]),
    ] {
        assert_eq!(
            [36864, 256].map(|cap| grid(height, width, cap)).map(|grid| [grid.height, grid.width]),
            [uncapped, capped]
        );
    }
    assert_eq!(
        Plan::new(&youtu.tower, &[grid(336, 336, 36864)]).unwrap().window_bounds,
        [0, 256, 352, 448, 484]
    );
    assert_eq!(
        Plan::new(&youtu.tower, &[grid(480, 640, 36864)]).unwrap().window_bounds,
        [0, 256, 512, 640, 864, 1088, 1200]
    );
}

#[test]
fn one_patch_over_the_limit_is_refused_before_allocation() {
    let mut tower = vision("youtu_vl").tower;
    let Geometry::Packed(packed) = &mut tower.geometry else { unreachable!() };
    packed.merge = 1;
    let plan = |height, width| {
        Plan::new(&tower, &[Grid { frames: 1, height, width }])
            .map(|plan| plan.rows())
            .map_err(|error| error.to_string())
    };
    assert_eq!(plan(1, PATCHES_PER_REQUEST), Ok(PATCHES_PER_REQUEST));
    assert!(plan(1, PATCHES_PER_REQUEST + 1).unwrap_err().contains("65537 patches"));
    // No machine could allocate these, so a refusal shows that nothing was.
    assert!(plan(1 << 24, 1 << 24).unwrap_err().contains("the limit is 65536"));
    assert!(plan(usize::MAX, 2).unwrap_err().contains("too many"));
}

#[test]
fn the_worst_picture_reaches_the_floor_and_none_passes_it() {
    let edges: Vec<usize> =
        (1..=130).chain((140..=4200).step_by(7)).chain([3072, 3584, 6000, 11000, 20000, 100_000]).collect();
    let worst = |vision: &Vision| {
        let layouts = edges.iter().flat_map(|&height| {
            edges
                .iter()
                .flat_map(move |&width| vision.images.sizing.layout(Size { height, width }, Ties::ToEven))
        });
        (
            layouts.map(|layout| vision.expanded_tokens(&layout)).max().unwrap(),
            vision.expanded_tokens(&vision.images.sizing.largest()),
        )
    };
    for (family, floor) in [
        ("qwen2_5_vl", 16384),
        ("qwen2_vl", 16384),
        ("qwen3_vl", 16384),
        ("youtu_vl", 9216),
        ("llava", 36),
        ("smolvlm", 58),
    ] {
        assert_eq!(worst(&vision(family)), (floor, floor), "{family}");
    }
    let (checkpoint, model) = shallow("youtu_vl", DType::F32);
    assert_eq!(
        worst(&model.family.vision(&checkpoint, SpecOptions { max_patches: Some(256) }).unwrap().unwrap()),
        (64, 64)
    );
    // Under a small area bound, a thin picture rounds past it.
    let mut small = vision("qwen2_vl");
    small.images.sizing =
        std::sync::Arc::new(SmartResize { factor: 28, min_pixels: 3136, max_pixels: 50 * 784 });
    assert_eq!(worst(&small), (100, 100));
}
