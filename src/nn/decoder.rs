//! Burn's transformer decoder, with fused attention.

use super::{TransformerDecoderInput, TransformerDecoderLayer, TransformerDecoderLayerAutoregressiveCache};
use crate::Precision;
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{activation::ActivationConfig, transformer as burns},
    tensor::{Device, Tensor},
};

/// The settings of a [`TransformerDecoder`]. It has the fields and defaults of Burn's, and loads its files.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct TransformerDecoderConfig {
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
    /// Normalises before each attention and the feed-forward network, and not after.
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

impl TransformerDecoderConfig {
    /// A decoder with new weights.
    ///
    /// # Panics
    ///
    /// If the heads do not divide `d_model`, or the dropout is not from 0 to below 1.
    #[track_caller]
    pub fn init(&self, device: &Device) -> TransformerDecoder {
        self.burns().init(device).into()
    }

    #[track_caller]
    pub(super) fn burns(&self) -> burns::TransformerDecoderConfig {
        super::assert_divides(("n_heads", self.n_heads), ("d_model", self.d_model));
        burns::TransformerDecoderConfig::new(self.d_model, self.d_ff, self.n_heads, self.n_layers)
            .with_dropout(self.dropout)
            .with_norm_first(self.norm_first)
            .with_quiet_softmax(self.quiet_softmax)
            .with_initializer(self.initializer.clone())
            .with_activation(self.activation.clone())
            .with_layer_norm_eps(self.layer_norm_eps)
    }
}

/// A transformer decoder that stands in for Burn's. It loads that module's records, and converts from a
/// live one with `From`. It differs as [`MultiHeadAttention`](super::MultiHeadAttention) does.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerDecoder {
    /// The layers, in order.
    pub layers: Vec<TransformerDecoderLayer>,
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

impl From<burns::TransformerDecoder> for TransformerDecoder {
    fn from(module: burns::TransformerDecoder) -> Self {
        let burns::TransformerDecoder { layers, d_model, d_ff, n_heads, n_layers, dropout, norm_first, quiet_softmax } =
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

/// What [`TransformerDecoder::forward_autoregressive_inference`] has computed so far.
#[derive(Debug, Clone)]
pub struct TransformerDecoderAutoregressiveCache(Vec<TransformerDecoderLayerAutoregressiveCache>);

impl TransformerDecoder {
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
    pub fn forward(&self, input: TransformerDecoderInput) -> Tensor<3> {
        self.layers.iter().fold(input.with_shared_tables(), |input, layer| layer.forward(input)).into_target()
    }

    /// Decodes as [`MultiHeadAttention::forward_cache`](super::MultiHeadAttention::forward_cache) does. Only the first call
    /// projects the memory.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerDecoderInput,
        cache: &mut TransformerDecoderAutoregressiveCache,
    ) -> Tensor<3> {
        super::assert_cache_fits(cache.0.len(), self.layers.len());
        let (input, layers) = (input.with_shared_tables(), self.layers.iter().zip(&mut cache.0));
        layers.fold(input, |input, (layer, cache)| layer.forward_autoregressive_inference(input, cache)).into_target()
    }

    /// An empty cache for [`forward_autoregressive_inference`](Self::forward_autoregressive_inference).
    pub fn new_autoregressive_cache(&self) -> TransformerDecoderAutoregressiveCache {
        TransformerDecoderAutoregressiveCache(vec![
            TransformerDecoderLayerAutoregressiveCache::empty();
            self.layers.len()
        ])
    }
}
