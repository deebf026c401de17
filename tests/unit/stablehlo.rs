//! The emitted StableHLO, pinned. Review a change with `cargo insta review`.

use std::collections::HashSet;

use super::shallow;
use crate::ports::iree::hlo::Tile;
use crate::ports::iree::runtime::{DeviceKind, Target};
use crate::ports::iree::vision::Reach;
use crate::tensor::DType;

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
    ] {
        let graphs = shallow(family, dtype)
            .1
            .spec
            .smallest_graphs(dtype, &|_| DType::Bf16, Some(Tile { rows: 16, columns: 2 }))
            .unwrap();
        let new = graphs.into_iter().filter(|(_, module)| seen.insert(module.text.clone()));
        let text: String =
            new.map(|(stage, module)| format!("// {}\n{}\n", stage.title(), module.text)).collect();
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
