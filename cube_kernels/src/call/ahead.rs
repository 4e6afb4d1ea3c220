//! Compiling a call's kernels before they are launched.
//!
//! A launch that finds its kernel missing holds up the device's thread, and with it every other user of the device.
//! So the first call of a kind *rehearses* its passes on tensors without memory. That starts all their kernels
//! compiling side by side, and the caller's own thread does the waiting. A rehearsal takes the tensors to be
//! contiguous; a kernel that it does not foresee, such as a copy, is compiled when it is launched.

use super::{
    arguments::Call,
    passes::{attend_with_lse, differentiate},
};
use crate::{
    algorithm::may_sum_sink_by_score,
    launch::{Card, Compiled, Launcher},
    problem::{Incoming, Inputs, Outline},
    tile::OCTET,
};
use cubecl::prelude::Client;
use cubecl_common::hash::StableHasher;
use std::{
    collections::HashMap,
    hash::Hash,
    mem::discriminant,
    sync::{LazyLock, Mutex, PoisonError},
};

/// The kernels of a pass, which may still be compiling.
#[derive(Clone, Copy, Default)]
pub struct Compiling(&'static [&'static Compiled]);

impl Compiling {
    /// Returns when the compilers have ended. If one has failed, that shows in the results of the pass.
    pub fn wait(self) {
        self.0.iter().for_each(|kernel| kernel.wait());
    }
}

impl std::fmt::Debug for Compiling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Compiling({} kernels)", self.0.len())
    }
}

/// Starts to compile the forward pass of a call, and its backward pass if `learned` numbers the captures that will
/// want gradients. Gives the two in that order. It does nothing where CubeCL compiles the kernels.
pub fn compile_ahead(
    client: &Client,
    call: &Call,
    inputs: &Inputs<Outline>,
    learned: Option<&[usize]>,
) -> [Compiling; 2] {
    static KNOWN: LazyLock<Mutex<HashMap<u128, [Compiling; 2]>>> = LazyLock::new(Mutex::default);
    if !matches!(Card::of(client), Ok(Some(_))) || call.problem.is_empty() {
        return Default::default();
    }
    // A v that has more channels than the values is most likely k itself.
    let is_latent =
        inputs.v.shape == inputs.k.shape && inputs.v.shape.last() > Some(&call.problem.stored(call.problem.value_size));
    let kind = kind(client, call, inputs, learned) ^ u128::from(is_latent);
    *KNOWN.lock().unwrap_or_else(PoisonError::into_inner).entry(kind).or_insert_with(|| {
        let real = call.problem.real();
        let ((inputs, saved), forward) = Launcher::rehearse(client, real, |launcher| {
            let mut inputs = inputs.clone().map(|tensor| launcher.empty(&tensor.shape, tensor.dtype));
            // Burn pads the rows of what it allocates, which decides how a bias is loaded.
            if let Some((bias, _)) = call.rule.pairwise_load() {
                let bias = &mut inputs.captures[bias];
                *bias = launcher.empty_padded(&bias.shape, bias.dtype, OCTET);
            }
            if is_latent {
                inputs.v = inputs.k.clone();
            }
            let saved = attend_with_lse(launcher, call, &inputs);
            (inputs, saved)
        });
        let incoming = Incoming { out: saved.out.clone(), lse: None };
        let (_, backward) = Launcher::rehearse(client, real, |launcher| {
            learned.map(|learned| differentiate(launcher, call, &inputs, &saved, &incoming, learned))
        });
        [forward, backward].map(|kernels| Compiling(kernels.leak()))
    })
}

/// Calls of one kind have the same main kernels, whatever their lengths.
fn kind(client: &Client, call: &Call, inputs: &Inputs<Outline>, learned: Option<&[usize]>) -> u128 {
    let mut hasher = StableHasher::new();
    (client.service_id(), &call.plan.shapes, &call.rule, call.problem.is_deterministic, learned).hash(&mut hasher);
    (call.plan.prefixes.as_ref().map(|plan| &plan.shapes), call.problem.is_batch_invariant).hash(&mut hasher);
    (discriminant(&inputs.sequences), call.problem.may_list_recycled_pages()).hash(&mut hasher);
    may_sum_sink_by_score(&call.problem, &call.rule).hash(&mut hasher);
    for tensor in inputs.iter() {
        let is_huge = tensor.shape.num_elements() > i32::MAX as usize;
        (tensor.dtype, tensor.shape.num_dims(), is_huge).hash(&mut hasher);
    }
    hasher.finalize()
}
