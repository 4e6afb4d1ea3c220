//! From a problem and a device to the kernels that will run. These are pure functions: nothing is
//! tuned at run time, and no choice depends on a length, so a new length compiles nothing.

mod hardware;
mod hopper;
mod portable;

pub use hardware::Hardware;
pub use hopper::{BackwardTiles, ForwardTiles, HopperPlan};
pub use portable::PortablePlan;

use crate::{Problem, rule::Rule};
use std::fmt;

/// A family of kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// Tensor cores of compute capability 9.0 (H100, H200): bf16 and f16, with head sizes that are
    /// multiples of 8 up to 256.
    Hopper,
    /// Plain CubeCL, on any of its runtimes: every float type and head size.
    Portable,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Why the Hopper engine cannot take a problem.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    /// The device is of another kind.
    #[error("the device is not an NVIDIA GPU of compute capability 9.0")]
    Device,
    /// The element type has no kernels.
    #[error("it takes bf16 and f16, not {0}")]
    Dtype(String),
    /// A head size has no kernels.
    #[error("it takes head sizes that are multiples of 8 up to 256, not {0}")]
    HeadSize(usize),
    /// A cube cannot have enough shared memory.
    #[error("it needs {needed} bytes of shared memory and the device offers {offered}")]
    SharedMemory {
        /// By the larger of the two passes.
        needed: usize,
        /// To one cube.
        offered: usize,
    },
}

/// The kernels of one call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Plan {
    /// On Hopper's tensor cores.
    Hopper(HopperPlan),
    /// In plain CubeCL.
    Portable {
        /// The shape of the kernels.
        plan: PortablePlan,
        /// What ruled Hopper out, unless the caller did.
        because: Option<Unfit>,
    },
}

impl Plan {
    /// The fastest engine that fits, or the `forced` one.
    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware, forced: Option<Engine>) -> Result<Self, Unfit> {
        let portable = |because| Self::portable(problem, hardware, because);
        match forced {
            Some(Engine::Portable) => Ok(portable(None)),
            Some(Engine::Hopper) => HopperPlan::new(problem, rule, hardware).map(Self::Hopper),
            None => {
                Ok(HopperPlan::new(problem, rule, hardware).map_or_else(|unfit| portable(Some(unfit)), Self::Hopper))
            }
        }
    }

    pub(crate) fn portable(problem: &Problem, hardware: &Hardware, because: Option<Unfit>) -> Self {
        Self::Portable { plan: PortablePlan::new(problem, hardware), because }
    }

    /// The engine that runs.
    pub fn engine(&self) -> Engine {
        match self {
            Self::Hopper(_) => Engine::Hopper,
            Self::Portable { .. } => Engine::Portable,
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hopper(HopperPlan { forward, backward }) => write!(
                f,
                "Hopper engine, heads {} wide, in tiles of {} x {} forward and {} x {} backward",
                forward.width,
                forward.queries(),
                forward.keys,
                backward.queries,
                backward.keys
            ),
            Self::Portable { because: None, .. } => write!(f, "Portable engine, as asked"),
            Self::Portable { because: Some(unfit), .. } => {
                write!(f, "Portable engine, since Hopper does not fit: {unfit}")
            }
        }
    }
}
