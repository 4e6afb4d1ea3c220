//! Burn's transformer encoder, with fused attention.

use super::{
    TransformerEncoderLayer, TransformerEncoderLayerAutoregressiveCache,
    masks::{Masks, mask_setters},
};
use crate::{Attention, Packing, Precision};
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{activation::ActivationConfig, transformer as burns},
    tensor::{Bool, Device, Tensor},
};

/// The settings of a [`TransformerEncoder`]. It has the fields and defaults of Burn's, and loads its files.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct TransformerEncoderConfig {
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The channels inside a feed-forward network.
    pub d_ff: usize,
    /// The heads of an attention.
    pub n_heads: usize,
    /// The layers.
    pub n_layers: usize,
    /// The probability of every dropout.
    #[config(default = 0.1)]
    pub dropout: f64,
    /// Normalises before the attention and the feed-forward network, and not after.
    #[config(default = false)]
    pub norm_first: bool,
    /// Adds one to the softmax's sum, so that a head can attend to nothing.
    #[config(default = false)]
    pub quiet_softmax: bool,
    /// How the weights start.
    #[config(default = "super::default_initializer()")]
    pub initializer: Initializer,
    /// The activation of a feed-forward network.
    #[config(default = "ActivationConfig::Gelu")]
    pub activation: ActivationConfig,
    /// What a normalisation adds to the variance.
    #[config(default = 1e-5)]
    pub layer_norm_eps: f64,
}

impl TransformerEncoderConfig {
    /// An encoder with new weights.
    ///
    /// # Panics
    ///
    /// If the heads do not divide `d_model`, or the dropout is not from 0 to below 1.
    #[track_caller]
    pub fn init(&self, device: &Device) -> TransformerEncoder {
        self.burns().init(device).into()
    }

    #[track_caller]
    pub(super) fn burns(&self) -> burns::TransformerEncoderConfig {
        super::assert_divides(("n_heads", self.n_heads), ("d_model", self.d_model));
        burns::TransformerEncoderConfig::new(self.d_model, self.d_ff, self.n_heads, self.n_layers)
            .with_dropout(self.dropout)
            .with_norm_first(self.norm_first)
            .with_quiet_softmax(self.quiet_softmax)
            .with_initializer(self.initializer.clone())
            .with_activation(self.activation.clone())
            .with_layer_norm_eps(self.layer_norm_eps)
    }
}

/// A transformer encoder that stands in for Burn's. It loads that module's records, and converts from a
/// live one with `From`. It differs as [`MultiHeadAttention`](super::MultiHeadAttention) does. The [module](super) has an example.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerEncoder {
    /// The layers, in order.
    pub layers: Vec<TransformerEncoderLayer>,
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The channels inside a feed-forward network.
    pub d_ff: usize,
    /// The heads of an attention.
    pub n_heads: usize,
    /// The number of layers.
    pub n_layers: usize,
    /// The dropout that the layers were made with.
    pub dropout: f64,
    /// Whether the layers were made to normalise first.
    pub norm_first: bool,
    /// Whether the layers were made with a quiet softmax.
    pub quiet_softmax: bool,
}

impl From<burns::TransformerEncoder> for TransformerEncoder {
    fn from(module: burns::TransformerEncoder) -> Self {
        let burns::TransformerEncoder { layers, d_model, d_ff, n_heads, n_layers, dropout, norm_first, quiet_softmax } =
            module;
        Self {
            layers: layers.into_iter().map(Into::into).collect(),
            d_model,
            d_ff,
            n_heads,
            n_layers,
            dropout,
            norm_first,
            quiet_softmax,
        }
    }
}

/// The input of a [`TransformerEncoder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct TransformerEncoderInput {
    tensor: Tensor<3>,
    masks: Masks,
}

impl TransformerEncoderInput {
    /// `tensor` is `[B, S, d_model]`.
    pub fn new(tensor: Tensor<3>) -> Self {
        Self { tensor, masks: Masks::default() }
    }

    mask_setters!();
}

/// What [`TransformerEncoder::forward_autoregressive_inference`] has computed so far.
#[derive(Debug, Clone)]
pub struct TransformerEncoderAutoregressiveCache(Vec<TransformerEncoderLayerAutoregressiveCache>);

impl TransformerEncoder {
    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { layers: self.layers.into_iter().map(|layer| layer.with_precision(precision)).collect(), ..self }
    }

    /// Runs all layers, which share the tile tables of the masks. The output is `[B, S, d_model]`.
    ///
    /// # Panics
    ///
    /// Where [`MultiHeadAttention::forward`](super::MultiHeadAttention::forward) does.
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        let attention = input.masks.into_attention();
        self.layers.iter().fold(input.tensor, |x, layer| layer.forward_with(x, &attention))
    }

    /// Runs all layers on a pack, `[tokens, d_model]`, with no work on padding.
    pub fn forward_packed(&self, x: Tensor<2>, packing: &Packing, attention: &Attention) -> Tensor<2> {
        self.layers.iter().fold(x, |x, layer| layer.forward_packed(x, packing, attention))
    }

    /// Decodes as [`MultiHeadAttention::forward_cache`](super::MultiHeadAttention::forward_cache) does.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerEncoderInput,
        cache: &mut TransformerEncoderAutoregressiveCache,
    ) -> Tensor<3> {
        super::assert_cache_fits(cache.0.len(), self.layers.len());
        let (attention, layers) = (input.masks.into_attention(), self.layers.iter().zip(&mut cache.0));
        layers.fold(input.tensor, |x, (layer, cache)| layer.forward_autoregressive_with(x, &attention, cache))
    }

    /// An empty cache for [`forward_autoregressive_inference`](Self::forward_autoregressive_inference).
    pub fn new_autoregressive_cache(&self) -> TransformerEncoderAutoregressiveCache {
        TransformerEncoderAutoregressiveCache(vec![
            TransformerEncoderLayerAutoregressiveCache::empty();
            self.layers.len()
        ])
    }
}
