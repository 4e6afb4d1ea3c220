//! The settings of a decoder's attention.

use super::{GroupedQueryAttention, frequencies::frequencies};
use crate::Precision;
use burn::{
    config::Config,
    module::Initializer,
    nn::{DropoutConfig, LinearConfig, RmsNormConfig},
    tensor::{DType, Device, Tensor},
};

/// The settings of a [`GroupedQueryAttention`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct GroupedQueryAttentionConfig {
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The query heads.
    pub n_heads: usize,
    /// The key and value heads: a divisor of `n_heads`.
    pub n_kv_heads: usize,
    /// The channels of a head, if not `d_model / n_heads`.
    pub head_size: Option<usize>,
    /// Pair `i` of a head turns by `rope_theta ^ (-2i / rotary_size)` radians for each position.
    #[config(default = 10000.0)]
    pub rope_theta: f64,
    /// Those angles for each of the `rotary_size / 2` pairs, for a model that scales them.
    pub rope_frequencies: Option<Vec<f64>>,
    /// The probability that a weight is dropped in training. At 0, that of each call's [`Attention`](crate::Attention) applies.
    /// Otherwise this one does, and another is reported through `log`.
    #[config(default = 0.0)]
    pub dropout: f64,
    /// Whether the projections to queries, keys and values have biases.
    #[config(default = false)]
    pub qkv_bias: bool,
    /// Whether the output's projection has a bias.
    #[config(default = false)]
    pub output_bias: bool,
    /// How the weights start.
    #[config(default = "super::default_initializer()")]
    pub initializer: Initializer,
    /// The epsilon of an RMS norm of each head of q and k, before they turn, as in Qwen3 and Gemma 3.
    pub qk_norm: Option<f64>,
    /// The first channels of a head that turn, if not all. It is even, and 0 leaves rotary positions out.
    pub rotary_size: Option<usize>,
    /// If `true`, a pair is two neighbouring channels, as in GPT-J and GLM, and not one from either half of those that turn.
    pub rotary_interleaved: Option<bool>,
    /// What the products of f32 weights are rounded to, if not as in [`linear`](crate::linear()). See
    /// [the module's docs](super#precision).
    pub precision: Option<Precision>,
}

impl GroupedQueryAttentionConfig {
    /// A module with new weights.
    ///
    /// # Panics
    ///
    /// If a setting is not as its field says, or the dropout is not from 0 to below 1.
    #[track_caller]
    pub fn init(&self, device: &Device) -> GroupedQueryAttention {
        super::assert_divides(("n_kv_heads", self.n_kv_heads), ("n_heads", self.n_heads));
        if self.head_size.is_none() {
            super::assert_divides(("n_heads", self.n_heads), ("d_model", self.d_model));
        }
        let head_size = self.head_size.unwrap_or(self.d_model / self.n_heads);
        assert!(head_size > 0, "the head size is 0; pass 1 or more");
        let frequencies = self.frequencies(head_size);
        let norm = || {
            let epsilon = self.qk_norm?;
            assert!(epsilon > 0.0 && epsilon.is_finite(), "`qk_norm` is {epsilon}; pass a small positive number");
            Some(RmsNormConfig::new(head_size).with_epsilon(epsilon).init(device))
        };
        let linear = |inputs, outputs, bias| {
            LinearConfig::new(inputs, outputs).with_bias(bias).with_initializer(self.initializer.clone()).init(device)
        };
        let to_heads = |heads: usize| linear(self.d_model, heads * head_size, self.qkv_bias);
        GroupedQueryAttention {
            query: to_heads(self.n_heads),
            key: to_heads(self.n_kv_heads),
            value: to_heads(self.n_kv_heads),
            output: linear(self.n_heads * head_size, self.d_model, self.output_bias),
            dropout: DropoutConfig::new(self.dropout).init(),
            query_norm: norm(),
            key_norm: norm(),
            frequencies: (!frequencies.is_empty())
                .then(|| Tensor::from_data(frequencies.as_slice(), (device, DType::F32))),
            is_interleaved: self.rotary_interleaved == Some(true),
            precision: self.precision,
            d_model: self.d_model,
            n_heads: self.n_heads,
            n_kv_heads: self.n_kv_heads,
            head_size,
        }
    }

    #[track_caller]
    fn frequencies(&self, head_size: usize) -> Vec<f64> {
        let size = self.rotary_size.unwrap_or(head_size);
        assert!(
            size.is_multiple_of(2) && size <= head_size,
            "the head size is {head_size}, and {size} channels would turn; pass an even head size, or an even `rotary_size` within it"
        );
        assert!(
            size > 0 || self.rotary_interleaved != Some(true),
            "`rotary_interleaved` is set, but `rotary_size` is 0; leave one out"
        );
        frequencies(size, self.rope_theta, self.rope_frequencies.as_deref())
    }
}
