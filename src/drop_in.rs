//! The function that stands in for Burn's.

use crate::{Attention, Mask, Score};
use burn::tensor::{Bool, Shape, Tensor, ops::AttentionModuleOptions};

/// Takes the arguments of [`burn::tensor::module::attention`] and gives its result, fused for every
/// option and in training too. In `mask`, `true` hides.
///
/// Each call builds the tile tables of `mask` anew. Layers that share a mask save that by sharing an
/// [`Attention`].
///
/// # Panics
///
/// Where [`Attention::try_forward`] returns an error.
#[track_caller]
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    attn_bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    let AttentionModuleOptions { scale, softcap, is_causal } = options;
    let mut attention =
        Attention { scale, scores: softcap.map(Score::softcap).into_iter().collect(), ..Attention::new() };
    if is_causal {
        attention = attention.mask(Mask::causal());
    }
    if let Some(mask) = mask {
        attention = attention.mask(Mask::hide(mask));
    }
    if let Some(bias) = attn_bias {
        attention = attention.bias(bias);
    }

    // Burn's matrix products broadcast batch entries and heads.
    let widest = |tensors: &[&Tensor<4>], axis: usize| {
        tensors.iter().map(|tensor| tensor.dims()[axis]).find(|&size| size != 1).unwrap_or(1)
    };
    let (batch, heads) = (widest(&[&query, &key, &value], 0), widest(&[&query, &key, &value], 1));
    let key_heads = widest(&[&key, &value], 1);
    attention.forward(
        broadcast(query, batch, heads),
        broadcast(key, batch, key_heads),
        broadcast(value, batch, key_heads),
    )
}

fn broadcast(tensor: Tensor<4>, batch: usize, heads: usize) -> Tensor<4> {
    let own = tensor.dims();
    let grown = |own: usize, wanted: usize| if own == 1 { wanted } else { own };
    let shape = [grown(own[0], batch), grown(own[1], heads), own[2], own[3]];
    if shape == own { tensor } else { tensor.expand(Shape::new(shape)) }
}
