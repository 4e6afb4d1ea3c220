//! Burn's multi-head attention, fused.

use super::{
    masks::{Masks, mask_setters},
    overrides::{warn_once, with_dropout},
    projection::project,
};
use crate::Attention;
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{self as burn_nn, Dropout, Linear},
    tensor::{Bool, Device, Tensor},
};

/// Burn's default, which leaves a hidden key no weight either.
const DEFAULT_MIN_FLOAT: f64 = -1.0e4;

/// The settings of a [`MultiHeadAttention`]. It has the fields and defaults of Burn's, and loads its files.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct MultiHeadAttentionConfig {
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The heads, among which the channels are divided.
    pub n_heads: usize,
    /// The probability that a weight is dropped in training.
    #[config(default = 0.1)]
    pub dropout: f64,
    /// Burn's module gives a hidden key this score. Here it gets no weight at all, so a value above the default is
    /// reported through `log`.
    #[config(default = -1.0e4)]
    pub min_float: f64,
    /// Adds one to the softmax's sum, so that a head can attend to nothing.
    #[config(default = false)]
    pub quiet_softmax: bool,
    /// How the weights start.
    #[config(default = "super::default_initializer()")]
    pub initializer: Initializer,
    /// Whether the keys' projection has a bias.
    #[config(default = true)]
    pub key_bias: bool,
    /// Whether the values' projection has a bias.
    #[config(default = true)]
    pub value_bias: bool,
    /// Whether the queries' projection has a bias.
    #[config(default = true)]
    pub query_bias: bool,
    /// Whether the output's projection has a bias.
    #[config(default = true)]
    pub output_bias: bool,
}

impl MultiHeadAttentionConfig {
    /// A module with new weights.
    ///
    /// # Panics
    ///
    /// If the heads do not divide `d_model`, or the dropout is not from 0 to below 1.
    #[track_caller]
    pub fn init(&self, device: &Device) -> MultiHeadAttention {
        super::assert_divides(("n_heads", self.n_heads), ("d_model", self.d_model));
        burn_nn::attention::MultiHeadAttentionConfig::new(self.d_model, self.n_heads)
            .with_dropout(self.dropout)
            .with_min_float(self.min_float)
            .with_quiet_softmax(self.quiet_softmax)
            .with_initializer(self.initializer.clone())
            .with_key_bias(self.key_bias)
            .with_value_bias(self.value_bias)
            .with_query_bias(self.query_bias)
            .with_output_bias(self.output_bias)
            .init(device)
            .into()
    }
}

/// Multi-head attention that stands in for Burn's. It loads that module's records, and converts from a
/// live one with `From`.
///
/// It differs in three ways. It returns no attention weights, since they are never stored. A query whose
/// keys are all hidden attends to nothing, where Burn's takes the mean of the values. And it has no
/// `forward_cache`: decode with [`GroupedQueryAttention`](super::GroupedQueryAttention).
///
/// ```
/// # use burn::tensor::{Device, Tensor};
/// use burn_flash_attention::{Attention, Mask, nn::{MhaInput, MultiHeadAttention}};
///
/// # let device = Device::flex();
/// let burns = burn::nn::attention::MultiHeadAttentionConfig::new(32, 4).init(&device);
/// let fused = MultiHeadAttention::from(burns);
///
/// let input = MhaInput::self_attn(Tensor::ones([2, 10, 32], &device));
/// let out = fused.forward(input.attention(Attention::new().mask(Mask::causal())));
/// assert_eq!(out.context.dims(), [2, 10, 32]);
/// ```
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct MultiHeadAttention {
    /// The projection to queries.
    pub query: Linear,
    /// The projection to keys.
    pub key: Linear,
    /// The projection to values.
    pub value: Linear,
    /// The projection of the joined heads.
    pub output: Linear,
    /// The dropout of the weights, which happens inside the kernels.
    pub dropout: Dropout,
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The heads.
    pub n_heads: usize,
    /// The channels of one head.
    pub d_k: usize,
    /// Whether the softmax's sum has one added.
    pub quiet_softmax: bool,
}

impl From<burn_nn::attention::MultiHeadAttention> for MultiHeadAttention {
    fn from(module: burn_nn::attention::MultiHeadAttention) -> Self {
        let burn_nn::attention::MultiHeadAttention {
            query,
            key,
            value,
            output,
            dropout,
            d_model,
            n_heads,
            d_k,
            quiet_softmax,
            min_float,
            ..
        } = module;
        if min_float > DEFAULT_MIN_FLOAT {
            warn_once(format!(
                "`MultiHeadAttention` gives a hidden key no weight, and not the `min_float` of {min_float}"
            ));
        }
        Self { query, key, value, output, dropout, d_model, n_heads, d_k, quiet_softmax }
    }
}

/// The input of a [`MultiHeadAttention`].
#[derive(Debug, Clone)]
#[must_use]
pub struct MhaInput {
    tensors: [Tensor<3>; 3],
    masks: Masks,
}

impl MhaInput {
    /// `query` is `[B, Sq, d_model]`, and `key` and `value` are `[B, Sk, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self { tensors: [query, key, value], masks: Masks::default() }
    }

    /// One tensor, `[B, S, d_model]`, as query, key and value.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self::new(tensor.clone(), tensor.clone(), tensor)
    }

    mask_setters!();
}

/// The output of a [`MultiHeadAttention`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct MhaOutput {
    /// `[B, Sq, d_model]`.
    pub context: Tensor<3>,
}

impl MultiHeadAttention {
    /// Attends.
    ///
    /// # Panics
    ///
    /// If the shapes of the tensors and masks do not fit the module or each other, or if the module has a
    /// quiet softmax and the input's `attention` has sinks.
    #[track_caller]
    pub fn forward(&self, input: MhaInput) -> MhaOutput {
        MhaOutput { context: self.attend(input.tensors, &input.masks.into_attention()) }
    }

    #[track_caller]
    pub(super) fn attend(&self, [query, key, value]: [Tensor<3>; 3], attention: &Attention) -> Tensor<3> {
        let (shape, device) = (query.dims(), query.device());
        let [q, k, v] = [("query", query, &self.query), ("key", key, &self.key), ("value", value, &self.value)].map(
            |(name, input, projection)| {
                let [batch, length, _] = input.dims();
                super::assert_channels(name, &input.dims(), self.d_model);
                project(projection, input).reshape([batch, length, self.n_heads, self.d_k]).swap_dims(1, 2)
            },
        );
        let mut attention = with_dropout(attention, "`MultiHeadAttention`", self.dropout.prob, &self.dropout);
        if self.quiet_softmax {
            assert!(
                attention.sinks.is_none(),
                "a quiet softmax is a sink of zero; turn it off to pass sinks of your own"
            );
            attention = attention.sinks(Tensor::zeros([self.n_heads], &device));
        }
        project(&self.output, attention.forward(q, k, v).swap_dims(1, 2).reshape(shape))
    }
}
