//! One step of a transformer's layer.

use crate::layer_norm;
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
        match self.norm_first {
            true => x.clone() + self.dropout.forward(branch(layer_norm(x, norm))),
            false => layer_norm(x.clone() + self.dropout.forward(branch(x)), norm),
        }
    }
}
