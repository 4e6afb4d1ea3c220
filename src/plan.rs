//! Which kernels a call runs.

use crate::{Attention, AttentionError, Engine, Precision, check::Checked, placement::Placement};
use burn::{
    backend::TensorMetadata,
    tensor::{Device, Tensor},
};
use burn_flash_attention_kernels::{Arrangement, Problem, plan as kernels};
use std::fmt;

/// What WebGPU promises, and so the least that any device has. The helper kernels count on it.
const LEAST_SHARED_MEMORY: usize = 16 << 10;

/// Which kernels a call would run. Printing it says why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub(crate) fused: Option<kernels::Plan>,
}

impl Plan {
    pub(crate) fn new<const Q: usize, const K: usize>(
        attention: &Attention,
        checked: &Checked,
        placement: &Placement,
        inputs: (&Tensor<Q>, [&Tensor<K>; 2]),
    ) -> Result<Self, AttentionError> {
        let device = &inputs.0.device();
        let limit = attention.shared_memory_limit.unwrap_or(usize::MAX);
        if limit < LEAST_SHARED_MEMORY {
            return Err(AttentionError::SharedMemoryLimit { limit, least: LEAST_SHARED_MEMORY });
        }
        let is_fp8 = attention.precision == Precision::Fp8;
        let Some(mut hardware) = hardware(device)? else {
            return match (is_fp8, attention.is_batch_invariant) {
                (true, _) => Err(AttentionError::Fp8Unfit { reason: kernels::Unfit::Fp8Engine.to_string() }),
                (_, true) => Err(AttentionError::NotBatchInvariant {}),
                _ => Ok(Self { fused: None }),
            };
        };
        if is_fp8 {
            check_fp8(&checked.problem)?;
        }
        hardware.shared_memory = hardware.shared_memory.min(limit);
        if attention.is_deterministic {
            check_summations(checked, &hardware)?;
        }
        #[cfg(feature = "cubecl")]
        if !hardware.is_nvrtc {
            crate::op::Outlines::new(checked, placement, false, inputs, device).check(checked, &hardware)?;
        }
        let (problem, rule) = (&checked.problem, &checked.program.rule);
        let plan_for = |problem| match attention.engine.or(is_fp8.then_some(Engine::Hopper)) {
            Some(engine) => kernels::Plan::forced(&problem, rule, &hardware, engine).map_err(|unfit| match is_fp8 {
                true => AttentionError::Fp8Unfit { reason: unfit.to_string() },
                false => AttentionError::EngineUnfit { engine, reason: unfit.to_string() },
            }),
            None => Ok(kernels::Plan::fastest(&problem, rule, &hardware)),
        };
        let of_prefixes = || {
            let shared = placement.shared.as_ref()?;
            plan_for(problem.of_prefixes(shared.count, shared.longest_queries)).ok()
        };
        Ok(Self { fused: Some(plan_for(*problem)?.sharing(problem, rule, of_prefixes)) })
    }

    /// The engine of the forward pass, or `None` on a backend that is not CubeCL's and so runs
    /// [`reference`](crate::Attention::reference).
    pub fn engine(&self) -> Option<Engine> {
        self.fused.as_ref().map(kernels::Plan::engine)
    }

    /// The most shared memory that a cube of the forward or backward kernels takes, in bytes.
    pub fn shared_memory(&self) -> usize {
        self.fused.as_ref().map_or(0, kernels::Plan::shared_memory)
    }
}

/// What eight bits cannot do on any device.
fn check_fp8(problem: &Problem) -> Result<(), AttentionError> {
    let reason = match problem.arrangement {
        _ if problem.has_backward => "it has no backward pass, and autodiff tracks an input",
        _ if problem.is_batch_invariant => "neighbouring values share a scale, so it is not `batch_invariant`",
        Arrangement::Packed(_) => "it takes a batch, and not a pack",
        Arrangement::Cached(_) => "it takes a batch; to keep keys in eight bits, see `KvCacheConfig::with_fp8`",
        Arrangement::Dense => return Ok(()),
    };
    Err(AttentionError::Fp8Unfit { reason: reason.into() })
}

/// Makes sure that the gradient of each learned capture can be summed in a way that no order changes.
fn check_summations(checked: &Checked, hardware: &kernels::Hardware) -> Result<(), AttentionError> {
    let Checked { problem, program, .. } = checked;
    for number in program.learned() {
        let capture = &program.captures[number];
        let shape = capture.tensor.shape().to_vec();
        if let Err(unordered) = kernels::Summation::of(problem, &program.rule, hardware, number, &shape) {
            return Err(AttentionError::NotDeterministic {
                tensor: capture.name,
                shape,
                reason: unordered.to_string(),
            });
        }
    }
    Ok(())
}

/// `None` if the device is not CubeCL's.
#[cfg(feature = "cubecl")]
pub(crate) fn client(device: &Device) -> Option<cubecl::prelude::Client> {
    match device.as_dispatch().clone().inner() {
        burn::backend::DispatchDevice::Cube(device) => Some(device.client()),
        #[allow(unreachable_patterns)] // the other variants depend on Burn's features
        _ => None,
    }
}

/// `None` if the device is not CubeCL's.
#[cfg(feature = "cubecl")]
pub(crate) fn hardware(device: &Device) -> Result<Option<kernels::Hardware>, AttentionError> {
    let hardware = client(device).map(|client| kernels::Hardware::of(&client)).transpose();
    hardware.map_err(|error| AttentionError::CudaSetup { reason: error.to_string() })
}

/// The application may have turned on a CubeCL runtime that this crate was not told of. Burn's
/// variant for it cannot be named then, and running the reference there would hide its cost.
#[cfg(not(feature = "cubecl"))]
pub(crate) fn hardware(device: &Device) -> Result<Option<kernels::Hardware>, AttentionError> {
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
