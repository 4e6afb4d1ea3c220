//! From a problem and a device to the kernels that will run.
//!
//! A plan is a pure function, and it is final: nothing is tuned or changed at a launch. Lengths are run-time values, so
//! they only sort a call into one of a few classes, which `docs/architecture.md` lists.

use super::tensor_cores::{OnHopper, TensorCores};
use crate::{
    engine::{PortablePlan, Unfit},
    problem::{Band, Hardware, HopperSupport, Precision, Problem},
    rule::Rule,
};
use std::fmt;

/// A family of kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// Tensor cores of compute capability 9.0 (H100, H200): bf16 and f16, with head sizes up to 576.
    Hopper,
    /// Tensor cores of compute capability 8.0 or later: bf16, f16 and TF32, with head sizes up to 576.
    Ampere,
    /// Plain CubeCL, on any of its runtimes: every float type and head size.
    Portable,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The shapes of a call's kernels.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Shapes {
    TensorCores(Box<TensorCores>),
    Portable(PortablePlan),
}

/// The kernels of one call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(super) shapes: Shapes,
    /// What ruled out the next faster engine, if there is one and the caller did not.
    because: Option<(Engine, Unfit)>,
    /// For the prefixes that sequences share, if they are read apart.
    pub(super) prefixes: Option<Box<Plan>>,
}

impl Plan {
    /// The fastest engine that fits, for each pass.
    pub fn fastest(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Self {
        let unfit = match Self::on_tensor_cores(problem, rule, hardware, OnHopper::WhereFaster) {
            Ok(_) if hardware.hopper == HopperSupport::Slow => Unfit::NoCudaFeature,
            Ok(plan) => return plan,
            Err(unfit) => unfit,
        };
        match Self::on_tensor_cores(problem, rule, hardware, OnHopper::Unfit) {
            Ok(plan) => Self { because: plan.because.or(Some((Engine::Hopper, unfit))), ..plan },
            Err(unfit) => Self { because: Some((Engine::Ampere, unfit)), ..Self::portable(problem, hardware) },
        }
    }

    /// The plan of one engine.
    pub fn forced(problem: &Problem, rule: &Rule, hardware: &Hardware, engine: Engine) -> Result<Self, Unfit> {
        match engine {
            Engine::Hopper => Self::on_tensor_cores(problem, rule, hardware, OnHopper::Both),
            Engine::Ampere => Self::on_tensor_cores(problem, rule, hardware, OnHopper::Neither),
            Engine::Portable if problem.precision == Precision::Fp8 => Err(Unfit::Fp8Engine),
            Engine::Portable => Ok(Self::portable(problem, hardware)),
        }
    }

    /// The same plan, with the prefixes that sequences share read apart, by a plan `of_prefixes`, if the call allows it.
    /// Every query must see all of its prefix, and treat it as the others do.
    pub fn sharing(self, problem: &Problem, rule: &Rule, of_prefixes: impl FnOnce() -> Option<Self>) -> Self {
        let Band { lowest, highest, ceiling } = problem.band;
        let sees_all = lowest.unsigned_abs() as usize >= problem.keys
            && lowest < 0
            && highest >= 0
            && ceiling == Band::ALL.ceiling;
        let may_share = sees_all && rule.ignores_places() && !problem.is_batch_invariant && !problem.is_empty();
        Self { prefixes: may_share.then(of_prefixes).flatten().map(Box::new), ..self }
    }

    /// Whether it is [`sharing`](Self::sharing).
    pub fn shares_prefixes(&self) -> bool {
        self.prefixes.is_some()
    }

    /// A call with no keys is left to the portable engine, which only has to write zeros.
    fn on_tensor_cores(problem: &Problem, rule: &Rule, hardware: &Hardware, hopper: OnHopper) -> Result<Self, Unfit> {
        let plan = Self {
            shapes: Shapes::TensorCores(TensorCores::new(problem, rule, hardware, hopper)?.into()),
            because: None,
            prefixes: None,
        };
        Ok(match problem.keys {
            0 => Self { because: Some((plan.engine(), Unfit::NoKeys)), ..Self::portable(problem, hardware) },
            _ => plan,
        })
    }

    fn portable(problem: &Problem, hardware: &Hardware) -> Self {
        Self { shapes: Shapes::Portable(PortablePlan::new(problem, hardware)), because: None, prefixes: None }
    }

    /// The engine that runs the forward pass.
    pub fn engine(&self) -> Engine {
        match &self.shapes {
            Shapes::TensorCores(kernels) if kernels.is_forward_on_hopper() => Engine::Hopper,
            Shapes::TensorCores(_) => Engine::Ampere,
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
        let own = match &self.shapes {
            Shapes::TensorCores(kernels) => kernels.shared_memory(),
            Shapes::Portable(plan) => plan.shared_bytes(),
        };
        self.prefixes.iter().map(|plan| plan.shared_memory()).fold(own, usize::max)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} engine", self.engine())?;
        if let Shapes::TensorCores(kernels) = &self.shapes {
            write!(f, " {kernels}")?;
        }
        if let Some((faster, unfit)) = &self.because {
            write!(f, ", since {faster} does not fit: {unfit}")?;
        }
        self.prefixes.iter().try_for_each(|plan| write!(f, "; each shared prefix is read once, on the {plan}"))
    }
}
