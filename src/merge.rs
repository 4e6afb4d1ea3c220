//! Joining attentions over disjoint sets of keys.

use crate::{
    axes::{as_batch, batch_lse, packed_lse, with_axes},
    check::real_dtype,
};
use burn::tensor::{DType, Tensor};

/// Joins results of [`forward_with_lse`](crate::Attention::forward_with_lse) for the same queries over
/// disjoint sets of keys into the result over all of them. It is differentiable.
///
/// A log-sum-exp includes its sinks, so give sinks to only one part.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::*;
/// # let device = Device::flex();
/// # let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
/// let (attn, q, keys) = (Attention::new(), random([1, 2, 4, 16]), random([1, 2, 20, 16]));
/// let parts = keys.clone().chunk(2, 2).into_iter().map(|part| attn.forward_with_lse(q.clone(), part.clone(), part));
/// let (out, _) = merge(parts);
/// assert!(out.all_close(attn.forward(q, keys.clone(), keys), None, Some(1e-5)));
/// ```
///
/// # Panics
///
/// If there is no part, or the parts differ in shape or type.
#[track_caller]
pub fn merge(parts: impl IntoIterator<Item = (Tensor<4>, Tensor<3>)>) -> (Tensor<4>, Tensor<3>) {
    let parts: Vec<_> = parts.into_iter().collect();
    check_parts(&parts);
    let dtype = parts[0].0.dtype();
    if parts[0].0.dims().contains(&0) {
        return parts[0].clone();
    }

    let real = real_dtype(dtype);
    let logs: Vec<Tensor<4>> = parts.iter().map(|(_, lse)| lse.clone().cast(real).unsqueeze_dim(3)).collect();
    let top = logs.iter().map(|log| log.clone().detach()).reduce(Tensor::max_pair).expect("there is a part");
    // Rows that no part has a key for must not meet infinity less infinity, forward or backward.
    let empty = top.clone().equal_elem(f64::NEG_INFINITY);
    let top = top.mask_fill(empty.clone(), 0.0);
    let weights: Vec<_> = logs.into_iter().map(|log| (log - top.clone()).exp()).collect();
    let total = weights.iter().cloned().reduce(Tensor::add).expect("there is a part").mask_fill(empty.clone(), 1.0);
    let shares = parts.into_iter().zip(weights).map(|((out, _), weight)| out.cast(real) * (weight / total.clone()));
    let out = shares.reduce(Tensor::add).expect("there is a part");
    let lse = (top + total.log()).mask_fill(empty, f64::NEG_INFINITY);
    (out.cast(dtype), lse.squeeze_dim::<3>(3).cast(DType::F32))
}

/// As [`merge`], for results of [`forward_packed_with_lse`](crate::Attention::forward_packed_with_lse) and
/// [`forward_cached_with_lse`](crate::Attention::forward_cached_with_lse), in any mix.
///
/// # Panics
///
/// If there is no part, or the parts differ in shape or type.
#[track_caller]
pub fn merge_packed(parts: impl IntoIterator<Item = (Tensor<3>, Tensor<2>)>) -> (Tensor<3>, Tensor<2>) {
    let parts: Vec<_> = parts.into_iter().collect();
    check_parts(&parts);
    let (out, lse) = merge(parts.into_iter().map(|(out, lse)| (as_batch(out), batch_lse(lse))));
    (with_axes(out), packed_lse(lse))
}

#[track_caller]
fn check_parts<const OUT: usize, const LSE: usize>(parts: &[(Tensor<OUT>, Tensor<LSE>)]) {
    let (first, _) = parts.first().expect("merge: there are no parts; pass at least one (output, log-sum-exp)");
    let (shape, dtype) = (first.dims(), first.dtype());
    for (number, (out, lse)) in parts.iter().enumerate() {
        assert!(
            out.dims() == shape && out.dtype() == dtype && lse.dims() == shape[..LSE],
            "merge: part {number} has a {:?} output of shape {:?} and a log-sum-exp of shape {:?}; every part needs {dtype:?}, {shape:?} and {:?}",
            out.dtype(),
            out.dims(),
            lse.dims(),
            &shape[..LSE],
        );
    }
}
