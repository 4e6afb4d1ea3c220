//! Burn's multi-head attention, fused.

use super::{
    autoregressive::{Keys, Outputs, from_row},
    heads::{Heads, report_min_float},
    masks::{Masks, mask_setters},
    projection::Products,
};
use crate::{Attention, Precision};
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{self as burn_nn, Dropout, Linear},
    tensor::{Bool, Device, Tensor},
};

const NAME: &str = "`MultiHeadAttention`";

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
/// It differs in two ways. It returns no attention weights, since they are never stored. And a query whose
/// keys are all hidden attends to nothing, where Burn's takes the mean of the values.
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
    #[module(skip)]
    pub(super) precision: Option<Precision>,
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
        report_min_float(NAME, min_float);
        Self { query, key, value, output, dropout, d_model, n_heads, d_k, quiet_softmax, precision: None }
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

/// What [`MultiHeadAttention::forward_cache`] has computed so far.
#[derive(Debug, Clone)]
pub struct MhaCache {
    keys: Keys,
    outputs: Outputs,
    is_cross: bool,
}

impl MhaCache {
    /// For queries, keys and values that all grow.
    pub fn autoregressive() -> Self {
        Self { keys: Keys::default(), outputs: Outputs::default(), is_cross: false }
    }

    /// For queries that grow, and the keys and values of the first call.
    pub fn autoregressive_cross_attention() -> Self {
        Self { is_cross: true, ..Self::autoregressive() }
    }
}

impl MultiHeadAttention {
    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Attends.
    ///
    /// # Panics
    ///
    /// If the shapes of the tensors and masks do not fit the module or each other, or if the module has a
    /// quiet softmax and the input's `attention` has sinks.
    #[track_caller]
    pub fn forward(&self, input: MhaInput) -> MhaOutput {
        let (heads, [query, key, value]) = (self.heads(), input.tensors);
        MhaOutput { context: heads.attend(query, heads.keys([key, value]), &input.masks.into_attention()) }
    }

    /// Decodes as Burn's module does. The input and its masks are the whole sequence so far, and so is the output, but
    /// only the rows that `cache` lacks are computed. There may be several. Query `i` is at position `i`, whatever the
    /// number of keys.
    ///
    /// Each call copies the keys so far. A [`KvCache`](crate::KvCache) does not, and takes sequences of different lengths.
    ///
    /// # Panics
    ///
    /// As [`forward`](Self::forward), and if the input does not lengthen what the cache holds. A mask may be longer than
    /// the sequence so far.
    #[track_caller]
    pub fn forward_cache(&self, input: MhaInput, cache: &mut MhaCache) -> MhaOutput {
        let (heads, [query, key, value]) = (self.heads(), input.tensors);
        let context = cache.outputs.extend(query, &mut cache.keys, |new, first, keys| {
            let project = if cache.is_cross { Keys::fixed } else { Keys::extend };
            let keys = project(keys, &heads, [key, value]);
            heads.attend(new, keys, &from_row(&input.masks.into_attention(), first))
        });
        MhaOutput { context }
    }

    pub(super) fn heads(&self) -> Heads<'_> {
        Heads {
            name: NAME,
            projections: [&self.query, &self.key, &self.value, &self.output],
            key_setting: "d_model",
            dropout: &self.dropout,
            head_size: self.d_k,
            quiet_softmax: self.quiet_softmax,
            products: Products(self.precision),
        }
    }
}
