//! What a plan needs to know of a device.

use crate::{SetupError, launch::Card};
use cubecl::{
    features::AtomicUsage,
    ir::{ElemType, FloatKind, Type, UIntKind},
    prelude::Client,
};

/// What the compiler makes of the Hopper engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HopperSupport {
    /// It is compiled as it should be.
    Full,
    /// CubeCL compiles it, without the `cuda` feature. Its warpgroups then cannot trade registers, and it spills.
    Slow,
    /// It does not assemble.
    None,
}

/// The limits of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hardware {
    /// Ten times the compute capability that kernels are compiled for, if they may use Ampere's instructions.
    pub capability: Option<u32>,
    /// Whether the Hopper engine can be compiled, and how well.
    pub hopper: HopperSupport,
    /// This crate compiles the kernels, so the properties of CubeCL's compiler do not bind them.
    pub is_nvrtc: bool,
    /// It adds 64-bit integers atomically, and computes in f64.
    pub has_exact_sums: bool,
    /// Units are threads of the host.
    pub is_cpu: bool,
    /// For one cube, in bytes.
    pub shared_memory: usize,
    /// In one cube.
    pub max_units: usize,
    /// Cubes that run at once, if each takes a whole multiprocessor.
    pub multiprocessors: usize,
}

impl Hardware {
    /// Reads a device's limits. The first call for an NVIDIA GPU finds its compiler.
    pub fn of(client: &Client) -> Result<Self, SetupError> {
        Ok(Self::with_card(client, Card::of(client)?))
    }

    pub(crate) fn with_card(client: &Client, card: Option<&Card>) -> Self {
        let (properties, target) = (client.properties(), card.map(Card::target));
        let hardware = &properties.hardware;
        let (capability, hopper) = match target {
            Some(target) => {
                (Some(target.capability), if target.has_hopper { HopperSupport::Full } else { HopperSupport::None })
            }
            // Of CubeCL's two CUDA compilers, the one that has inline PTX offers `cp.async`.
            None => {
                let digits = properties.identity.fingerprint.strip_prefix("ptx_sm");
                (
                    digits.filter(|_| properties.features.copy_async).and_then(|digits| digits.parse().ok()),
                    HopperSupport::Slow,
                )
            }
        };
        let has_exact_sums = || {
            let wide_atomics = properties.atomic_type_usage(Type::atomic(ElemType::UInt(UIntKind::U64)));
            wide_atomics.contains(AtomicUsage::Add) && properties.supports_type(ElemType::Float(FloatKind::F64))
        };
        Self {
            capability: capability.filter(|&capability| capability >= 80),
            hopper,
            is_nvrtc: target.is_some(),
            has_exact_sums: target.is_some() || has_exact_sums(),
            is_cpu: hardware.num_cpu_cores.is_some(),
            shared_memory: hardware
                .max_shared_memory_size
                .min(target.map_or(usize::MAX, |target| target.most_shared_memory)),
            max_units: hardware.max_units_per_cube as usize,
            multiprocessors: hardware.num_streaming_multiprocessors.unwrap_or(1) as usize,
        }
    }

    /// The CPU runtime's barrier spins, which is ruinous as soon as its units have to share a core.
    pub(crate) fn units_per_cube(&self, wanted: usize) -> usize {
        if self.is_cpu { 1 } else { wanted.min(self.max_units) }
    }
}
