//! A request's result never depends on what else is in the batch.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use proptest::prelude::*;

use super::{seeded, shallow};
use crate::plan::{Action, Flow, Halt, Holds, RequestId, StageId, StageOutput, StageSink};
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::engine::Engine;
use crate::ports::iree::fixture::cases::{self, LIFECYCLE};
use crate::ports::iree::runtime::{DeviceKind, Target};
use crate::ports::iree::schedule::Schedule;
use crate::ports::iree::{Model, Prepared};
use crate::tensor::{DType, Tensor};

#[derive(Default)]
struct Stages(HashMap<StageId, Tensor>);

impl StageSink for Stages {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        self.0.insert(output.id, output.tensor);
        Ok(None)
    }
}

fn start(model: &Model) -> (Engine<'_>, Vec<Prepared>) {
    let lifecycle = cases::select(cases::all(&model.spec, 5), &[LIFECYCLE.into()]).unwrap().remove(0);
    let target = Target {
        device: DeviceKind::LocalTask,
        extra_flags: Vec::new(),
        contract_version: crate::judge::contract::VERSION,
    };
    let mut engine =
        Engine::new(model, target, CacheShape { slots: 4, context: 128 }, Box::new(|_| {})).unwrap();
    engine.poison_freed_slots = true;
    (engine, lifecycle.requests.iter().map(|part| model.prepare(&part.request).unwrap()).collect())
}

#[test]
fn any_schedule_gives_each_request_the_bits_that_it_gets_alone() {
    let (_checkpoint, model) = shallow("qwen2_5_vl", DType::F32);
    let (engine, requests) = start(&model);
    let engine = RefCell::new(engine);
    let run = |actions: &[Action]| {
        let mut stages = Stages::default();
        Schedule { engine: &mut engine.borrow_mut(), requests: &requests, actions }.run(&mut stages).unwrap();
        assert_eq!(engine.borrow().active(), 0);
        stages.0
    };
    let alone: HashMap<_, _> =
        (0..requests.len()).flat_map(|request| run(&[Action::Admit(request), Action::Drain])).collect();

    let between = prop::collection::vec(
        prop_oneof![2 => Just(Action::Step), 1 => (0..5_usize).prop_map(Action::Cancel)],
        0..4,
    );
    proptest!(seeded(40), |(order in Just((0..5).collect::<Vec<RequestId>>()).prop_shuffle(), gaps in prop::collection::vec(between, 5))| {
        let actions = order.iter().zip(gaps).flat_map(|(&request, gap)| [Action::Admit(request)].into_iter().chain(gap));
        let together = run(&actions.chain([Action::Drain]).collect::<Vec<_>>());
        prop_assert_eq!(together.keys().filter(|stage| stage.holds == Holds::Tokens).count(), 5);
        for (key, tensor) in together {
            // A cancelled request has the first of its tokens.
            prop_assert!(alone[&key].bytes().starts_with(tensor.bytes()), "{key:?} differs");
        }
    });
}

#[test]
fn a_request_cancelled_during_prefill_runs_no_further_and_holds_no_slot() {
    struct CancelAfter<'c>(&'c Cell<usize>);
    impl StageSink for CancelAfter<'_> {
        fn stage(&mut self, _: StageOutput<'_>) -> Flow<Option<Tensor>> {
            Ok(None)
        }
        fn wants(&mut self, _: RequestId) -> Flow<bool> {
            self.0.set(self.0.get().checked_sub(1).expect("nothing runs after the cancellation"));
            if self.0.get() == 0 { Err(Halt::Stopped) } else { Ok(false) }
        }
    }
    let (_checkpoint, model) = shallow("qwen2_5_vl", DType::F32);
    let (mut engine, requests) = start(&model);
    for stages in [1, 11, 18] {
        assert!(matches!(
            engine.admit(0, &requests[1], &mut CancelAfter(&Cell::new(stages))),
            Err(Halt::Stopped)
        ));
        assert_eq!(engine.active(), 0);
    }
}

#[test]
fn another_thread_compiles_for_an_engine_that_is_decoding() {
    let (_checkpoint, model) = shallow("qwen2_5_vl", DType::F32);
    let (mut engine, requests) = start(&model);
    let precompiler = engine.precompiler();
    let sink = &mut Stages::default();
    engine.admit(0, &requests[0], sink).unwrap();
    let (resume, resumed) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let (precompiler, model, picture) = (&precompiler, &model, &requests[1]);
        // It waits before its first program until the engine has taken a step.
        let compiling =
            scope.spawn(move || precompiler.compile(model, picture, &|_| (), &|| resumed.recv().is_err()));
        assert_eq!(engine.step(sink).unwrap().len(), 1);
        drop(resume);
        compiling.join().unwrap().unwrap();
    });
    precompiler.compile(&model, &requests[1], &|_| (), &|| panic!("nothing is left to compile")).unwrap();
    engine.admit(1, &requests[1], sink).unwrap();
}
