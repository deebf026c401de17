use std::borrow::Cow;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E4M3Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0,
    /// A complex tensor has one more axis in parity than outside it, for the real and the imaginary
    /// part. Its elements are those parts, so it is judged as any other float tensor is.
    C64,
    C128,
}

/// Each dtype with its short name and numpy's.
const NAMES: [(DType, &str, &str); 20] = [
    (DType::Bool, "bool", "bool"),
    (DType::U8, "u8", "uint8"),
    (DType::I8, "i8", "int8"),
    (DType::U16, "u16", "uint16"),
    (DType::I16, "i16", "int16"),
    (DType::U32, "u32", "uint32"),
    (DType::I32, "i32", "int32"),
    (DType::U64, "u64", "uint64"),
    (DType::I64, "i64", "int64"),
    (DType::F16, "f16", "float16"),
    (DType::Bf16, "bf16", "bfloat16"),
    (DType::F32, "f32", "float32"),
    (DType::F64, "f64", "float64"),
    (DType::F8E4M3, "f8e4m3", "float8_e4m3fn"),
    (DType::F8E4M3Fnuz, "f8e4m3fnuz", "float8_e4m3fnuz"),
    (DType::F8E5M2, "f8e5m2", "float8_e5m2"),
    (DType::F8E5M2Fnuz, "f8e5m2fnuz", "float8_e5m2fnuz"),
    (DType::F8E8M0, "f8e8m0", "float8_e8m0fnu"),
    (DType::C64, "c64", "complex64"),
    (DType::C128, "c128", "complex128"),
];

impl DType {
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::F8E4M3 | Self::F8E4M3Fnuz | Self::F8E5M2 | Self::F8E5M2Fnuz | Self::F8E8M0 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::C64 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::C128 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        self.unit_roundoff() > 0.0
    }

    pub fn is_complex(self) -> bool {
        self.real() != self
    }

    /// The dtype of a complex number's parts. Any other dtype is its own.
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }

    /// Half the gap between 1 and the next number.
    pub fn unit_roundoff(self) -> f64 {
        match self {
            Self::F8E8M0 => 2_f64.powi(-1),
            Self::F8E5M2 | Self::F8E5M2Fnuz => 2_f64.powi(-3),
            Self::F8E4M3 | Self::F8E4M3Fnuz => 2_f64.powi(-4),
            Self::Bf16 => 2_f64.powi(-8),
            Self::F16 => 2_f64.powi(-11),
            Self::F32 | Self::C64 => 2_f64.powi(-24),
            Self::F64 | Self::C128 => 2_f64.powi(-53),
            _ => 0.0,
        }
    }

    /// Whichever rounds more. It is never complex.
    pub fn coarser(self, other: Self) -> Self {
        if self.unit_roundoff() >= other.unit_roundoff() { self.real() } else { other.real() }
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub fn numpy_name(self) -> &'static str {
        NAMES[self as usize].2
    }

    /// Takes the short name or numpy's, in either case.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        NAMES.iter().find(|(_, short, numpy)| name == *short || name == *numpy).map(|entry| entry.0)
    }

    /// One of the types that a port may compute in.
    pub fn parse_compute(name: &str) -> Result<Self, String> {
        Self::parse(name)
            .filter(|dtype| matches!(dtype, Self::F32 | Self::Bf16 | Self::F16))
            .ok_or_else(|| "the choices are f32, bf16 and f16".to_owned())
    }

    /// `None` on overflow, which a damaged header can ask for. An empty axis does not excuse it.
    pub fn byte_count(self, shape: &[usize]) -> Option<usize> {
        let bytes = shape.iter().try_fold(self.size(), |bytes, &dim| bytes.checked_mul(dim.max(1)))?;
        isize::try_from(bytes).ok().map(|_| if shape.contains(&0) { 0 } else { bytes })
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust number that a tensor can hold: the integer types, `f32`, `f64`, and `half`'s two.
pub trait Element: bytemuck::Pod + Send + Sync {
    #[doc(hidden)]
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}
elements!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);

pub(super) fn aligned<T: Element>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| Cow::Owned(bytemuck::pod_collect_to_vec(bytes)), Cow::Borrowed)
}
