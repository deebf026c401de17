//! What a graph is compiled for: the device, the compiler's flags, and the kernels that those give.

use super::{DeviceKind, IREE_VERSION};
use crate::error::{Result, refuse};
use crate::files::digest;
use crate::host;
use crate::ports::iree::blocks::Kernels;
use crate::ports::iree::hlo::Tile;
use crate::tensor::DType;

/// Repacks each matmul's operands into tiles. This early form of it is the one that compiles inside
/// loops, and that leaves alone an operand which is already packed.
pub(super) const DATA_TILING: &str = "--iree-global-opt-data-tiling";
/// Lets a matmul reuse what it has in cache.
const CACHE_BLOCKING: &str = "--iree-llvmcpu-matmul-tile-bytes=4194304";
const HOST_CPU: &str = "--iree-llvmcpu-target-cpu=host";
const CPU_FEATURES: &str = "--iree-llvmcpu-target-cpu-features";
const VULKAN_TARGET: &str = "--iree-vulkan-target";
/// IREE's default GPU has 32-bit types only: it compiles no f16, and stores booleans wrongly. A program
/// asks the device only for the types that it uses.
const VULKAN_TYPES: &str = "--iree-vulkan-target-features=spirv:v1.6,cap:Shader,cap:Float16,cap:Int16,cap:Int8,\
                            cap:StorageBuffer16BitAccess,cap:StorageBuffer8BitAccess,\
                            ext:SPV_KHR_16bit_storage,ext:SPV_KHR_8bit_storage";

/// An instruction set, as Linux and as LLVM name it.
struct Feature {
    linux: &'static str,
    llvm: &'static str,
}

const WIDE_VECTORS: Feature = Feature { linux: "avx512f", llvm: "+avx512f" };
const X86_BF16: Feature = Feature { linux: "avx512_bf16", llvm: "+avx512bf16" };
const ARM_BF16: Feature = Feature { linux: "bf16", llvm: "+bf16" };
/// No x86 instruction multiplies f16 into an f32 sum.
const ARM_F16: Feature = Feature { linux: "asimdfhm", llvm: "+fp16fml" };

/// Everything besides the graph that decides what a compiled program computes.
#[derive(Clone, Debug)]
pub struct Target {
    pub device: DeviceKind,
    /// Flags change numerics. One with the name of a default flag replaces it.
    pub extra_flags: Vec<String>,
    pub contract_version: u32,
}

fn name_of(flag: &str) -> &str {
    flag.split_once('=').map_or(flag, |(name, _)| name).trim_start_matches('-')
}

impl Target {
    /// For the built-in ports, whose graphs are written for these.
    pub fn flags(&self) -> Vec<String> {
        self.flags_with(&[DATA_TILING, CACHE_BLOCKING])
    }

    /// For someone else's module: only what names the device, and their own.
    pub fn untuned_flags(&self) -> Vec<String> {
        self.flags_with(&[])
    }

    fn flags_with(&self, for_cpu: &[&'static str]) -> Vec<String> {
        let mut flags = vec!["--iree-input-type=stablehlo"];
        match self.device {
            DeviceKind::Cuda => flags.push("--iree-hal-target-device=cuda"),
            DeviceKind::Vulkan => {
                flags.push("--iree-hal-target-device=vulkan");
                flags.extend((!self.is_given(VULKAN_TARGET)).then_some(VULKAN_TYPES));
            }
            DeviceKind::LocalTask | DeviceKind::LocalSync => {
                let backend = "--iree-hal-local-target-device-backends=llvm-cpu";
                flags.extend(["--iree-hal-target-device=local", backend, HOST_CPU]);
                flags.extend(for_cpu);
            }
        }
        // The compiler refuses a list of features beside the host's own.
        flags.retain(|&flag| !(self.is_given(flag) || flag == HOST_CPU && self.is_given(CPU_FEATURES)));
        flags.into_iter().map(str::to_owned).chain(self.extra_flags.iter().cloned()).collect()
    }

    fn is_given(&self, flag: &str) -> bool {
        self.extra_flags.iter().any(|extra| name_of(extra) == name_of(flag))
    }

    /// Whether it widens a 16-bit weight as it reads it. IREE's SPIR-V back end cannot, for bf16.
    pub fn widens_weights(&self) -> bool {
        self.device != DeviceKind::Vulkan
    }

    /// A GPU that is given by name may have bf16, and then the compiler has the last word.
    pub fn check_dtype(&self, dtype: DType) -> Result<()> {
        if self.device == DeviceKind::Vulkan && dtype == DType::Bf16 && !self.is_given(VULKAN_TARGET) {
            refuse!(
                "IREE cannot compile bf16 for vulkan. Give --dtype f32 or f16, or choose another --device."
            );
        }
        Ok(())
    }

    /// A CPU that is given by name alone counts as having none: that can be slower, never wrong.
    fn has(&self, feature: &Feature) -> bool {
        let flags = self.flags();
        let value = |name: &str| {
            let last = flags.iter().rfind(|flag| name_of(flag) == name_of(name));
            last.and_then(|flag| flag.split_once('=')).map_or("", |(_, value)| value)
        };
        if value(HOST_CPU) == "host" || value(CPU_FEATURES) == "host" {
            return host::cpu().has(feature.linux);
        }
        value(CPU_FEATURES).split(',').any(|listed| listed == feature.llvm)
    }

    /// How to write a matmul in `dtype` so that it runs fast here.
    pub fn kernels(&self, dtype: DType) -> Kernels {
        let reads_pairs = dtype == DType::Bf16 && self.has(&X86_BF16);
        let has_instructions = match dtype {
            DType::Bf16 => reads_pairs || self.has(&ARM_BF16),
            DType::F16 => self.has(&ARM_F16),
            _ => true,
        };
        let tile = Tile {
            rows: if self.has(&WIDE_VECTORS) { 16 } else { 8 },
            columns: if reads_pairs { 2 } else { 1 },
        };
        let is_cpu = matches!(self.device, DeviceKind::LocalTask | DeviceKind::LocalSync);
        Kernels {
            weight_tile: self.flags().iter().any(|flag| flag == DATA_TILING).then_some(tile),
            multiplies_in_f32: !has_instructions && is_cpu,
        }
    }

    /// The artifact identity of a graph that was built from `spec`. Bucket and dtype are in the graph.
    pub fn identity(&self, spec: &str, graph: &str) -> String {
        let cpu = host::cpu();
        let toolchain = (IREE_VERSION, self.contract_version, self.flags(), &cpu.name, &cpu.features);
        digest::of(format!("{toolchain:?}\n{spec}\n{graph}"))
    }
}
