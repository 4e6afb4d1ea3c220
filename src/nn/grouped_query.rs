//! The attention of a decoder.

use super::{overrides::with_dropout, projection::Products};
use crate::{Attention, CacheError, Packing, Precision, Rotary, Step, count::count_to, linear::cast};
use burn::{
    module::Module,
    nn::{Dropout, Linear, RmsNorm},
    tensor::{Int, Tensor},
};

const NAME: &str = "`GroupedQueryAttention`";

/// Self-attention with grouped heads and rotary positions, on a batch, a pack or a cache.
///
/// Each call takes the [`Attention`] that holds its mask and rules, so that layers can share one. It is
/// causal only if that is, and a model's own scale and sinks go there too. By default, channel `i` of a head turns with
/// channel `i + head_size / 2`, as in Hugging Face's checkpoints of Llama.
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
    /// The norm of each head of q, with `qk_norm`.
    pub query_norm: Option<RmsNorm>,
    /// The norm of each head of k, with `qk_norm`.
    pub key_norm: Option<RmsNorm>,
    /// They follow from the settings, and are no part of a record. `None` if nothing turns.
    pub(super) frequencies: Option<Tensor<1>>,
    pub(super) is_interleaved: bool,
    #[module(skip)]
    pub(super) precision: Option<Precision>,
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
    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// On a batch, `[B, S, d_model]`, whose positions count from 0.
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels, or `attention` does not fit it.
    #[track_caller]
    pub fn forward(&self, x: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let [batch, length, _] = x.dims();
        super::assert_channels("input", &x.dims(), ("d_model", self.d_model));
        let positions = count_to(length, &x.device()).repeat_dim(0, batch);
        self.forward_batch(x, positions, attention)
    }

    /// As [`forward`](Self::forward), with each token turned by its own position, `[B, S]`, as left padding needs it.
    /// Masks and rules still count rows.
    #[track_caller]
    pub fn forward_at(&self, x: Tensor<3>, positions: Tensor<2, Int>, attention: &Attention) -> Tensor<3> {
        let (shape, given) = (x.dims(), positions.dims());
        super::assert_channels("input", &shape, ("d_model", self.d_model));
        assert!(given == shape[..2], "the input has shape {shape:?}, but the positions have {given:?}");
        self.forward_batch(x, positions.flatten(0, 1), attention)
    }

    #[track_caller]
    fn forward_batch(&self, x: Tensor<3>, positions: Tensor<1, Int>, attention: &Attention) -> Tensor<3> {
        let [batch, length, channels] = x.dims();
        let [q, k, v] = self.heads(x.reshape([batch * length, channels]), positions).map(|heads| {
            let [_, count, size] = heads.dims();
            heads.reshape([batch, length, count, size]).swap_dims(1, 2)
        });
        Products(self.precision)
            .finish(&self.output, self.settings(attention).forward(q, k, v).swap_dims(1, 2).flatten(2, 3))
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
        Products(self.precision)
            .finish(&self.output, self.settings(attention).forward_packed(q, k, v, packing).flatten(1, 2))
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
        self.forward_cached_at(x, step.positions(), step, layer, attention)
    }

    /// As [`forward_cached`](Self::forward_cached), with each token turned by its own position, `[tokens]`, and not by its
    /// row in the cache. A tree of drafts needs that. Masks and rules still count rows.
    #[track_caller]
    pub fn forward_cached_at(
        &self,
        x: Tensor<2>,
        positions: Tensor<1, Int>,
        step: &Step,
        layer: usize,
        attention: &Attention,
    ) -> Result<Tensor<2>, CacheError> {
        let (device, products) = (x.device(), Products(self.precision));
        let (heads, rotary) = (self.projected(x, &positions), self.rotary());
        let dtype = heads[0].dtype();
        let gains = [&self.query_norm, &self.key_norm].into_iter().flatten().map(|norm| norm.gamma.val());
        if heads.iter().any(Tensor::is_tracked) || gains.into_iter().any(|gain| gain.is_tracked()) {
            return Err(crate::AttentionError::GradientThroughCache { tensor: "the module or its input" }.into());
        }
        let q = rotary.forward_cached(heads, positions.to_device(&device), step, layer)?;
        let out = products.attention(attention.clone(), NAME).try_forward_cached(q, &step.keys(layer)?)?;
        Ok(products.finish(&self.output, cast(out.to_device(&device), dtype).flatten(1, 2)))
    }

    fn settings(&self, attention: &Attention) -> Attention {
        let rate = if self.dropout.prob > 0.0 { self.dropout.prob } else { attention.dropout };
        Products(self.precision).attention(with_dropout(attention, NAME, rate, &self.dropout), NAME)
    }

    fn rotary(&self) -> Rotary {
        let turning = self.frequencies.clone().map_or_else(Rotary::off, Rotary::new).interleaved(self.is_interleaved);
        let of_q = self
            .query_norm
            .iter()
            .fold(turning, |rotary, norm| rotary.query_norm(norm.gamma.val().dequantize(), norm.epsilon));
        self.key_norm.iter().fold(of_q, |rotary, norm| rotary.key_norm(norm.gamma.val().dequantize(), norm.epsilon))
    }

    /// q, k and v as packs, before any norm and rotation.
    #[track_caller]
    fn projected(&self, x: Tensor<2>, positions: &Tensor<1, Int>) -> [Tensor<3>; 3] {
        let ([tokens, _], products) = (x.dims(), Products(self.precision));
        super::assert_channels("input", &x.dims(), ("d_model", self.d_model));
        super::assert_positions(tokens, positions);
        let x = products.lower(x);
        [(&self.query, self.n_heads), (&self.key, self.n_kv_heads), (&self.value, self.n_kv_heads)]
            .map(|(projection, heads)| products.project(projection, x.clone()).reshape([tokens, heads, self.head_size]))
    }

    /// q, k and v, as packs.
    #[track_caller]
    fn heads(&self, x: Tensor<2>, positions: Tensor<1, Int>) -> [Tensor<3>; 3] {
        let [q, k, v] = self.projected(x, &positions);
        let is_plain = self.frequencies.is_none() && self.query_norm.is_none() && self.key_norm.is_none();
        let (q, k) = if is_plain { (q, k) } else { self.rotary().forward(q, k, positions) };
        [q, k, v]
    }
}
