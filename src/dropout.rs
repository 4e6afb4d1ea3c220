//! Dropout, as one more expression of a call's rule.
//!
//! Each query and each key of a head gets a hashed, odd word. Their product is as good as uniform, and
//! a weight stays if that is large enough. So a score costs one multiplication and one comparison, and
//! the pattern depends on nothing but the seed and the place.

use crate::{
    AttentionError,
    rule::{Capture, Expression, IntExpr, Lookup, Program, param},
};
use burn::{
    backend::TensorMetadata,
    tensor::{DType, Device, Distribution, Int, Tensor},
};
use std::sync::Arc;

const SEED_WORDS: usize = 4;
/// Burn draws integers through `f32`.
const SEED_BITS: u32 = 24;

/// A probability above zero.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Dropout(f64);

/// Hashes `value` under two keys, with the multipliers of MurmurHash3 and the golden ratio.
fn mix(value: IntExpr, first: IntExpr, second: IntExpr) -> IntExpr {
    let fold = |word: IntExpr, bits: i32| word ^ word.shift_right_unsigned(bits);
    let [a, b, c] = [0x9e37_79b1_u32, 0x85eb_ca6b, 0xc2b2_ae35].map(u32::cast_signed);
    fold(fold(fold(value * a + first, 16) * b + second, 15) * c, 16)
}

impl Dropout {
    /// `None` if it drops nothing.
    pub fn new(probability: f64) -> Result<Option<Self>, AttentionError> {
        match (0.0..=1.0).contains(&probability) {
            true => Ok((probability > 0.0).then_some(Self(probability))),
            false => Err(AttentionError::InvalidDropout { probability }),
        }
    }

    pub fn survivor_scale(self) -> f64 {
        if self.0 < 1.0 { 1.0 / (1.0 - self.0) } else { 0.0 }
    }

    /// Whether a weight stays. Its seed is blank until [`draw_seed`].
    pub fn retain(self, device: &Device) -> Expression {
        let blank = Tensor::<1, Int>::empty([SEED_WORDS], (&device.clone().without_autodiff(), DType::I32));
        let seed = Lookup::shaped(blank, "the seed of dropout", &[]);
        let threshold = (f64::from(i32::MIN) + self.0 * 2f64.powi(32)).round() as i32;
        Expression::of(|at| {
            let [a, b, c, d]: [IntExpr; SEED_WORDS] = std::array::from_fn(|word| seed.at(word));
            let first = mix(mix(at.batch, a, b) + at.head, c, d);
            let second = mix(first, b, a);
            ((mix(at.q, first, second) | 1) * (mix(at.kv, second, first) | 1)).ge(param(threshold))
        })
    }
}

/// Draws from the device's generator if `program` has dropout. A call that is only planned, or is
/// refused, does not get here and so leaves that generator as it was.
pub(crate) fn draw_seed(program: &mut Program) {
    if let Some(seed) = program.captures.last_mut().filter(|_| program.rule.retain.is_some()) {
        let words = Distribution::Uniform(0.0, f64::from(1 << SEED_BITS));
        let drawn = Tensor::<1, Int>::random([SEED_WORDS], words, (&Device::new(seed.tensor.device()), DType::I32));
        *seed = Arc::new(Capture { tensor: drawn.into_dispatch(), name: seed.name, axes: Vec::new() });
    }
}
