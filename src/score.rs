//! Rules that rewrite scores.

use crate::{
    AttentionError,
    rule::{Axis, Expression, FloatExpr, Lookup, Position, param},
};
use burn::tensor::Tensor;

/// A rule that rewrites each scaled score before the softmax. It is cheap to clone.
///
/// Gradients flow through it to q and k, and to every float tensor that it reads.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::*;
/// # let device = Device::flex();
/// # let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
/// let temperatures = lookup(Tensor::<1>::from_data([0.5, 2.0], &device));
/// let by_head = Score::from_fn(|score, at| score / temperatures.at(at.head));
/// let x = random([1, 2, 8, 16]);
/// let out = Attention::new().score(by_head).forward(x.clone(), x.clone(), x);
/// # assert_eq!(out.dims(), [1, 2, 8, 16]);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Score(Expression);

impl Score {
    /// A rule of your own, from the score so far and its place. See [`rule`](crate::rule).
    ///
    /// The closure runs once, at once. It holds the tensors that it reads as they are now, so rebuild
    /// a rule over parameters at every step.
    pub fn from_fn(rule: impl FnOnce(FloatExpr, Position) -> FloatExpr) -> Self {
        Self(Expression::of(|at| rule(FloatExpr::score(), at)))
    }

    /// `cap * tanh(score / cap)`. The cap must be positive; changing it compiles nothing.
    pub fn softcap(cap: f64) -> Self {
        let Self(rule) = Self::from_fn(|score, _| (score * param(1.0 / cap)).tanh() * param(cap));
        match cap > 0.0 && (cap as f32).is_normal() {
            true => Self(rule),
            false => Self(rule.with_fault(AttentionError::InvalidSoftcap { cap })),
        }
    }

    /// Subtracts a head's slope times the absolute [`distance`](Position::distance). `slopes` is `[Hq]`.
    pub fn alibi(slopes: Tensor<1>) -> Self {
        let slopes = Lookup::shaped(slopes, "the slopes of `Score::alibi`", &[Axis::Heads]);
        Self::from_fn(|score, at| score - slopes.at(at.head) * at.distance.float().abs())
    }

    pub(crate) fn bias(bias: Tensor<4>) -> Self {
        let bias = Lookup::pairwise(bias, "`bias`");
        Self::from_fn(|score, at| score + bias.at_pair(at))
    }

    pub(crate) fn expression(&self) -> &Expression {
        &self.0
    }
}
