//! A typed builder of StableHLO. It knows shapes and dtypes, and nothing of models.
//!
//! Operations return values, not results, so that a graph reads like the formula. The first
//! mistake is kept and reported by [`Graph::finish`], before IREE sees anything.

mod arithmetic;
mod few_rows;
mod movement;
mod packing;

use std::cell::RefCell;
use std::fmt::{self, Write};

pub use packing::Tile;

use crate::tensor::DType;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Type {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: String = self.shape.iter().map(|dim| format!("{dim}x")).collect();
        write!(f, "tensor<{dims}{}>", if self.dtype == DType::Bool { "i1" } else { self.dtype.name() })
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("`{operation}` cannot take {left} with {right}")]
pub struct ShapeError {
    pub operation: &'static str,
    pub left: Type,
    pub right: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Input,
    /// Read from the checkpoint.
    Weight,
}

#[derive(Clone, Debug)]
pub struct Argument {
    pub name: String,
    pub source: Source,
    pub ty: Type,
    /// Set for a matrix that is passed in tiles.
    pub tile: Option<Tile>,
}

/// A finished function, with its arguments and results by name.
#[derive(Clone, Debug)]
pub struct Module {
    pub text: String,
    pub arguments: Vec<Argument>,
    pub outputs: Vec<String>,
}

#[derive(Default)]
struct State {
    types: Vec<Type>,
    arguments: Vec<(usize, Argument)>,
    /// Each with the argument whose buffer it overwrites, if any.
    outputs: Vec<(String, usize, Option<usize>)>,
    body: String,
    depth: usize,
    error: Option<ShapeError>,
}

#[derive(Default)]
pub struct Graph {
    state: RefCell<State>,
}

#[derive(Clone, Copy)]
pub struct Value<'g> {
    graph: &'g Graph,
    id: usize,
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%v{}", self.id)
    }
}

fn joined<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Graph {
    fn fresh(&self, ty: Type) -> Value<'_> {
        let mut state = self.state.borrow_mut();
        state.types.push(ty);
        Value { graph: self, id: state.types.len() - 1 }
    }

    fn line(&self, line: impl fmt::Display) {
        let mut state = self.state.borrow_mut();
        let indent = "  ".repeat(state.depth + 1);
        let _ = writeln!(state.body, "{indent}{line}");
    }

    fn define(&self, ty: Type, expression: impl fmt::Display) -> Value<'_> {
        let value = self.fresh(ty);
        self.line(format_args!("{value} = {expression}"));
        value
    }

    /// An operation written as `name operands, attributes : (types) -> type`.
    fn apply(&self, name: &str, operands: &[Value<'_>], attributes: &str, ty: Type) -> Value<'_> {
        let types = joined(operands.iter().map(|operand| operand.ty()));
        let expression = format!("stablehlo.{name} {}{attributes} : ({types}) -> {ty}", joined(operands));
        self.define(ty, expression)
    }

    fn require(&self, holds: bool, operation: &'static str, left: Type, right: Type) {
        if !holds {
            self.state.borrow_mut().error.get_or_insert(ShapeError { operation, left, right });
        }
    }

    /// Asking twice for one name gives the same argument.
    pub fn argument(&self, name: &str, source: Source, ty: Type) -> Value<'_> {
        self.declare(Argument { name: name.to_owned(), source, ty, tile: None })
    }

    fn declare(&self, argument: Argument) -> Value<'_> {
        let ty = argument.ty.clone();
        let known = self
            .state
            .borrow()
            .arguments
            .iter()
            .find(|(_, known)| known.name == argument.name)
            .map(|(id, _)| *id);
        if let Some(value) = known.map(|id| Value { graph: self, id }) {
            self.require(value.ty() == ty, "argument", value.ty(), ty);
            return value;
        }
        let value = self.fresh(ty.clone());
        self.state.borrow_mut().arguments.push((value.id, argument));
        value
    }

    pub fn output(&self, name: &str, value: Value<'_>) {
        self.state.borrow_mut().outputs.push((name.to_owned(), value.id, None));
    }

    /// An output that is written over an argument's buffer, so that only what changed is touched.
    pub fn output_in_place(&self, name: &str, value: Value<'_>, argument: Value<'_>) {
        self.require(value.ty() == argument.ty(), "output_in_place", value.ty(), argument.ty());
        self.state.borrow_mut().outputs.push((name.to_owned(), value.id, Some(argument.id)));
    }

    /// Runs `step` for the indexes `0..count`, as a loop in the program.
    pub fn fold<'g>(
        &'g self,
        count: usize,
        start: Value<'g>,
        step: impl FnOnce(Value<'g>, Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let (zero, end) = (self.index(0), self.index(count));
        let [index, carried, last_index, result] =
            [zero, start, zero, start].map(|like| self.fresh(like.ty()));
        let types = format!("{}, {}", zero.ty(), start.ty());
        let region = |fill: &mut dyn FnMut()| {
            self.state.borrow_mut().depth += 1;
            fill();
            self.state.borrow_mut().depth -= 1;
        };
        self.line(format_args!("{last_index}, {result} = stablehlo.while({index} = {zero}, {carried} = {start}) : {types} cond {{"));
        region(&mut || self.line(format_args!("stablehlo.return {} : tensor<i1>", index.less_than(end))));
        self.line("} do {");
        let mut step = Some(step);
        region(&mut || {
            let next = step.take().map_or(carried, |step| step(index, carried));
            self.require(next.ty() == start.ty(), "while", start.ty(), next.ty());
            self.line(format_args!("stablehlo.return {}, {next} : {types}", index + self.index(1)));
        });
        self.line("}");
        result
    }

    /// The results of `part` for the indexes `0..count`, joined along their first axis.
    pub fn stack<'g>(
        &'g self,
        count: usize,
        each: &Type,
        part: &dyn Fn(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        // IREE copies a loop's whole result in every round, so short loops are nested.
        let Some(rounds) = (2..=count).find(|factor| count.is_multiple_of(*factor)) else {
            return part(self.index(0));
        };
        let (inner, mut whole) = (count / rounds, each.clone());
        whole.shape[0] *= count;
        self.fold(rounds, self.zeros(whole), |round, whole| {
            let first = round * self.index(inner);
            let parts = self.stack(inner, each, &|index| part(first + index));
            whole.overwrite(&[first * self.index(each.shape[0])], parts)
        })
    }

    pub fn finish(self) -> Result<Module, ShapeError> {
        let State { types, mut arguments, outputs, body, error, .. } = self.state.into_inner();
        if let Some(error) = error {
            return Err(error);
        }
        arguments.sort_by_key(|(_, argument)| argument.source == Source::Weight);
        let mut text = "func.func @main(\n".to_owned();
        for (position, (id, argument)) in arguments.iter().enumerate() {
            let overwritten = outputs.iter().position(|(_, _, target)| *target == Some(*id));
            let alias = overwritten
                .map(|output| format!(" {{iree.abi.output = {output} : index}}"))
                .unwrap_or_default();
            let comma = if position + 1 < arguments.len() { "," } else { "" };
            let _ = writeln!(text, "    %v{id}: {}{alias}{comma} // {}", argument.ty, argument.name);
        }
        let result_types = joined(outputs.iter().map(|(_, id, _)| &types[*id]));
        let results = joined(outputs.iter().map(|(_, id, _)| format!("%v{id}")));
        let names: Vec<String> = outputs.into_iter().map(|(name, ..)| name).collect();
        let _ = write!(
            text,
            ") -> ({result_types}) {{\n{body}  return {results} : {result_types} // {}\n}}\n",
            joined(&names)
        );
        Ok(Module {
            text,
            arguments: arguments.into_iter().map(|(_, argument)| argument).collect(),
            outputs: names,
        })
    }
}

impl<'g> Value<'g> {
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    pub fn ty(self) -> Type {
        self.graph.state.borrow().types[self.id].clone()
    }

    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    pub fn shape(self) -> Vec<usize> {
        self.ty().shape
    }

    pub fn dim(self, axis: usize) -> usize {
        self.shape()[axis]
    }

    pub fn last_axis(self) -> usize {
        self.shape().len() - 1
    }

    pub fn width(self) -> usize {
        self.dim(self.last_axis())
    }

    fn with_shape(self, shape: &[usize]) -> Type {
        Type::new(self.dtype(), shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_error_names_the_operation_and_both_sides() {
        let graph = Graph::default();
        let x = graph.argument("x", Source::Input, Type::new(DType::F32, &[4, 8]));
        let weight = graph.argument("weight", Source::Weight, Type::new(DType::F32, &[16, 9]));
        graph.output("y", x.dot(weight, 0, 1, 1) + x);
        let error = graph.finish().unwrap_err();
        assert_eq!(error.to_string(), "`dot_general` cannot take tensor<4x8xf32> with tensor<16x9xf32>");
    }
}
