//! The norm and the rotation in plain Burn ops, for other backends.

use super::Rotary;
use crate::{check::real_dtype, linear::cast};
use burn::tensor::{DType, FloatDType, Int, Tensor};

impl Rotary {
    /// q and k, as `dtype`.
    pub(super) fn unfused(&self, heads: [Tensor<3>; 2], positions: Tensor<1, Int>, dtype: DType) -> [Tensor<3>; 2] {
        let real = real_dtype(heads[0].dtype());
        let angles = self.frequencies.clone().map(|each| {
            positions.cast(FloatDType::from(real)).unsqueeze_dims::<3>(&[1, 2]) * cast(each, real).unsqueeze()
        });
        let waves = angles.map(|angles| [angles.clone().cos(), angles.sin()]);
        [0, 1].map(|side| {
            let normed = self.norms[side].iter().fold(cast(heads[side].clone(), real), |x, (gain, epsilon)| {
                x.clone() / (x.square().mean_dim(2) + *epsilon).sqrt() * cast(gain.clone(), real).unsqueeze()
            });
            cast(waves.iter().fold(normed, |x, waves| self.turn(x, waves.clone())), dtype)
        })
    }

    /// The cosines and the sines are `[tokens, 1, pairs]`.
    fn turn(&self, heads: Tensor<3>, [cos, sin]: [Tensor<3>; 2]) -> Tensor<3> {
        let ([tokens, count, size], pairs) = (heads.dims(), cos.dims()[2]);
        let [first, second] = [0, 1].map(|twin| match self.is_interleaved {
            true => {
                let paired = heads.clone().narrow(2, 0, 2 * pairs).reshape([tokens, count, pairs, 2]);
                paired.narrow(3, twin, 1).squeeze_dim(3)
            }
            false => heads.clone().narrow(2, twin * pairs, pairs),
        });
        let mut parts = vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
        if self.is_interleaved {
            parts = vec![Tensor::stack::<4>(parts, 3).flatten(2, 3)];
        }
        parts.extend((2 * pairs < size).then(|| heads.narrow(2, 2 * pairs, size - 2 * pairs)));
        Tensor::cat(parts, 2)
    }
}
