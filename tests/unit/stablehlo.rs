//! The emitted StableHLO, pinned. Review a change with `cargo insta review`.

use std::collections::HashSet;

use super::shallow;
use crate::ports::iree::blocks::Kernels;
use crate::ports::iree::hlo::Tile;
use crate::ports::iree::runtime::{DeviceKind, Target};
use crate::ports::iree::vision::Reach;
use crate::tensor::DType;

const NATIVE: Kernels =
    Kernels { weight_tile: Some(Tile { rows: 16, columns: 2 }), multiplies_in_f32: false };

#[test]
fn every_stage_is_emitted_as_reviewed() {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(concat!(env!("CARGO_MANIFEST_DIR"), "/golden/stablehlo"));
    settings.set_prepend_module_to_snapshot(false);
    let _guard = settings.bind_to_scope();
    let mut seen = HashSet::new();
    for (family, dtype) in [
        ("qwen2_5_vl", DType::F32),
        ("qwen2_vl", DType::F32),
        ("youtu_vl", DType::Bf16),
        ("llava", DType::F32),
        ("smolvlm", DType::F32),
        ("qwen3_vl", DType::F32),
    ] {
        let spec = shallow(family, dtype).1.spec;
        let graphs = spec.smallest_graphs(dtype, &|_| DType::Bf16, NATIVE).unwrap();
        let new = graphs.into_iter().filter(|(_, module)| seen.insert(module.text.clone()));
        let text: String =
            new.map(|(stage, module)| format!("// {}\n{}\n", stage.title(&spec), module.text)).collect();
        insta::assert_snapshot!(format!("{family}_{dtype}"), text);
    }
}

#[test]
fn the_identity_follows_the_spec_the_dtype_the_flags_and_the_contract() {
    let target = Target { device: DeviceKind::LocalTask, extra_flags: Vec::new(), contract_version: 1 };
    let identity = |edit: &dyn Fn(&mut crate::ports::iree::Model), target: &Target| {
        let (_checkpoint, mut model) = shallow("youtu_vl", DType::F32);
        edit(&mut model);
        model.identity(target).unwrap()
    };
    let identities = [
        identity(&|_| {}, &target),
        identity(&|model| model.dtype = DType::Bf16, &target),
        identity(&|model| model.spec.vision.as_mut().unwrap().tower.reaches.swap(0, 1), &target),
        identity(&|model| model.spec.vision.as_mut().unwrap().tower.reaches.fill(Reach::Frame), &target),
        identity(&|model| model.spec.vision.as_mut().unwrap().image_token = 1, &target),
        identity(
            &|model| model.spec.decoder.rope.pairing = crate::ports::iree::blocks::Pairing::HalfSplit,
            &target,
        ),
        identity(&|_| {}, &Target { extra_flags: vec!["--iree-opt-level=O2".into()], ..target.clone() }),
        identity(&|_| {}, &Target { contract_version: 2, ..target.clone() }),
    ];
    assert_eq!(identities.iter().collect::<HashSet<_>>().len(), identities.len());
    assert_eq!(identities[0], identity(&|_| {}, &target));
}

#[test]
fn a_target_without_16_bit_instructions_multiplies_in_f32() {
    let widens = |device, dtype, flag: &str| {
        let extra_flags = vec![format!("--iree-llvmcpu-target-{flag}")];
        Target { device, extra_flags, contract_version: 1 }.kernels(dtype).multiplies_in_f32
    };
    for flag in ["cpu=haswell", "cpu=x86-64-v3", "cpu-features=+avx2,+fma,-avx512bf16"] {
        assert!(widens(DeviceKind::LocalTask, DType::Bf16, flag), "{flag}");
        assert!(widens(DeviceKind::LocalSync, DType::F16, flag), "{flag}");
        assert!(!widens(DeviceKind::LocalTask, DType::F32, flag), "{flag}");
        assert!(!widens(DeviceKind::Cuda, DType::Bf16, flag), "{flag}");
    }
    assert!(!widens(DeviceKind::LocalTask, DType::Bf16, "cpu-features=+avx512f,+avx512bf16"));
}

#[test]
fn multiplying_in_f32_leaves_no_16_bit_product_and_keeps_every_rounding() {
    let (_checkpoint, model) = shallow("youtu_vl", DType::Bf16);
    let text = |kernels| -> String {
        let graphs = model.spec.smallest_graphs(DType::Bf16, &|_| DType::Bf16, kernels).unwrap();
        graphs.into_iter().map(|(_, module)| module.text).collect()
    };
    let (native, widened) = (text(NATIVE), text(Kernels { multiplies_in_f32: true, ..NATIVE }));
    let is_narrow_product = |line: &str| line.contains("dot_general") && line.contains("bf16");
    assert!(native.lines().any(is_narrow_product));
    assert!(!widened.lines().any(is_narrow_product));
    assert_eq!(native.matches("reduce_precision").count(), widened.matches("reduce_precision").count());
}

#[test]
fn multiplying_in_f32_adds_no_wait_to_a_decode_step() {
    let (_checkpoint, model) = shallow("llama", DType::Bf16);
    let waits = |dtype, multiplies_in_f32| -> Vec<usize> {
        let kernels = Kernels { multiplies_in_f32, ..NATIVE };
        let graphs = model.spec.smallest_graphs(dtype, &|_| DType::Bf16, kernels).unwrap();
        let decoding = graphs.iter().filter(|(stage, _)| stage.title(&model.spec).contains("decode"));
        decoding.map(|(_, module)| module.text.matches("optimization_barrier").count()).collect()
    };
    assert_eq!(waits(DType::Bf16, true), waits(DType::F32, false));
    assert_ne!(waits(DType::Bf16, false), waits(DType::F32, false));
}

#[test]
fn only_narrow_vectors_get_a_kernel_of_their_own_for_few_rows() {
    let (_checkpoint, model) = shallow("llama", DType::F32);
    let has_own_kernel = |lanes| {
        let kernels = Kernels { weight_tile: Some(Tile { rows: lanes, columns: 1 }), ..NATIVE };
        let graphs = model.spec.smallest_graphs(DType::F32, &|_| DType::Bf16, kernels).unwrap();
        graphs.iter().any(|(_, module)| module.text.contains("linalg.generic"))
    };
    assert!(has_own_kernel(8));
    assert!(!has_own_kernel(16));
}
