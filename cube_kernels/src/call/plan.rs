//! From a problem and a device to the kernels that will run.
//!
//! A plan is a pure function, and it is final: nothing is tuned or changed at a launch. No choice depends on a length,
//! so a new length compiles nothing. The exceptions are a call with no keys, and a cache, which has one kernel for many
//! queries and one for few, whose loads are smaller for very many sequences or for a single one.

use crate::{
    engine::{AmperePlan, DecodeTiles, HopperPlan, Kernels, Operands, PortablePlan, Unfit},
    geometry::Tiling,
    problem::{Hardware, HopperSupport, Problem},
    rule::Rule,
};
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

/// An engine, and the shapes of its kernels.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Shapes {
    Hopper(HopperPlan),
    Ampere(AmperePlan),
    AmpereDecode(DecodeTiles),
    Portable(PortablePlan),
}

/// The kernels of one call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(super) shapes: Shapes,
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
                Ok(plan) => return Self { because: plan.because.or(because), ..plan },
                Err(unfit) => because = Some((engine, unfit)),
            }
        }
        Self { because, ..Self::portable(problem, hardware) }
    }

    /// The plan of one engine. A call with no keys is left to the portable one, which only has to write zeros.
    pub fn forced(problem: &Problem, rule: &Rule, hardware: &Hardware, engine: Engine) -> Result<Self, Unfit> {
        let shapes = match engine {
            Engine::Hopper => Shapes::Hopper(HopperPlan::hopper(problem, rule, hardware)?),
            Engine::Ampere if DecodeTiles::suit(problem) => Shapes::AmpereDecode(DecodeTiles::new(problem, hardware)?),
            Engine::Ampere => Shapes::Ampere(AmperePlan::ampere(problem, rule, hardware)?),
            Engine::Portable => return Ok(Self::portable(problem, hardware)),
        };
        Ok(match problem.keys {
            0 => Self { because: Some((engine, Unfit::NoKeys)), ..Self::portable(problem, hardware) },
            _ => Self { shapes, because: None },
        })
    }

    fn portable(problem: &Problem, hardware: &Hardware) -> Self {
        Self { shapes: Shapes::Portable(PortablePlan::new(problem, hardware)), because: None }
    }

    /// The engine that runs.
    pub fn engine(&self) -> Engine {
        match self.shapes {
            Shapes::Hopper(_) => Engine::Hopper,
            Shapes::Ampere(_) | Shapes::AmpereDecode(_) => Engine::Ampere,
            Shapes::Portable(_) => Engine::Portable,
        }
    }

    /// Whether a call with work to do has fallen to the portable engine on a card with tensor cores.
    pub fn is_fallback(&self) -> bool {
        self.engine() == Engine::Portable
            && self.because.as_ref().is_some_and(|(_, unfit)| !matches!(unfit, Unfit::Device(_) | Unfit::NoKeys))
    }

    /// The most that a cube of any of the kernels takes, in bytes.
    pub fn shared_memory(&self) -> usize {
        match &self.shapes {
            Shapes::Hopper(Kernels { forward, backward }) => {
                backward.iter().map(|tiles| tiles.layout().bytes).fold(forward.layout().bytes, usize::max)
            }
            Shapes::Ampere(Kernels { forward, backward }) => {
                backward.iter().map(|shape| shape.layout().bytes).fold(forward.forward_layout().1, usize::max)
            }
            Shapes::AmpereDecode(decode) => decode.layout().2,
            Shapes::Portable(plan) => plan.shared_bytes(),
        }
    }
}

/// The operands and tiles of a tensor-core engine, as queries by keys.
fn describe(Operands { k, v, .. }: Operands, forward: Tiling, backward: Option<Tiling>) -> String {
    let rest = match backward {
        Some(Tiling { rows, columns, .. }) => format!("forward and {columns} x {rows} backward"),
        None => "that hold the query heads of one key head".into(),
    };
    let (format, Tiling { rows, columns, .. }) = (k.format.name(), forward);
    format!(" in {format}, heads {} and {} wide, tiles of {rows} x {columns} {rest}", k.channels, v.channels)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiles = match &self.shapes {
            Shapes::Hopper(Kernels { forward, backward }) => {
                describe(forward.operands, forward.tiling(), backward.first().map(|tiles| tiles.tiling()))
            }
            Shapes::Ampere(Kernels { forward, backward }) => {
                describe(forward.operands, forward.tiling(false), backward.first().map(|shape| shape.tiling()))
            }
            Shapes::AmpereDecode(DecodeTiles { tiles, warps }) => {
                format!("{}, for each of {warps} decoding warps", describe(tiles.operands, tiles.tiling(false), None))
            }
            Shapes::Portable(_) => String::new(),
        };
        write!(f, "{} engine{tiles}", self.engine())?;
        match &self.because {
            Some((faster, unfit)) => write!(f, ", since {faster} does not fit: {unfit}"),
            None => Ok(()),
        }
    }
}
