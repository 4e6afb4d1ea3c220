//! Rotary positions, which turn pairs of a head's first channels.

use burn::tensor::{DType, FloatDType, Int, Tensor};

/// The radians by which each pair of `size` channels turns for each position: those `given`, or else powers of `theta`.
#[track_caller]
pub(super) fn frequencies(size: usize, theta: f64, given: Option<&[f64]>) -> Vec<f64> {
    let plain = || (0..size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size as f64)).collect();
    let frequencies: Vec<f64> = given.map_or_else(plain, Vec::from);
    assert!(
        frequencies.len() == size / 2 && frequencies.iter().all(|frequency| frequency.is_finite()),
        "the rotary frequencies are {frequencies:?}; pass {} finite ones, or a positive `rope_theta`",
        size / 2
    );
    frequencies
}

pub(super) struct Rotation {
    /// Of each token and pair, `[tokens, 1, pairs]`.
    cos: Tensor<3>,
    sin: Tensor<3>,
    /// A pair is two neighbours, and not a channel of the first half with its twin in the second.
    is_interleaved: bool,
}

impl Rotation {
    /// Angles are large, so they are computed in the f32 of `frequencies`, whatever `dtype` the heads have.
    pub fn new(positions: Tensor<1, Int>, frequencies: Tensor<1>, is_interleaved: bool, dtype: DType) -> Self {
        let angles =
            positions.cast(FloatDType::F32).unsqueeze_dims::<3>(&[1, 2]) * frequencies.cast(DType::F32).unsqueeze();
        Self { cos: angles.clone().cos().cast(dtype), sin: angles.sin().cast(dtype), is_interleaved }
    }

    /// `heads` is `[tokens, H, head size]`.
    pub fn apply(&self, heads: Tensor<3>) -> Tensor<3> {
        let ([tokens, count, size], pairs) = (heads.dims(), self.cos.dims()[2]);
        let [first, second] = [0, 1].map(|twin| match self.is_interleaved {
            true => {
                let paired = heads.clone().narrow(2, 0, 2 * pairs).reshape([tokens, count, pairs, 2]);
                paired.narrow(3, twin, 1).squeeze_dim(3)
            }
            false => heads.clone().narrow(2, twin * pairs, pairs),
        });
        let (cos, sin) = (self.cos.clone(), self.sin.clone());
        let mut parts = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        if self.is_interleaved {
            parts = vec![Tensor::stack::<4>(parts, 3).flatten(2, 3)];
        }
        parts.extend((2 * pairs < size).then(|| heads.narrow(2, 2 * pairs, size - 2 * pairs)));
        Tensor::cat(parts, 2)
    }
}
