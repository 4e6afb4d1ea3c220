//! The function that stands in for Burn's.

use crate::{Attention, Mask, Score};
use burn::tensor::{Bool, Shape, Tensor, ops::AttentionModuleOptions};

/// Takes the arguments of [`burn::tensor::module::attention`] and gives its result, fused for every
/// option and in training too. In `mask`, `true` hides.
///
/// Each call builds the tile tables of `mask` anew. Layers that share a mask save that by sharing an
/// [`Attention`].
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::*;
/// # let device = Device::flex();
/// # let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Default, &device);
/// use burn::tensor::ops::AttentionModuleOptions;
///
/// let (x, options) = (random([1, 2, 8, 16]), AttentionModuleOptions { is_causal: true, ..Default::default() });
/// let ours = attention(x.clone(), x.clone(), x.clone(), None, None, options);
/// let burns = burn::tensor::module::attention(x.clone(), x.clone(), x, None, None, options);
/// assert!(ours.all_close(burns, None, Some(1e-5)));
/// ```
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
