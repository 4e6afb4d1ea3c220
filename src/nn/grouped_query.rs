//! The attention of a decoder.

use super::{overrides::with_dropout, projection::project, rotary::Rotation};
use crate::{Attention, CacheError, Packing, Step, count::count_to};
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{Dropout, DropoutConfig, Linear, LinearConfig},
    tensor::{DType, Device, Int, Tensor},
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
    /// The channels of a head, if not `d_model / n_heads`. It must be even.
    pub head_size: Option<usize>,
    /// Pair `i` of a head turns by `rope_theta ^ (-2i / head_size)` radians for each position.
    #[config(default = 10000.0)]
    pub rope_theta: f64,
    /// Those angles for each of the `head_size / 2` pairs, for a model that scales them.
    pub rope_frequencies: Option<Vec<f64>>,
    /// The probability that a weight is dropped in training. At 0, that of each call's [`Attention`] applies.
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
        assert!(
            head_size > 0 && head_size.is_multiple_of(2),
            "the head size is {head_size}; rotary positions need an even one"
        );
        let plain =
            || (0..head_size / 2).map(|pair| self.rope_theta.powf(-2.0 * pair as f64 / head_size as f64)).collect();
        let frequencies: Vec<f64> = self.rope_frequencies.clone().unwrap_or_else(plain);
        assert!(
            frequencies.len() == head_size / 2 && frequencies.iter().all(|frequency| frequency.is_finite()),
            "the rotary frequencies are {frequencies:?}; pass {} finite ones, or a positive `rope_theta`",
            head_size / 2
        );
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
            frequencies: Tensor::from_data(frequencies.as_slice(), (device, DType::F32)),
            d_model: self.d_model,
            n_heads: self.n_heads,
            n_kv_heads: self.n_kv_heads,
            head_size,
        }
    }
}

/// Self-attention with grouped heads and rotary positions, on a batch, a pack or a cache.
///
/// Each call takes the [`Attention`] that holds its mask and rules, so that layers can share one. It is
/// causal only if that is. Channel `i` of a head turns with channel `i + head_size / 2`, as in Hugging Face's
/// checkpoints of Llama.
///
/// ```
/// # use burn::tensor::{Device, Int, Tensor};
/// use burn_flash_attention::{Attention, KvCacheConfig, Mask, Packing, nn::GroupedQueryAttentionConfig};
///
/// # let device = Device::flex();
/// let module = GroupedQueryAttentionConfig::new(64, 4, 2).init(&device);
/// let causal = Attention::new().mask(Mask::causal());
/// let x = Tensor::<2>::ones([8, 64], &device);
///
/// // Training, on two documents.
/// let packing = Packing::lengths(Tensor::<1, Int>::from_data([3, 5], &device));
/// let out = module.forward_packed(x.clone(), packing.positions(8), &packing, &causal);
///
/// // Serving, as layer 0 of a model.
/// let mut cache = KvCacheConfig::new(1, module.n_kv_heads, module.head_size, 4).init(&device)?;
/// let prompts = [(cache.open(), 3), (cache.open(), 5)];
/// let served = module.forward_cached(x, &cache.reserve(&prompts)?, 0, &causal)?;
/// assert!(served.all_close(out, None, Some(1e-5)));
/// # Ok::<(), burn_flash_attention::CacheError>(())
/// ```
#[derive(Module, Debug)]
pub struct GroupedQueryAttention {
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
    /// It follows from the settings, and is no part of a record.
    frequencies: Tensor<1>,
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The query heads.
    pub n_heads: usize,
    /// The key and value heads.
    pub n_kv_heads: usize,
    /// The channels of a head.
    pub head_size: usize,
}

impl GroupedQueryAttention {
    /// On a batch, `[B, S, d_model]`, whose positions count from 0.
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels, or `attention` does not fit it.
    #[track_caller]
    pub fn forward(&self, x: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let [batch, length, channels] = x.dims();
        super::assert_channels("input", &x.dims(), self.d_model);
        let positions = count_to(length, &x.device()).repeat_dim(0, batch);
        let [q, k, v] = self.heads(x.reshape([batch * length, channels]), positions).map(|heads| {
            let [_, count, size] = heads.dims();
            heads.reshape([batch, length, count, size]).swap_dims(1, 2)
        });
        project(&self.output, self.dropping(attention).forward(q, k, v).swap_dims(1, 2).flatten(2, 3))
    }

    /// On a pack, `[tokens, d_model]`. `positions` is `[tokens]`: get it once for all layers, from
    /// [`Packing::positions`].
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels, or the other arguments do not fit it.
    #[track_caller]
    pub fn forward_packed(
        &self,
        x: Tensor<2>,
        positions: Tensor<1, Int>,
        packing: &Packing,
        attention: &Attention,
    ) -> Tensor<2> {
        let [q, k, v] = self.heads(x, positions);
        project(&self.output, self.dropping(attention).forward_packed(q, k, v, packing).flatten(1, 2))
    }

    /// On the new tokens of a `step`, `[tokens, d_model]`. It writes their keys and values into `layer` of
    /// the cache, and attends to all of each sequence. There is no gradient and no dropout.
    ///
    /// The attention runs on the cache's device and in its type, so an f32 model can keep a bf16 cache.
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels, or a row for each of the step's tokens.
    #[track_caller]
    pub fn forward_cached(
        &self,
        x: Tensor<2>,
        step: &Step,
        layer: usize,
        attention: &Attention,
    ) -> Result<Tensor<2>, CacheError> {
        let (device, dtype) = (x.device(), x.dtype());
        let (cache_device, cache_dtype) = step.storage();
        let heads = self.heads(x, step.positions().to_device(&device));
        if heads.iter().any(Tensor::is_tracked) {
            return Err(crate::AttentionError::GradientThroughCache { tensor: "the module or its input" }.into());
        }
        let [q, k, v] = heads.map(|heads| heads.without_autodiff().cast(cache_dtype).to_device(cache_device));
        step.write(layer, k, v)?;
        let out = attention.try_forward_cached(q, &step.keys(layer)?)?;
        Ok(self.output.forward(out.to_device(&device).cast(dtype).flatten(1, 2)))
    }

    fn dropping(&self, attention: &Attention) -> Attention {
        let rate = if self.dropout.prob > 0.0 { self.dropout.prob } else { attention.dropout };
        with_dropout(attention, "`GroupedQueryAttention`", rate, &self.dropout)
    }

    /// q, k and v, as packs.
    #[track_caller]
    fn heads(&self, x: Tensor<2>, positions: Tensor<1, Int>) -> [Tensor<3>; 3] {
        let [tokens, _] = x.dims();
        super::assert_channels("input", &x.dims(), self.d_model);
        assert!(
            positions.dims() == [tokens],
            "the input has {tokens} tokens, but there are {} positions",
            positions.dims()[0]
        );
        let rotation = Rotation::new(positions, self.frequencies.clone(), x.dtype());
        let to_heads =
            |projection: &Linear, heads: usize| project(projection, x.clone()).reshape([tokens, heads, self.head_size]);
        [
            rotation.apply(to_heads(&self.query, self.n_heads)),
            rotation.apply(to_heads(&self.key, self.n_kv_heads)),
            to_heads(&self.value, self.n_kv_heads),
        ]
    }
}
