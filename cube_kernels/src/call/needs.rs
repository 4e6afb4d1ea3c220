//! What a call needs of a device. An NVIDIA GPU and the CPU runtime have it all; wgpu's adapters differ.

use super::summation::Summation;
use crate::{
    problem::{Arrangement, Hardware, Inputs, Outline, Problem},
    rule::Rule,
};
use cubecl::{
    features::AtomicUsage,
    ir::{AddressType, DeviceProperties, ElemType, Type},
};

/// Why a device cannot run a call.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Lack {
    /// A tensor has a type that kernels cannot read there.
    #[error("the type {0}; `cast` q, k, v and the tensors of rules and sequences to f32 or i32")]
    Type(ElemType),
    /// Cubes add to the gradient of a captured tensor.
    #[error("atomic adds of {0}, for the gradient of a bias, of sinks or of a tensor in a rule; `detach` that tensor")]
    FloatAtomics(ElemType),
    /// A tensor is too large for offsets of 32 bits.
    #[error("64-bit addresses, for a tensor of {0} elements; split the call")]
    WideAddresses(usize),
    /// A kernel has too many tensors.
    #[error("bindings: a kernel of this call takes {needed}, and it has {offered}; capture fewer tensors")]
    Bindings {
        /// By the largest kernel.
        needed: usize,
        /// To one kernel.
        offered: usize,
    },
}

/// A call to the portable engine.
#[derive(Debug, Clone, Copy)]
pub struct Needs<'a> {
    /// Sizes and settings.
    pub problem: &'a Problem,
    /// The mask, score and sink expressions.
    pub rule: &'a Rule,
    /// The tensors.
    pub inputs: &'a Inputs<Outline>,
    /// If there will be a backward pass, the captures whose gradients it gives.
    pub learned: Option<&'a [usize]>,
}

impl Needs<'_> {
    /// The most buffers that one kernel binds, with that of its scalars.
    pub fn bindings(&self) -> usize {
        let lists = usize::from(self.rule.keep.is_some());
        // q, k, v, the output, the log-sum-exp and the normalizer.
        let forward = 6;
        // q, k, v, three gradients, and the normalizer and a delta for each of the two results.
        let both = self.learned.map_or(forward, |learned| 10 + learned.len());
        let own = match self.problem.arrangement {
            Arrangement::Dense => both + lists,
            Arrangement::Packed(_) => both + lists + 1,
            // A block table, the work list, and two for partial results.
            Arrangement::Cached(_) => forward + lists + 4 + self.inputs.scales.iter().len(),
        };
        own + self.inputs.captures.len() + 1
    }

    /// The first thing that a device lacks.
    pub fn check(&self, device: &DeviceProperties, hardware: &Hardware) -> Result<(), Lack> {
        if let Some(tensor) = self.inputs.iter().find(|tensor| !device.supports_type(tensor.dtype)) {
            return Err(Lack::Type(tensor.dtype));
        }
        let real = self.problem.real();
        let is_rounded = |&capture: &usize| {
            let shape = &self.inputs.captures[capture].shape;
            Summation::of(self.problem, self.rule, hardware, capture, shape) == Ok(Summation::Rounded)
        };
        let adds_floats = device.atomic_type_usage(Type::atomic(real)).contains(AtomicUsage::Add);
        if !adds_floats && self.learned.unwrap_or_default().iter().any(is_rounded) {
            return Err(Lack::FloatAtomics(real));
        }
        let output = self.problem.output_shape().iter().product();
        let largest = self.inputs.iter().map(|tensor| tensor.shape.num_elements()).fold(output, usize::max);
        if largest > i32::MAX as usize && !device.supports_address(AddressType::U64) {
            return Err(Lack::WideAddresses(largest));
        }
        match (self.bindings(), device.hardware.max_bindings as usize) {
            (needed, offered) if needed > offered => Err(Lack::Bindings { needed, offered }),
            _ => Ok(()),
        }
    }
}
