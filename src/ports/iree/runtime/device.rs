//! An IREE device, its buffers and its loaded programs.

use std::ffi::{CString, c_char, c_int};
use std::rc::Rc;
use std::sync::Once;

use eerie::runtime::{BufferElement, BufferView, DeviceSpec, Function, Runtime, RuntimeError, Value};
use half::{bf16, f16};

use crate::error::{Error, Result};
use crate::host::{self, scheduling::Deferential, stopwatch::Work};
use crate::tensor::{DType, Element, Tensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceKind {
    #[default]
    LocalTask,
    LocalSync,
    Cuda,
    Vulkan,
}

impl DeviceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::LocalTask => "local-task",
            Self::LocalSync => "local-sync",
            Self::Cuda => "cuda",
            Self::Vulkan => "vulkan",
        }
    }
}

fn failed(cause: RuntimeError) -> Error {
    Error::Environment(format!("IREE's runtime failed: {cause}"))
}

unsafe extern "C" {
    fn iree_flags_parse(
        mode: u32,
        argc: *mut c_int,
        argv: *mut *mut *mut c_char,
    ) -> eerie_sys::runtime::iree_status_t;
}

/// IREE takes its worker count from its own flags only, and eerie has no call for them.
fn bound_worker_threads() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let words = ["parity".to_owned(), format!("--task_topology_group_count={}", host::threads())];
        let argv = Vec::leak(words.map(|word| CString::new(word).unwrap_or_default().into_raw()).to_vec());
        // SAFETY: the signature is that of iree/base/tooling/flags.h. The arguments are valid C
        // strings, leaked because IREE may keep pointers into them, and `Once` keeps every other
        // thread from creating a device while the flags change.
        let status = unsafe { iree_flags_parse(0, &mut (argv.len() as c_int), &mut argv.as_mut_ptr()) };
        assert!(status.is_null(), "IREE did not take its thread count");
    });
}

pub struct Device {
    runtime: Runtime,
}

/// A tensor on the device. Clones share it.
#[derive(Clone)]
pub struct Buffer(Rc<Value>);

pub struct Program(Function);

/// Applies an expression to the typed view inside a value.
macro_rules! with_view {
    ($value:expr, $view:ident => $body:expr) => {
        match $value {
            Value::F32($view) => $body,
            Value::Bf16($view) => $body,
            Value::F16($view) => $body,
            Value::I32($view) => $body,
            _ => unreachable!("graphs hold only floats and i32"),
        }
    };
}

impl Device {
    pub fn open(kind: DeviceKind) -> Result<Self> {
        bound_worker_threads();
        let runtime = Runtime::new(DeviceSpec::custom(kind.name())).map_err(|cause| {
            let remedy = match kind {
                DeviceKind::Cuda if !cfg!(feature = "cuda") => "Build parity with `--features cuda`",
                _ => "Check its driver",
            };
            Error::Environment(format!(
                "the device `{}` is not available ({cause}). {remedy}, or choose another --device.",
                kind.name()
            ))
        })?;
        Ok(Self { runtime })
    }

    pub fn upload(&self, tensor: &Tensor) -> Result<Buffer> {
        let (runtime, shape) = (&self.runtime, tensor.shape());
        let value = match tensor.dtype() {
            DType::F32 => runtime.buffer_view(shape, &tensor.values::<f32>()).map(Value::F32),
            DType::Bf16 => runtime.buffer_view(shape, &tensor.values::<bf16>()).map(Value::Bf16),
            DType::F16 => runtime.buffer_view(shape, &tensor.values::<f16>()).map(Value::F16),
            // Indexes are bounded by the static limits, far below 2^31.
            _ => runtime
                .buffer_view(shape, &tensor.to_f64().iter().map(|&index| index as i32).collect::<Vec<_>>())
                .map(Value::I32),
        };
        value.map(|value| Buffer(Rc::new(value))).map_err(failed)
    }

    pub fn load(&self, compiled: &[u8]) -> Result<Program> {
        self.runtime
            .load_vmfb(compiled)
            .and_then(|program| program.function("module.main"))
            .map(Program)
            .map_err(failed)
    }
}

impl Buffer {
    pub fn download(&self) -> Result<Tensor> {
        fn read<T: BufferElement + Element>(view: &BufferView<T>) -> Result<Tensor> {
            Ok(Tensor::new(&view.shape(), view.read().map_err(failed)?))
        }
        with_view!(&*self.0, view => read(view))
    }

    pub fn shape(&self) -> Vec<usize> {
        with_view!(&*self.0, view => view.shape())
    }
}

impl Program {
    pub fn call(&self, arguments: &[Buffer]) -> Result<Vec<Buffer>> {
        let (_timing, _policy) = (Work::Port.start(), Deferential::begin());
        let arguments = arguments.iter().map(|buffer| with_view!(&*buffer.0, view => Value::from(view)));
        Ok(self
            .0
            .invoke(arguments)
            .map_err(failed)?
            .into_iter()
            .map(|value| Buffer(Rc::new(value)))
            .collect())
    }
}
