//! Which kernels a call runs.

use crate::{AttentionError, Engine, check::Checked};
use burn::tensor::Device;
use burn_flash_attention_kernels::plan as kernels;
use std::fmt;

/// Which kernels a call would run. Printing it says why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(crate) fused: Option<kernels::Plan>,
}

impl Plan {
    pub(crate) fn new(checked: &Checked, device: &Device, forced: Option<Engine>) -> Result<Self, AttentionError> {
        let plan = |hardware| kernels::Plan::new(&checked.problem, &checked.program.rule, &hardware, forced);
        let unfit =
            |unfit: kernels::Unfit| AttentionError::EngineUnfit { engine: Engine::Hopper, reason: unfit.to_string() };
        Ok(Self { fused: hardware(device)?.map(plan).transpose().map_err(unfit)? })
    }

    /// The engine, or `None` on a backend that is not CubeCL's and so runs
    /// [`reference`](crate::Attention::reference).
    pub fn engine(&self) -> Option<Engine> {
        self.fused.as_ref().map(kernels::Plan::engine)
    }
}

#[cfg(feature = "cubecl")]
fn hardware(device: &Device) -> Result<Option<kernels::Hardware>, AttentionError> {
    Ok(match device.as_dispatch().clone().inner() {
        burn::backend::DispatchDevice::Cube(device) => Some(kernels::Hardware::of(&device.client())),
        #[allow(unreachable_patterns)] // the other variants depend on Burn's features
        _ => None,
    })
}

/// The application may have turned on a CubeCL runtime that this crate was not told of. Burn's
/// variant for it cannot be named then, and running the reference there would hide its cost.
#[cfg(not(feature = "cubecl"))]
fn hardware(device: &Device) -> Result<Option<kernels::Hardware>, AttentionError> {
    let device = format!("{:?}", device.as_dispatch().clone().inner());
    match device.starts_with("Cube") {
        true => Err(AttentionError::FeatureOff { device }),
        false => Ok(None),
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fused {
            Some(plan) => plan.fmt(f),
            None => write!(f, "the reference in plain Burn ops, since the backend is not CubeCL's"),
        }
    }
}
