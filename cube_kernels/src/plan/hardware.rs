//! What a plan needs to know of a device.

use cubecl::{features::Tma, prelude::Client};

/// The limits of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hardware {
    /// Compute capability 9.0, reached through NVRTC.
    pub is_hopper: bool,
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
        Self {
            // CubeCL's other CUDA compiler has no inline PTX, and shows it by offering no TMA.
            is_hopper: properties.identity.fingerprint == "ptx_sm90" && properties.features.tma.contains(Tma::Base),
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
