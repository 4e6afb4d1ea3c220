//! From a problem and a device to the kernels that will run. These are pure functions: nothing is
//! tuned at run time, and no choice depends on a length, so a new length compiles nothing. Only a cache
//! has three kernels: for many queries, and for few in few sequences or in many.

mod ampere;
mod hardware;
mod hopper;
mod needs;
mod portable;
mod summation;
mod tensor_core;

pub use ampere::{Streams, SweepTiles, Tiles};
pub use hardware::{Hardware, HopperSupport};
pub(crate) use hopper::{BARRIER_BYTES, GROUP_ROWS};
pub use hopper::{BackwardTiles, ForwardTiles};
pub use needs::{Lack, Needs};
pub use portable::PortablePlan;
pub use summation::{Summation, Unordered};
pub use tensor_core::Kernels;
pub(crate) use tensor_core::{Heads, Operand, Sweep};

use crate::{Arrangement, Problem, rule::Rule};
use std::fmt;

/// A family of kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// Tensor cores of compute capability 9.0 (H100, H200): bf16 and f16, with head sizes up to 256.
    Hopper,
    /// Tensor cores of compute capability 8.0 or later: bf16, f16 and TF32, with head sizes up to 256.
    Ampere,
    /// Plain CubeCL, on any of its runtimes: every float type and head size.
    Portable,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Why an engine cannot take a problem.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    /// The device is of another kind.
    #[error("the device is not an NVIDIA GPU of compute capability {0}")]
    Device(&'static str),
    /// The compiler lacks an instruction.
    #[error("it needs NVRTC from CUDA 12.1 or later")]
    OldCompiler,
    /// It would run, but more slowly than the next engine.
    #[error("it is slow without the `cuda` feature")]
    NoCudaFeature,
    /// Tensor cores round their operands.
    #[error("tensor cores have no exact {0}")]
    Exact(String),
    /// Hopper's instructions cannot transpose TF32.
    #[error("it takes f32 only with a `precision` of bf16 or f16")]
    Tf32,
    /// Decoding waits for memory, which Hopper's instructions do nothing for.
    #[error("it does not read a cache")]
    Cache,
    /// A head size has no kernels.
    #[error("it takes head sizes up to {limit}, not {size}")]
    HeadSize {
        /// The larger of the call's two.
        size: usize,
        /// The engine's largest.
        limit: usize,
    },
    /// A cube cannot have enough shared memory.
    #[error("it needs {needed} bytes of shared memory and is offered {offered}")]
    SharedMemory {
        /// By the smallest tiles of one kernel.
        needed: usize,
        /// To one cube.
        offered: usize,
    },
}

/// An engine, and the shapes of its kernels.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Shapes {
    Hopper(Kernels<ForwardTiles, BackwardTiles>),
    Ampere(Kernels<Tiles, SweepTiles>),
    /// The Ampere engine's kernel for a cache and many queries.
    AmpereCached(Tiles),
    /// Its kernel for a cache and few queries.
    AmpereDecode(Streams),
    Portable(PortablePlan),
}

/// The kernels of one call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(crate) shapes: Shapes,
    /// What ruled out the next faster engine, if there is one and the caller did not.
    because: Option<(Engine, Unfit)>,
}

impl Plan {
    /// The fastest engine that fits.
    pub fn fastest(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Self {
        let mut because = None;
        for engine in [Engine::Hopper, Engine::Ampere] {
            match Self::forced(problem, rule, hardware, engine) {
                Ok(_) if engine == Engine::Hopper && hardware.hopper == HopperSupport::Slow => {
                    because = Some((engine, Unfit::NoCudaFeature));
                }
                Ok(plan) => return Self { because, ..plan },
                Err(unfit) => because = Some((engine, unfit)),
            }
        }
        Self { because, ..Self::portable(problem, hardware) }
    }

    /// The plan of one engine.
    pub fn forced(problem: &Problem, rule: &Rule, hardware: &Hardware, engine: Engine) -> Result<Self, Unfit> {
        let is_cached = matches!(problem.arrangement, Arrangement::Cached(_));
        let shapes = match engine {
            Engine::Hopper if is_cached => return Err(Unfit::Cache),
            Engine::Ampere if is_cached => ampere::plan_cached(problem, rule, hardware)?,
            Engine::Hopper => Shapes::Hopper(hopper::plan(problem, rule, hardware)?),
            Engine::Ampere => Shapes::Ampere(ampere::plan(problem, rule, hardware)?),
            Engine::Portable => return Ok(Self::portable(problem, hardware)),
        };
        Ok(Self { shapes, because: None })
    }

    pub(crate) fn portable(problem: &Problem, hardware: &Hardware) -> Self {
        Self { shapes: Shapes::Portable(PortablePlan::new(problem, hardware)), because: None }
    }

    /// The engine that runs.
    pub fn engine(&self) -> Engine {
        match self.shapes {
            Shapes::Hopper(_) => Engine::Hopper,
            Shapes::Ampere(_) | Shapes::AmpereCached(_) | Shapes::AmpereDecode(_) => Engine::Ampere,
            Shapes::Portable(_) => Engine::Portable,
        }
    }

    /// The most that a cube of any of the kernels takes, in bytes.
    pub fn shared_memory(&self) -> usize {
        match &self.shapes {
            Shapes::Hopper(kernels) => kernels
                .backward
                .iter()
                .map(BackwardTiles::shared_bytes)
                .fold(kernels.forward.shared_bytes(), usize::max),
            Shapes::Ampere(kernels) => kernels
                .backward
                .iter()
                .map(|shape| shape.shared_bytes())
                .fold(kernels.forward.forward_bytes(), usize::max),
            Shapes::AmpereCached(tiles) => tiles.forward_bytes(),
            Shapes::AmpereDecode(streams) => streams.shared_bytes(),
            Shapes::Portable(plan) => plan.shared_bytes(),
        }
    }

    /// The products, and the queries and keys of a tile forward and backward.
    fn tiles(&self) -> Option<(Heads, [usize; 4])> {
        match &self.shapes {
            Shapes::Hopper(Kernels { forward, backward }) => {
                Some((forward.heads, [forward.queries(), forward.keys, backward[0].columns, backward[0].rows]))
            }
            Shapes::Ampere(Kernels { forward, backward }) => {
                let backward = backward[0].tiles;
                Some((forward.heads, [forward.rows(), forward.columns, backward.columns, backward.rows()]))
            }
            Shapes::AmpereCached(_) | Shapes::AmpereDecode(_) | Shapes::Portable(_) => None,
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} engine", self.engine())?;
        if let Some((Heads { operand, scoring, weighting }, [a, b, c, d])) = self.tiles() {
            let operand = format!("{operand:?}").to_lowercase();
            write!(f, " in {operand}, heads {scoring} and {weighting} wide, ")?;
            write!(f, "tiles of {a} x {b} forward and {c} x {d} backward")?;
        }
        match &self.because {
            Some((faster, unfit)) => write!(f, ", since {faster} does not fit: {unfit}"),
            None => Ok(()),
        }
    }
}
