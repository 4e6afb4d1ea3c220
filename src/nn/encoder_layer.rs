//! One layer of Burn's transformer encoder, with fused attention.

use super::{
    MultiHeadAttention, TransformerEncoderConfig,
    autoregressive::{Keys, Outputs, from_row},
    masks::Masks,
    residual::Residual,
};
use crate::{Attention, Packing, Precision};
use burn::{
    module::Module,
    nn::{
        Dropout, LayerNorm,
        transformer::{self as burns, PositionWiseFeedForward},
    },
    tensor::{Bool, Device, Tensor},
};

/// One layer of a [`TransformerEncoder`](super::TransformerEncoder).
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerEncoderLayer {
    /// The attention.
    pub mha: MultiHeadAttention,
    /// The feed-forward network.
    pub pwff: PositionWiseFeedForward,
    /// The normalisation between the two.
    pub norm_1: LayerNorm,
    /// The normalisation at the layer's end, or at its start if `norm_first`.
    pub norm_2: LayerNorm,
    /// The dropout of what either adds to its input.
    pub dropout: Dropout,
    /// Whether each gets a normalised input, and not a normalised output.
    pub norm_first: bool,
}

impl From<burns::TransformerEncoderLayer> for TransformerEncoderLayer {
    fn from(layer: burns::TransformerEncoderLayer) -> Self {
        let burns::TransformerEncoderLayer { mha, pwff, norm_1, norm_2, dropout, norm_first } = layer;
        Self { mha: mha.into(), pwff, norm_1, norm_2, dropout, norm_first }
    }
}

/// What [`TransformerEncoderLayer::forward_autoregressive_inference`] has computed so far.
#[derive(Debug, Clone)]
pub struct TransformerEncoderLayerAutoregressiveCache {
    keys: Keys,
    outputs: Outputs,
}

impl TransformerEncoderLayerAutoregressiveCache {
    /// One that holds no token.
    pub fn empty() -> Self {
        Self { keys: Keys::default(), outputs: Outputs::default() }
    }
}

impl TransformerEncoderLayer {
    /// A layer with new weights.
    ///
    /// # Panics
    ///
    /// Where [`TransformerEncoderConfig::init`] does.
    #[track_caller]
    pub fn new(config: &TransformerEncoderConfig, device: &Device) -> Self {
        burns::TransformerEncoderLayer::new(&config.burns(), device).into()
    }

    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { mha: self.mha.with_precision(precision), ..self }
    }

    /// Runs the layer on `[B, S, d_model]`, with the masks of [`TransformerEncoderInput`](super::TransformerEncoderInput).
    ///
    /// # Panics
    ///
    /// Where [`MultiHeadAttention::forward`] does.
    pub fn forward(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
    ) -> Tensor<3> {
        self.forward_with(input, &Masks { padding: mask_pad, pairs: mask_attn, ..Masks::default() }.into_attention())
    }

    /// As [`forward`](Self::forward), with the masks, score rules and other settings of `attention`.
    pub fn forward_with(&self, input: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let heads = self.mha.heads();
        self.around(input, |x| heads.attend(x.clone(), heads.keys([x.clone(), x]), attention))
    }

    /// As [`forward_with`](Self::forward_with), on a pack, `[tokens, d_model]`.
    pub fn forward_packed(&self, input: Tensor<2>, packing: &Packing, attention: &Attention) -> Tensor<2> {
        self.around(input, |x| self.mha.heads().attend_packed(x, packing, attention))
    }

    /// Decodes as [`MultiHeadAttention::forward_cache`] does.
    pub fn forward_autoregressive_inference(
        &self,
        input: Tensor<3>,
        mask_pad: Option<Tensor<2, Bool>>,
        mask_attn: Option<Tensor<3, Bool>>,
        cache: &mut TransformerEncoderLayerAutoregressiveCache,
    ) -> Tensor<3> {
        let masks = Masks { padding: mask_pad, pairs: mask_attn, ..Masks::default() };
        self.forward_autoregressive_with(input, &masks.into_attention(), cache)
    }

    /// As [`forward_autoregressive_inference`](Self::forward_autoregressive_inference), with an `attention`.
    pub fn forward_autoregressive_with(
        &self,
        input: Tensor<3>,
        attention: &Attention,
        cache: &mut TransformerEncoderLayerAutoregressiveCache,
    ) -> Tensor<3> {
        let heads = self.mha.heads();
        cache.outputs.extend(input, &mut cache.keys, |new, first, keys| {
            let attention = from_row(attention, first);
            self.around(new, |x| heads.attend(x.clone(), keys.push(&heads, [x.clone(), x]), &attention))
        })
    }

    fn around<const D: usize>(&self, x: Tensor<D>, attend: impl FnOnce(Tensor<D>) -> Tensor<D>) -> Tensor<D> {
        let residual = Residual { dropout: &self.dropout, norm_first: self.norm_first };
        let [first, second] = if self.norm_first { [&self.norm_2, &self.norm_1] } else { [&self.norm_1, &self.norm_2] };
        let products = self.mha.heads().products;
        residual.add(residual.add(x, first, |x| attend(products.lower(x))), second, |x| {
            products.feed_forward(&self.pwff, x)
        })
    }
}
