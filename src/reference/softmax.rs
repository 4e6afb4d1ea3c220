//! The softmax over keys, and its log-sum-exp. A row with no visible key gives zeros and no NaN, backward either.

use burn::tensor::{Bool, Tensor};

/// What is subtracted from a row's scores: their maximum, unless the row has no key.
pub(super) fn origin(top: Tensor<4>) -> Tensor<4> {
    top.clone().mask_fill(top.equal_elem(f64::NEG_INFINITY), 0.0)
}

/// Each row's largest visible score, or NaN if it has one.
pub(super) fn max_scores(scores: Tensor<4>, hidden: Tensor<4, Bool>) -> Tensor<3> {
    let scores = scores.without_autodiff().mask_fill(hidden, f64::NEG_INFINITY);
    scores.clone().max_dim(3).mask_fill(scores.is_nan().any_dim(3), f64::NAN).squeeze_dim(3)
}

pub(super) fn softmax(scores: Tensor<4>, hidden: Tensor<4, Bool>, sinks: Option<Tensor<4>>) -> (Tensor<4>, Tensor<3>) {
    let scores = scores.mask_fill(hidden, f64::NEG_INFINITY);
    let mut top = scores.clone().detach().max_dim(3);
    let sinks = sinks.map(|sinks| sinks.expand(top.dims()));
    if let Some(sinks) = &sinks {
        top = top.max_pair(sinks.clone().detach());
    }
    let top = origin(top);
    let weights = (scores - top.clone()).exp();
    let mut total = weights.clone().sum_dim(3);
    if let Some(sinks) = sinks {
        total = total + (sinks - top.clone()).exp();
    }
    let empty = total.clone().equal_elem(0.0);
    let total = total.mask_fill(empty.clone(), 1.0);
    let weights = weights / total.clone();
    // The gradient of a weight of zero may overflow, and would reach the whole row.
    let weights = if weights.is_tracked() { weights.clone().mask_fill(weights.equal_elem(0.0), 0.0) } else { weights };
    (weights, (top + total.log()).mask_fill(empty, f64::NEG_INFINITY).squeeze_dim(3))
}

/// Of dot products that are yet to be scaled. Where a row's largest score would overflow, its largest product is
/// subtracted first, as the kernels always do.
pub(super) fn softmax_of_products(
    products: Tensor<4>,
    scale: f64,
    hidden: Tensor<4, Bool>,
    sinks: Option<Tensor<4>>,
) -> (Tensor<4>, Tensor<3>) {
    if scale.abs() <= 1.0 {
        return softmax(products * scale, hidden, sinks);
    }
    let signed = products * scale.signum();
    let top = origin(signed.clone().detach().mask_fill(hidden.clone(), f64::NEG_INFINITY).max_dim(3));
    let peak = top.clone() * scale.abs();
    // A sink takes all the weight from scores that overflow downwards.
    let fits = if sinks.is_some() { peak.clone() } else { peak.clone().abs() }.not_equal_elem(f64::INFINITY);
    let [top, peak] = [top, peak].map(|shift| shift.mask_fill(fits.clone(), 0.0));
    let (weights, lse) = softmax((signed - top) * scale.abs(), hidden, sinks.map(|sinks| sinks - peak.clone()));
    (weights, lse + peak.squeeze_dim(3))
}
