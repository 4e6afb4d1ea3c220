//! Rotary positions, which turn each channel of a head's first half with its twin in the second.

use burn::tensor::{DType, FloatDType, Int, Tensor};

/// The cosines and sines of some tokens, `[tokens, 1, head size / 2]`.
pub(super) struct Rotation([Tensor<3>; 2]);

impl Rotation {
    /// Angles are large, so they are computed in the f32 of `frequencies`, whatever `dtype` the heads have.
    pub fn new(positions: Tensor<1, Int>, frequencies: Tensor<1>, dtype: DType) -> Self {
        let angles =
            positions.cast(FloatDType::F32).unsqueeze_dims::<3>(&[1, 2]) * frequencies.cast(DType::F32).unsqueeze();
        Self([angles.clone().cos().cast(dtype), angles.sin().cast(dtype)])
    }

    /// `heads` is `[tokens, H, head size]`.
    pub fn apply(&self, heads: Tensor<3>) -> Tensor<3> {
        let ([cos, sin], half) = (self.0.clone(), heads.dims()[2] / 2);
        let (first, second) = (heads.clone().narrow(2, 0, half), heads.narrow(2, half, half));
        Tensor::cat(vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin], 2)
    }
}
