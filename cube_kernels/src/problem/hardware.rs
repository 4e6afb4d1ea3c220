//! What a plan needs to know of a device.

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
    /// The same for any NVIDIA card, whatever its compiler can do.
    pub card_capability: Option<u32>,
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
    /// Whether one instruction adds four floats atomically, as on cards from Hopper on.
    pub(crate) fn has_vector_adds(&self) -> bool {
        self.capability > Some(90) || (self.capability == Some(90) && self.hopper == HopperSupport::Full)
    }

    /// The CPU runtime's barrier spins, which is ruinous as soon as its units have to share a core.
    pub(crate) fn units_per_cube(&self, wanted: usize) -> usize {
        if self.is_cpu { 1 } else { wanted.min(self.max_units) }
    }
}
