//! Compiles a request's programs before the engine needs them, on any thread.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::decoder::CacheShape;
use super::runtime::Compiler;
use super::stages::Stage;
use super::{Model, Prepared};
use crate::error::Result;

/// Made by an engine, for that engine's model. It shares the engine's compiler and never touches
/// its device, so the engine can go on decoding meanwhile.
#[derive(Clone)]
pub struct Precompiler {
    compiler: Arc<Compiler>,
    shape: CacheShape,
    done: Arc<Mutex<HashSet<Stage>>>,
}

impl Precompiler {
    pub(super) fn new(compiler: Arc<Compiler>, shape: CacheShape) -> Self {
        Self { compiler, shape, done: Arc::default() }
    }

    fn done(&self) -> MutexGuard<'_, HashSet<Stage>> {
        self.done.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Compiles a request's programs in the order that it will need them, for as long as `go_on`
    /// says. `on_miss` gets the title of each that is in no cache. It returns at once for a request
    /// whose shapes it has seen, whatever other threads are compiling.
    pub fn compile(
        &self,
        model: &Model,
        prepared: &Prepared,
        on_miss: &dyn Fn(&str),
        go_on: &dyn Fn() -> bool,
    ) -> Result<()> {
        let mut stages = prepared.stages(&model.spec, self.shape);
        stages.retain(|stage| !self.done().contains(stage));
        for stage in stages.into_iter().take_while(|_| go_on()) {
            let module = model.graph(stage, model.dtype, &self.compiler.target, false)?;
            let title = stage.title(&model.spec);
            self.compiler.compile(&module.text, || on_miss(title)).map_err(|error| error.about(title))?;
            self.done().insert(stage);
        }
        Ok(())
    }
}
