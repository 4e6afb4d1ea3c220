//! A module's linear layers, at its precision.

use crate::{
    Attention, Precision,
    linear::{cast, lowered, lowered_linear},
    warning::warn_once,
};
use burn::{
    module::Module,
    nn::{Linear, transformer::PositionWiseFeedForward},
    tensor::{DType, Tensor},
};

/// A module's `precision`. With 16 bits, what lies between its first and last projections is in that type.
#[derive(Debug, Clone, Copy)]
pub(super) struct Products(pub Option<Precision>);

impl Products {
    /// For an input that several projections share, so that it is cast once.
    pub fn lower<const D: usize>(self, x: Tensor<D>) -> Tensor<D> {
        lowered(x, self.0.unwrap_or_default())
    }

    /// What `projection.forward(x)` gives, in the type of the products.
    #[track_caller]
    pub fn project<const D: usize>(self, projection: &Linear, x: Tensor<D>) -> Tensor<D> {
        let bias = projection.bias.as_ref().map(|bias| bias.val());
        lowered_linear(x, projection.weight.val(), bias, self.0.unwrap_or_default())
    }

    /// The same in the type of the weights, for a module's last projection. Quantized ones count as f32 in 16-bit products.
    #[track_caller]
    pub fn finish<const D: usize>(self, projection: &Linear, x: Tensor<D>) -> Tensor<D> {
        let dtype = match projection.weight.val().dtype() {
            DType::QFloat(_) if matches!(self.0, Some(Precision::Bf16 | Precision::F16 | Precision::Fp8)) => DType::F32,
            dtype => dtype,
        };
        cast(self.project(projection, x), dtype)
    }

    /// What `network.forward(x)` gives.
    #[track_caller]
    pub fn feed_forward<const D: usize>(self, network: &PositionWiseFeedForward, x: Tensor<D>) -> Tensor<D> {
        // An activation that has weights of its own needs their type.
        let widen = if network.activation.num_params() > 0 { Self::finish } else { Self::project };
        let inner = network.activation.forward(widen(self, &network.linear_inner, x));
        self.finish(&network.linear_outer, network.dropout.forward(inner))
    }

    /// `attention` at this precision, if the module `name` has one.
    pub fn attention(self, attention: Attention, name: &str) -> Attention {
        let Some(precision) = self.0 else { return attention };
        if ![precision, Precision::default()].contains(&attention.precision) {
            let asked = attention.precision;
            warn_once(format!(
                "{name} applies its own precision of {precision:?}, and not the {asked:?} of the `Attention` that it is given"
            ));
        }
        attention.precision(precision)
    }
}
