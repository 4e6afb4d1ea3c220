//! Burn's transformer encoder, with fused attention.

use super::{
    MultiHeadAttention,
    masks::{Masks, mask_setters},
};
use crate::Attention;
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{
        Dropout, LayerNorm,
        activation::ActivationConfig,
        transformer::{self as burns, PositionWiseFeedForward},
    },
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
    fn burns(&self) -> burns::TransformerEncoderConfig {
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
/// live one with `From`. It differs as [`MultiHeadAttention`] does. The [module](super) has an example.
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

impl TransformerEncoder {
    /// Runs all layers, which share the tile tables of the masks. The output is `[B, S, d_model]`.
    ///
    /// # Panics
    ///
    /// Where [`MultiHeadAttention::forward`] does.
    pub fn forward(&self, input: TransformerEncoderInput) -> Tensor<3> {
        let attention = input.masks.into_attention();
        self.layers.iter().fold(input.tensor, |x, layer| layer.attend(x, &attention))
    }
}

/// One layer of a [`TransformerEncoder`].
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

    /// Runs the layer on `[B, S, d_model]`, with the masks of [`TransformerEncoderInput`].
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
        self.attend(input, &Masks { padding: mask_pad, pairs: mask_attn, attention: Attention::new() }.into_attention())
    }

    fn attend(&self, x: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let attend = |x: Tensor<3>| self.dropout.forward(self.mha.attend([x.clone(), x.clone(), x], attention));
        let feed = |x: Tensor<3>| self.dropout.forward(self.pwff.forward(x));
        if self.norm_first {
            let x = x.clone() + attend(self.norm_2.forward(x));
            x.clone() + feed(self.norm_1.forward(x))
        } else {
            let x = self.norm_1.forward(x.clone() + attend(x));
            self.norm_2.forward(x.clone() + feed(x))
        }
    }
}
