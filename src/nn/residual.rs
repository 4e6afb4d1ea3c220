//! One step of a transformer's layer.

use crate::{layer_norm, linear::assert_same_type};
use burn::{
    nn::{Dropout, LayerNorm},
    tensor::Tensor,
};

pub(super) struct Residual<'a> {
    pub dropout: &'a Dropout,
    pub norm_first: bool,
}

impl Residual<'_> {
    /// Adds `branch` to `x`, and normalises the branch's input or else the sum.
    pub fn add<const D: usize>(
        &self,
        x: Tensor<D>,
        norm: &LayerNorm,
        branch: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Tensor<D> {
        let added = self.dropout.forward(branch(if self.norm_first { layer_norm(x.clone(), norm) } else { x.clone() }));
        // A precision lowers both to one type, so no product has noticed. Without fusion, Burn would add their bits.
        assert_same_type("a transformer layer", x.dtype(), "the weights are", added.dtype());
        if self.norm_first { x + added } else { layer_norm(x + added, norm) }
    }
}
