//! Starts a call's kernels compiling, on the caller's thread and before anything is queued.

use super::cube::element;
use crate::rule::Capture;
use burn::backend::{DispatchDevice, DispatchTensor, TensorMetadata};
use burn_flash_attention_kernels::{Call, Compiling, Inputs, Outline, compile_ahead};
use std::sync::Arc;

/// The kernels of the forward and of the backward pass. `is_tracked` says whether q, k or v is.
pub(super) fn compile(
    call: &Call,
    inputs: &Inputs<DispatchTensor>,
    captures: &[Arc<Capture>],
    is_tracked: bool,
) -> [Compiling; 2] {
    let DispatchDevice::Cube(device) = inputs.q.device().inner() else { unreachable!("a fused plan is for CubeCL") };
    let mut outlines =
        inputs.each_ref().map(|tensor| Outline { shape: tensor.shape(), dtype: element(tensor.dtype()) });
    for operand in [&mut outlines.q, &mut outlines.k, &mut outlines.v] {
        if let [tokens, heads, size] = operand.shape[..] {
            operand.shape = [1, heads, tokens, size].into();
        }
    }
    let is_learned = |&number: &usize| captures[number].is_tracked() && call.rule.is_differentiable_in(number);
    let learned: Vec<usize> = (0..captures.len()).filter(is_learned).collect();
    compile_ahead(&device.client(), call, &outlines, (is_tracked || !learned.is_empty()).then_some(&learned))
}
