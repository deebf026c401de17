//! Runs one stage at a time on the device: compiles on first use, and keeps programs and weights.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rayon::prelude::*;

use super::Model;
use super::blocks::PART;
use super::hlo::{Argument, Module, Source, Tile};
use super::runtime::{Buffer, Compiler, Device, Program, Target};
use super::stages::Stage;
use crate::error::Result;
use crate::host::memory;
use crate::plan::{ProgramListing, Rerun};
use crate::tensor::{DType, Tensor};

/// A stage in one dtype, with or without the values inside it.
type Variant = (Stage, DType, bool);

/// A weight's name, and the form that the device holds it in.
type HeldWeight = (String, DType, Option<Tile>);

struct Loaded {
    module: Module,
    program: Rc<Program>,
}

pub struct Executor<'m> {
    model: &'m Model,
    device: Device,
    pub compiler: Arc<Compiler>,
    /// Told of each stage that really has to be compiled.
    on_compile: Box<dyn Fn(&str) + 'm>,
    variants: RefCell<HashMap<Variant, Rc<Loaded>>>,
    programs: RefCell<HashMap<String, Rc<Program>>>,
    weights: RefCell<HashMap<HeldWeight, Buffer>>,
}

/// One run of a stage. It keeps its inputs, so that it can be run again.
pub struct Call<'e> {
    executor: &'e Executor<'e>,
    stage: Stage,
    inputs: Vec<(String, Buffer)>,
    outputs: Vec<(String, Buffer)>,
}

/// The rows of one output that belong to one request.
pub struct Rows<'c> {
    pub call: &'c Call<'c>,
    pub output: &'c str,
    pub range: Range<usize>,
}

fn named<'b>(buffers: &'b [(String, Buffer)], name: &str) -> &'b Buffer {
    let found = buffers.iter().find(|(known, _)| known == name);
    &found.unwrap_or_else(|| panic!("the driver and the graph disagree on `{name}`")).1
}

/// In pieces, since a cast passes through f64.
fn converted(weight: &Tensor, dtype: DType) -> Tensor {
    const PIECE: usize = 1 << 16;
    if weight.dtype() == dtype {
        return weight.clone();
    }
    let (flat, count) = (weight.reshape(&[weight.len()]), weight.len());
    let piece = |start: usize| flat.slice(0, start..count.min(start + PIECE)).cast(dtype);
    let pieces: Vec<Tensor> = (0..count).into_par_iter().step_by(PIECE).map(piece).collect();
    Tensor::concat(&pieces).reshape(weight.shape())
}

impl<'m> Executor<'m> {
    pub fn new(model: &'m Model, target: Target, on_compile: Box<dyn Fn(&str) + 'm>) -> Result<Self> {
        target.check_dtype(model.dtype)?;
        let device = Device::open(target.device)?;
        let (variants, programs, weights) = Default::default();
        Ok(Self {
            model,
            device,
            compiler: Arc::new(Compiler::new(target)),
            on_compile,
            variants,
            programs,
            weights,
        })
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<Buffer> {
        self.device.upload(tensor)
    }

    /// A vector of indexes, padded with zeros to `length`.
    pub fn indexes(&self, mut values: Vec<usize>, length: usize) -> Result<Buffer> {
        values.resize(length, 0);
        self.upload(&Tensor::index_vector(values))
    }

    fn load(&self, variant @ (stage, dtype, with_parts): Variant) -> Result<Rc<Loaded>> {
        if let Some(loaded) = self.variants.borrow().get(&variant) {
            return Ok(loaded.clone());
        }
        let module = self.model.graph(stage, dtype, &self.compiler.target, with_parts)?;
        let key = self.compiler.key(&module.text);
        let known = self.programs.borrow().get(&key).cloned();
        let program = match known {
            Some(program) => program,
            None => {
                let title = stage.title(&self.model.spec);
                let compiled = self.compiler.compile(&module.text, || (self.on_compile)(title));
                Rc::new(self.device.load(&compiled.map_err(|error| error.about(title))?)?)
            }
        };
        self.programs.borrow_mut().insert(key, program.clone());
        let loaded = Rc::new(Loaded { module, program });
        self.variants.borrow_mut().insert(variant, loaded.clone());
        Ok(loaded)
    }

    pub fn load_weights(&self, stage: Stage) -> Result<()> {
        let (loaded, prefix) =
            (self.load((stage, self.model.dtype, false))?, stage.weight_prefix(&self.model.spec));
        let mut weights = loaded.module.arguments.iter().filter(|argument| argument.source == Source::Weight);
        weights.try_for_each(|weight| self.weight(&prefix, weight).map(drop))
    }

    /// Converted and packed at its first use, and then shared by every program.
    fn weight(&self, prefix: &str, argument: &Argument) -> Result<Buffer> {
        let (name, dtype, tile) = (format!("{prefix}{}", argument.name), argument.ty.dtype, argument.tile);
        let key = (name, dtype, tile);
        if let Some(buffer) = self.weights.borrow().get(&key) {
            return Ok(buffer.clone());
        }
        let converted = converted(self.model.weights.get(&key.0), dtype);
        let weight = tile.map_or_else(|| converted.clone(), |tile| tile.pack(&converted));
        memory::touch_ahead(weight.bytes().len());
        let buffer = self.upload(&weight)?;
        self.weights.borrow_mut().insert(key, buffer.clone());
        Ok(buffer)
    }

    fn arguments(&self, stage: Stage, module: &Module, inputs: &[(String, Buffer)]) -> Result<Vec<Buffer>> {
        let prefix = stage.weight_prefix(&self.model.spec);
        let buffers = module.arguments.iter().map(|argument| match argument.source {
            Source::Weight => self.weight(&prefix, argument),
            Source::Input => Ok(named(inputs, &argument.name).clone()),
        });
        buffers.collect()
    }

    fn call(&self, variant: Variant, inputs: Vec<(String, Buffer)>) -> Result<Call<'_>> {
        let loaded = self.load(variant)?;
        let outputs = loaded.program.call(&self.arguments(variant.0, &loaded.module, &inputs)?)?;
        Ok(Call {
            executor: self,
            stage: variant.0,
            inputs,
            outputs: loaded.module.outputs.iter().cloned().zip(outputs).collect(),
        })
    }

    /// Inputs are matched by name; one that the stage does not take is ignored.
    pub fn run<'n>(
        &self,
        stage: Stage,
        inputs: impl IntoIterator<Item = (&'n str, Buffer)>,
    ) -> Result<Call<'_>> {
        let inputs = inputs.into_iter().map(|(name, buffer)| (name.to_owned(), buffer)).collect();
        self.call((stage, self.model.dtype, false), inputs)
    }
}

impl Call<'_> {
    pub fn output(&self, name: &str) -> Buffer {
        named(&self.outputs, name).clone()
    }
}

impl Rows<'_> {
    fn of(&self, buffer: &Buffer) -> Result<Tensor> {
        Ok(buffer.download()?.slice(0, self.range.clone()))
    }

    pub fn download(&self) -> Result<Tensor> {
        self.of(named(&self.call.outputs, self.output))
    }
}

impl Rerun for Rows<'_> {
    fn in_f32(&self) -> Result<Tensor> {
        let Call { executor, stage, inputs, .. } = self.call;
        let widen = |(name, buffer): &(String, Buffer)| {
            let tensor = buffer.download()?;
            Ok((
                name.clone(),
                executor.upload(&if tensor.dtype().is_float() { tensor.cast(DType::F32) } else { tensor })?,
            ))
        };
        let inputs = inputs.iter().map(widen).collect::<Result<_>>()?;
        self.of(&executor.call((*stage, DType::F32, false), inputs)?.output(self.output))
    }

    fn parts(&self) -> Result<Vec<(String, Tensor)>> {
        let Call { executor, stage, inputs, .. } = self.call;
        let call = executor.call((*stage, executor.model.dtype, true), inputs.clone())?;
        let parts = call.outputs.iter().filter_map(|(name, buffer)| Some((name.strip_prefix(PART)?, buffer)));
        parts.map(|(name, buffer)| Ok((name.to_owned(), self.of(buffer)?))).collect()
    }

    fn program(&self) -> Result<ProgramListing> {
        let Call { executor, stage, inputs, .. } = self.call;
        let (module, target) =
            (&executor.load((*stage, executor.model.dtype, false))?.module, &executor.compiler.target);
        let buffers = executor.arguments(*stage, module, inputs)?;
        let arguments = module
            .arguments
            .iter()
            .zip(buffers)
            .map(|(argument, buffer)| Ok((argument.name.clone(), buffer.download()?)));
        Ok(ProgramListing {
            stablehlo: module.text.clone(),
            compile_flags: target.flags(),
            own_flags: target.extra_flags.clone(),
            device: target.device.name(),
            arguments: arguments.collect::<Result<_>>()?,
            outputs: module.outputs.clone(),
            output: self.output.to_owned(),
            rows: self.range.clone(),
        })
    }
}
