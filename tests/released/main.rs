//! The first release's Rust functions, called from outside the crate.

use parity::{Element, Error, Recorder};
use safetensors::{Dtype, SafeTensors};

fn assert_round_trip<T: Element>(value: T, dtype: Dtype) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.safetensors");
    let mut recorder = Recorder::new();
    recorder.record("a", &[1, 2], &[value, value]).unwrap();
    recorder.next_step();
    recorder.record("a", &[], &[value]).unwrap();
    recorder.save(&path).unwrap();

    let bytes = std::fs::read(path).unwrap();
    let trace = SafeTensors::deserialize(&bytes).unwrap();
    let first = trace.tensor("a").unwrap();
    assert_eq!((first.dtype(), first.shape()), (dtype, &[1, 2][..]));
    assert_eq!(trace.tensor("step.1.a").unwrap().data(), bytemuck::bytes_of(&value));
}

#[test]
fn every_element_type_is_recorded() {
    assert_round_trip(1_u8, Dtype::U8);
    assert_round_trip(-1_i8, Dtype::I8);
    assert_round_trip(1_u16, Dtype::U16);
    assert_round_trip(-1_i16, Dtype::I16);
    assert_round_trip(1_u32, Dtype::U32);
    assert_round_trip(-1_i32, Dtype::I32);
    assert_round_trip(1_u64, Dtype::U64);
    assert_round_trip(-1_i64, Dtype::I64);
    assert_round_trip(half::f16::ONE, Dtype::F16);
    assert_round_trip(half::bf16::ONE, Dtype::BF16);
    assert_round_trip(0.1_f32, Dtype::F32);
    assert_round_trip(0.1_f64, Dtype::F64);
}

#[test]
fn errors_say_who_has_to_act() {
    let mut recorder = Recorder::default();
    recorder.record("a", &[1], &[1_u8]).unwrap();
    assert!(
        matches!(recorder.record("a", &[1], &[1_u8]), Err(Error::Input(text)) if text.contains("already"))
    );
    assert!(matches!(recorder.record("b", &[2], &[1_u8]), Err(Error::Input(text)) if text.contains("[2]")));

    let file = tempfile::NamedTempFile::new().unwrap();
    let error = recorder.save(file.path().join("trace.safetensors")).unwrap_err();
    assert!(matches!(error.clone(), Error::Environment(_)));
    let boxed: Box<dyn std::error::Error + Send + Sync> = error.into();
    assert!(boxed.to_string().contains("cannot write"));
}

#[test]
fn a_recorder_moves_between_threads() {
    let recorder = std::thread::spawn(Recorder::new).join().unwrap();
    assert!(format!("{recorder:?}").contains("Recorder"));
}
