//! The settings of multi-head latent attention.

use super::{MultiHeadLatentAttention, frequencies::frequencies};
use crate::Precision;
use burn::{
    config::Config,
    module::Initializer,
    nn::{LinearConfig, RmsNormConfig},
    tensor::{DType, Device, Tensor},
};

/// The settings of a [`MultiHeadLatentAttention`]. The default sizes are DeepSeek-V3's.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct MultiHeadLatentAttentionConfig {
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The heads.
    pub n_heads: usize,
    /// The channels of the latent that queries are made from, if they have one: `q_lora_rank`.
    pub query_rank: Option<usize>,
    /// The channels of the latent that keys and values are made from: `kv_lora_rank`.
    #[config(default = 512)]
    pub latent_size: usize,
    /// The channels of a head's query and key that do not turn: `qk_nope_head_dim`.
    #[config(default = 128)]
    pub plain_size: usize,
    /// The channels that turn, and whose key all heads share: `qk_rope_head_dim`. It is even.
    #[config(default = 64)]
    pub rotary_size: usize,
    /// The channels of a head's value: `v_head_dim`.
    #[config(default = 128)]
    pub value_size: usize,
    /// Pair `i` turns by `rope_theta ^ (-2i / rotary_size)` radians for each position.
    #[config(default = 10000.0)]
    pub rope_theta: f64,
    /// Those angles for each of the `rotary_size / 2` pairs, for a model that scales them.
    pub rope_frequencies: Option<Vec<f64>>,
    /// Whether a pair is two neighbouring channels, and not one from either half.
    #[config(default = true)]
    pub rotary_interleaved: bool,
    /// The epsilon of the latents' RMS norms.
    #[config(default = 1e-6)]
    pub norm_epsilon: f64,
    /// How the weights start.
    #[config(default = "super::default_initializer()")]
    pub initializer: Initializer,
    /// What the products of f32 weights are rounded to, if not as in [`linear`](crate::linear()). See
    /// [the module's docs](super#precision).
    pub precision: Option<Precision>,
}

impl MultiHeadLatentAttentionConfig {
    /// A module with new weights.
    ///
    /// # Panics
    ///
    /// If a size is 0, or a setting is not as its field says.
    #[track_caller]
    pub fn init(&self, device: &Device) -> MultiHeadLatentAttention {
        let Self {
            d_model, n_heads, query_rank, latent_size, plain_size, rotary_size, value_size, norm_epsilon, ..
        } = *self;
        let sizes = [
            ("d_model", d_model),
            ("n_heads", n_heads),
            ("query_rank", query_rank.unwrap_or(1)),
            ("latent_size", latent_size),
            ("plain_size", plain_size),
            ("rotary_size", rotary_size),
            ("value_size", value_size),
        ];
        for (setting, size) in sizes {
            assert!(size > 0, "`{setting}` is 0; pass 1 or more");
        }
        assert!(rotary_size.is_multiple_of(2), "`rotary_size` is {rotary_size}; pass an even number");
        assert!(
            norm_epsilon > 0.0 && norm_epsilon.is_finite(),
            "`norm_epsilon` is {norm_epsilon}; pass a small positive number"
        );
        let frequencies = frequencies(rotary_size, self.rope_theta, self.rope_frequencies.as_deref());
        let norm = |size| RmsNormConfig::new(size).with_epsilon(norm_epsilon).init(device);
        let linear = |from, to| {
            LinearConfig::new(from, to).with_bias(false).with_initializer(self.initializer.clone()).init(device)
        };
        MultiHeadLatentAttention {
            query_down: query_rank.map(|rank| linear(d_model, rank)),
            query_norm: query_rank.map(norm),
            query: linear(query_rank.unwrap_or(d_model), n_heads * (plain_size + rotary_size)),
            latent: linear(d_model, latent_size + rotary_size),
            latent_norm: norm(latent_size),
            key_value: linear(latent_size, n_heads * (plain_size + value_size)),
            output: linear(n_heads * value_size, d_model),
            frequencies: Tensor::from_data(frequencies.as_slice(), (device, DType::F32)),
            is_interleaved: self.rotary_interleaved,
            precision: self.precision,
            d_model,
            n_heads,
            latent_size,
            plain_size,
            rotary_size,
            value_size,
        }
    }
}
