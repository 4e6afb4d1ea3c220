//! What a plan needs to know of a device.

use cubecl::{
    features::AtomicUsage,
    ir::{ElemType, FloatKind, Type, UIntKind},
    prelude::Client,
};

/// The limits of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hardware {
    /// Ten times the compute capability of an NVIDIA GPU from Ampere on, reached through NVRTC.
    pub capability: Option<u32>,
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
    /// Reads a device's limits.
    pub fn of(client: &Client) -> Self {
        let properties = client.properties();
        let hardware = &properties.hardware;
        let capability = properties.identity.fingerprint.strip_prefix("ptx_sm").and_then(|digits| digits.parse().ok());
        let wide_atomics = properties.atomic_type_usage(Type::atomic(ElemType::UInt(UIntKind::U64)));
        Self {
            // CubeCL's other CUDA compiler has no inline PTX, and shows it by offering no `cp.async`.
            capability: capability.filter(|_| properties.features.copy_async),
            has_exact_sums: wide_atomics.contains(AtomicUsage::Add)
                && properties.supports_type(ElemType::Float(FloatKind::F64)),
            is_cpu: hardware.num_cpu_cores.is_some(),
            shared_memory: hardware.max_shared_memory_size,
            max_units: hardware.max_units_per_cube as usize,
            multiprocessors: hardware.num_streaming_multiprocessors.unwrap_or(1) as usize,
        }
    }

    /// The CPU runtime's barrier spins, which is ruinous as soon as its units have to share a core.
    pub(crate) fn units_per_cube(&self, wanted: usize) -> usize {
        if self.is_cpu { 1 } else { wanted.min(self.max_units) }
    }
}
