//! The CPU's name and instruction sets.

use std::sync::OnceLock;

pub struct Cpu {
    pub name: String,
    /// Every feature that the system lists, since code compiled for the host may use any of them. Those
    /// that parity asks about have Linux's names on every system.
    pub features: String,
}

/// What macOS and Linux call the features that change how floats are rounded.
const MACOS_NAMES: [(&str, &str); 6] = [
    ("neon", "asimd"),
    ("FEAT_BF16", "bf16"),
    ("FEAT_FHM", "asimdfhm"),
    ("avx2_0", "avx2"),
    ("fma", "fma"),
    ("avx512f", "avx512f"),
];

pub fn cpu() -> &'static Cpu {
    static CPU: OnceLock<Cpu> = OnceLock::new();
    CPU.get_or_init(|| {
        if cfg!(target_os = "macos") {
            let mut sysctl = super::python::command("/usr/sbin/sysctl".as_ref());
            let listed = sysctl.args(["machdep.cpu.brand_string", "hw.optional"]).output();
            Cpu::of_sysctl(&String::from_utf8_lossy(&listed.map(|output| output.stdout).unwrap_or_default()))
        } else {
            Cpu::of_cpuinfo(&std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
        }
    })
}

fn fields(listing: &str) -> impl Iterator<Item = (&str, &str)> {
    listing.lines().filter_map(|line| line.split_once(':')).map(|(key, value)| (key.trim(), value.trim()))
}

fn field<'l>(listing: &'l str, wanted: &str) -> Option<&'l str> {
    fields(listing).find_map(|(key, value)| (key == wanted).then_some(value))
}

fn as_on_linux(name: &str) -> &str {
    MACOS_NAMES.iter().find(|(macos, _)| *macos == name).map_or(name, |(_, linux)| linux)
}

impl Cpu {
    /// An Arm core has no name there, only the numbers of its maker and its design.
    fn of_cpuinfo(info: &str) -> Self {
        let arch = std::env::consts::ARCH;
        let numbers = field(info, "CPU implementer").zip(field(info, "CPU part"));
        let name = match numbers {
            Some((maker, design)) => format!("Arm {maker} {design}"),
            None => field(info, "model name").unwrap_or(arch).to_owned(),
        };
        Self { name, features: field(info, "flags").or(field(info, "Features")).unwrap_or(arch).to_owned() }
    }

    fn of_sysctl(listing: &str) -> Self {
        let present =
            fields(listing).filter(|(_, value)| *value == "1").filter_map(|(key, _)| key.rsplit('.').next());
        Self {
            name: field(listing, "machdep.cpu.brand_string").unwrap_or(std::env::consts::ARCH).to_owned(),
            features: present.map(as_on_linux).collect::<Vec<_>>().join(" "),
        }
    }

    pub fn has(&self, feature: &str) -> bool {
        self.features.split(' ').any(|listed| listed == feature)
    }

    /// The name, with the features that change how floats are rounded.
    pub fn summary(&self) -> String {
        let notable = |feature: &&str| {
            ["avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16"].contains(feature)
        };
        format!("{} ({})", self.name, self.features.split(' ').filter(notable).collect::<Vec<_>>().join(" "))
    }
}

/// Runs `work` compiled for the CPU's widest vectors. The order of sums is the same on every CPU.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has just been found to have AVX-512.
            return unsafe { with_avx512(work) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has just been found to have AVX2.
            return unsafe { with_avx2(work) };
        }
    }
    work()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_system_gives_a_name_and_the_features_that_are_present() {
        let mac = "machdep.cpu.brand_string: Apple M1\nhw.optional.arm.FEAT_FHM: 1\nhw.optional.arm.FEAT_BF16: 0\nhw.optional.neon: 1";
        assert_eq!(Cpu::of_sysctl(mac).summary(), "Apple M1 (asimd)");
        assert!(Cpu::of_sysctl(mac).has("asimdfhm"));
        let arm = "processor\t: 0\nFeatures\t: fp asimd bf16\nCPU implementer\t: 0x41\nCPU part\t: 0xd40";
        assert_eq!(Cpu::of_cpuinfo(arm).summary(), "Arm 0x41 0xd40 (asimd bf16)");
        assert_eq!(
            Cpu::of_cpuinfo("model name\t: Xeon\nflags\t\t: sse fma avx2").summary(),
            "Xeon (fma avx2)"
        );
    }
}
