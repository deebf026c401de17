//! Matches the weights that a spec's graphs ask for with the tensors of a checkpoint.

use std::collections::BTreeMap;

use super::Spec;
use super::blocks::Kernels;
use super::decoder::{CacheShape, EMBEDDING, HEAD};
use super::families::{Family, NameLayout};
use super::hlo::{Module, Source};
use super::stages::Stage;
use super::vision::Geometry;
use super::vision::plan::{Grid, Plan};
use crate::checkpoint::{Checkpoint, Shards};
use crate::error::{Error, Result, refuse};
use crate::tensor::{DType, Tensor};

/// By the port's names. The tensors are views of the mapped files.
#[derive(Clone)]
pub struct Weights(BTreeMap<String, Tensor>, NameLayout);

fn stored_name(layout: NameLayout, name: &str) -> String {
    let renamed =
        layout.iter().find_map(|(own, stored)| name.strip_prefix(own).map(|rest| format!("{stored}{rest}")));
    renamed.unwrap_or_else(|| name.to_owned())
}

fn some_of(names: &[String]) -> String {
    let more = if names.len() > 4 { format!(" and {} more", names.len() - 4) } else { String::new() };
    format!("{}{more}", names[..names.len().min(4)].join(", "))
}

impl Spec {
    /// Every stage's graph for the smallest request. Together they name every weight.
    pub fn smallest_graphs(
        &self,
        dtype: DType,
        stored_dtype: &dyn Fn(&str) -> DType,
        kernels: Kernels,
    ) -> Result<Vec<(Stage, Module)>> {
        let plan = self.vision.as_ref().map(|vision| {
            let edge = if let Geometry::Packed(packed) = &vision.tower.geometry { packed.merge } else { 1 };
            Plan::new(&vision.tower, &[Grid { frames: 1, height: edge, width: edge }])
        });
        let stages = Stage::all(self, plan.transpose()?.as_ref(), 64, CacheShape { slots: 2, context: 64 });
        stages
            .into_iter()
            .map(|stage| Ok((stage, stage.graph(self, dtype, stored_dtype, kernels, false)?)))
            .collect()
    }

    /// The shape of each weight, by the port's name for it.
    pub fn weight_shapes(&self) -> Result<BTreeMap<String, Vec<usize>>> {
        let mut shapes = BTreeMap::new();
        for (stage, module) in self.smallest_graphs(DType::F32, &|_| DType::F32, Kernels::default())? {
            let weights = module.arguments.into_iter().filter(|argument| argument.source == Source::Weight);
            shapes.extend(weights.map(|weight| (stage.weight_prefix(self) + &weight.name, weight.ty.shape)));
        }
        Ok(shapes)
    }
}

impl Family {
    pub fn published_name(&self, name: &str) -> String {
        stored_name(self.layouts[0], name)
    }

    /// Points the head at the embedding where the config ties them. `is_stored` tests a tensor's name.
    pub fn tie_head(
        &self,
        spec: &mut Spec,
        checkpoint: &Checkpoint,
        is_stored: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let key = "tie_word_embeddings";
        let said = [checkpoint.config.get::<bool>(key)?, checkpoint.text_config()?.get(key)?];
        let tied = said.into_iter().flatten().reduce(|a, b| a || b).unwrap_or(self.tied_by_default);
        let has_head =
            self.layouts.iter().any(|layout| is_stored(&stored_name(layout, &format!("{HEAD}.weight"))));
        if tied && !(has_head && self.stored_head_wins) {
            spec.decoder.head.name = EMBEDDING.into();
        }
        Ok(())
    }
}

impl Weights {
    /// Takes only the tensors that the spec needs, and checks each one's shape and dtype.
    pub fn find(family: &Family, spec: &Spec, checkpoint: &Checkpoint) -> Result<Self> {
        let (shards, shapes) = (checkpoint.shards()?, spec.weight_shapes()?);
        let layout = choose_layout(family, shards, &shapes)
            .map_err(|error| error.about(checkpoint.folder.display()))?;
        let find = |(name, shape): (String, Vec<usize>)| {
            let stored = stored_name(layout, &name);
            let (file, tensor) = &shards.tensors[&stored];
            let path = checkpoint.folder.join(file);
            let tensor = tensor.clone().map_err(|error| error.about(path.display()))?;
            if !matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::Bf16) {
                refuse!(
                    "{}: `{stored}` is {}. Parity reads f32, f16 or bf16 weights, and no quantised ones.",
                    path.display(),
                    tensor.dtype()
                );
            }
            if tensor.shape() != shape {
                refuse!(
                    "{}: `{stored}` is {:?}, and config.json makes it {shape:?}. Use the config of these weights.",
                    path.display(),
                    tensor.shape()
                );
            }
            Ok((name, tensor))
        };
        shapes.into_iter().map(find).collect::<Result<_>>().map(|tensors| Self(tensors, layout))
    }

    /// What the checkpoint calls a weight.
    pub fn stored_name(&self, name: &str) -> String {
        stored_name(self.1, name)
    }

    pub fn get(&self, name: &str) -> &Tensor {
        &self.0[name]
    }
}

fn choose_layout(
    family: &Family,
    shards: &Shards,
    needed: &BTreeMap<String, Vec<usize>>,
) -> Result<NameLayout> {
    let names_in = |layout| needed.keys().map(move |name| stored_name(layout, name));
    let found =
        |layout: &&NameLayout| names_in(layout).filter(|name| shards.tensors.contains_key(name)).count();
    let best = *family.layouts.iter().rev().max_by_key(found).unwrap_or(&family.layouts[0]);

    let strays = family.layouts.iter().flat_map(|layout| names_in(layout).zip(names_in(best)));
    let strays: Vec<String> = strays
        .filter(|(other, own)| other != own && shards.tensors.contains_key(other))
        .map(|(other, _)| other)
        .collect();
    if !strays.is_empty() {
        let usual = names_in(best).find(|name| shards.tensors.contains_key(name)).unwrap_or_default();
        refuse!(
            "two name layouts are mixed: {} beside {usual}. Save the checkpoint again in one layout.",
            some_of(&strays)
        );
    }
    match names_in(best).filter(|name| !shards.tensors.contains_key(name)).collect::<Vec<_>>() {
        missing if missing.is_empty() => Ok(best),
        missing => Err(Error::Input(format!(
            "the weights lack {}, which config.json calls for. Download the checkpoint again, or mend the config.",
            some_of(&missing)
        ))),
    }
}
