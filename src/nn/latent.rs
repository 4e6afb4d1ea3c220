//! Multi-head latent attention.

use super::projection::Products;
use crate::{
    Attention, AttentionError, CacheError, KvCacheConfig, Packing, Precision, Rotary, Step,
    count::count_to,
    linear::{assert_same_type, cast},
    rms_norm,
};
use burn::{
    module::Module,
    nn::{Linear, RmsNorm},
    tensor::{Int, Tensor},
};

/// The attention of DeepSeek, Kimi and GLM (MLA), whose heads make their keys and values from one small latent.
///
/// A batch or a pack *expands* the latent into each head's key and value. A cache holds only the latent, and *absorbs*
/// that projection into the queries and the output, so that all heads read one key. The results are equal. Each call
/// takes the [`Attention`] that holds its mask, rules and dropout, and the scale if that is not the default. The module has
/// no dropout of its own, so that one applies whenever the input has autodiff, to a frozen module too.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Tensor};
/// use burn_flash_attention::{Attention, Mask, nn::MultiHeadLatentAttentionConfig};
///
/// # let device = Device::flex();
/// let module = MultiHeadLatentAttentionConfig::new(32, 2).with_latent_size(16).init(&device);
/// let causal = Attention::new().mask(Mask::causal());
/// let x = Tensor::<2>::random([5, 32], Distribution::Default, &device);
/// let expanded = module.forward(x.clone().unsqueeze(), &causal);
///
/// let mut cache = module.cache_config(1, 4).init(&device)?; // layers, pages
/// let prompt = [(cache.open(), 5)];
/// let absorbed = module.forward_cached(x, &cache.reserve(&prompt)?, 0, &causal)?;
/// assert!(absorbed.unsqueeze().all_close(expanded, None, Some(1e-5)));
/// # Ok::<(), burn_flash_attention::CacheError>(())
/// ```
#[derive(Module, Debug)]
pub struct MultiHeadLatentAttention {
    /// The projection to the queries' latent, with a `query_rank`: `q_a_proj`.
    pub query_down: Option<Linear>,
    /// Its norm: `q_a_layernorm`.
    pub query_norm: Option<RmsNorm>,
    /// The projection to queries: `q_b_proj`, or `q_proj`.
    pub query: Linear,
    /// The projection to the latent and the rotary key: `kv_a_proj_with_mqa`.
    pub latent: Linear,
    /// The latent's norm: `kv_a_layernorm`.
    pub latent_norm: RmsNorm,
    /// The projection from the latent to each head's key and value: `kv_b_proj`. It has no bias.
    pub key_value: Linear,
    /// The projection of the joined heads.
    pub output: Linear,
    /// They follow from the settings, and are no part of a record.
    pub(super) frequencies: Tensor<1>,
    pub(super) is_interleaved: bool,
    #[module(skip)]
    pub(super) precision: Option<Precision>,
    /// The channels of the input and the output.
    pub d_model: usize,
    /// The heads.
    pub n_heads: usize,
    /// The channels of the latent.
    pub latent_size: usize,
    /// The channels of a head's query and key that do not turn.
    pub plain_size: usize,
    /// The channels that turn.
    pub rotary_size: usize,
    /// The channels of a head's value.
    pub value_size: usize,
}

/// What both forms start from. Each is `[tokens, heads, channels]`, and the keys' two have one head.
struct Parts {
    plain_query: Tensor<3>,
    rotary_query: Tensor<3>,
    latent: Tensor<3>,
    rotary_key: Tensor<3>,
}

impl MultiHeadLatentAttention {
    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    fn products(&self) -> Products {
        Products(self.precision)
    }

    fn settings(&self, attention: &Attention) -> Attention {
        self.products().attention(attention.clone(), "`MultiHeadLatentAttention`")
    }

    /// On a batch, `[B, S, d_model]`, whose positions count from 0.
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels, or `attention` does not fit it.
    #[track_caller]
    pub fn forward(&self, x: Tensor<3>, attention: &Attention) -> Tensor<3> {
        let [batch, length, channels] = x.dims();
        super::assert_channels("input", &x.dims(), ("d_model", self.d_model));
        let positions = count_to(length, &x.device()).repeat_dim(0, batch);
        let [q, k, v] = self.expanded(x.reshape([batch * length, channels]), positions).map(|heads| {
            let size = heads.dims()[2];
            heads.reshape([batch, length, self.n_heads, size]).swap_dims(1, 2)
        });
        self.products().finish(&self.output, self.settings(attention).forward(q, k, v).swap_dims(1, 2).flatten(2, 3))
    }

    /// On a pack, `[tokens, d_model]`. `positions` is `[tokens]`, as from [`Packing::positions`].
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
        let [q, k, v] = self.expanded(x, positions);
        self.products().finish(&self.output, self.settings(attention).forward_packed(q, k, v, packing).flatten(1, 2))
    }

    /// The settings of a cache for so many `layers` like this one, which has so many `pages`.
    pub fn cache_config(&self, layers: usize, pages: usize) -> KvCacheConfig {
        KvCacheConfig::new(layers, 1, self.latent_size + self.rotary_size, pages)
            .with_values_in_keys(Some(self.latent_size))
    }

    /// On the new tokens of a `step`, `[tokens, d_model]`, in a cache with [these settings](Self::cache_config). It writes
    /// their latents into `layer`, and attends to all of each sequence. There is no gradient.
    ///
    /// The attention runs on the cache's device and in its type, so an f32 model can keep a bf16 cache.
    ///
    /// # Panics
    ///
    /// If `x` does not have `d_model` channels or a row for each of the step's tokens, or `key_value` has a bias.
    #[track_caller]
    pub fn forward_cached(
        &self,
        x: Tensor<2>,
        step: &Step,
        layer: usize,
        attention: &Attention,
    ) -> Result<Tensor<2>, CacheError> {
        assert!(self.key_value.bias.is_none(), "`key_value` has a bias, which a cache cannot absorb; remove it");
        if step.values_in_keys() != Some(self.latent_size) {
            let (value, expected) =
                (format!("{:?}", step.values_in_keys()), "the settings of the module's `cache_config`");
            return Err(CacheError::InvalidSetting { setting: "values_in_keys", value, expected });
        }
        let (device, (cache_device, cache_dtype)) = (x.device(), step.storage());
        let Parts { plain_query, rotary_query, latent, rotary_key } =
            self.parts(x, step.positions().to_device(&device));
        let (weight, dtype) = (self.products().lower(self.key_value.weight.val()), plain_query.dtype());
        assert_same_type("`key_value`", dtype, "the weight is", weight.dtype());
        let by_head = cast(weight.dequantize(), dtype).reshape([
            self.latent_size,
            self.n_heads,
            self.plain_size + self.value_size,
        ]);
        let [to_keys, to_values] = split(by_head.swap_dims(0, 1), self.plain_size);
        let absorbed = plain_query.swap_dims(0, 1).matmul(to_keys.swap_dims(1, 2)).swap_dims(0, 1);

        let heads = [[absorbed, rotary_query], [latent, rotary_key]].map(|parts| Tensor::cat(parts.into(), 2));
        if heads.iter().any(Tensor::is_tracked) {
            return Err(AttentionError::GradientThroughCache { tensor: "the module or its input" }.into());
        }
        let [q, k] = heads.map(|heads| heads.without_autodiff().cast(cache_dtype).to_device(cache_device));
        step.write_keys(layer, k)?;
        let scale = attention.scale.unwrap_or(((self.plain_size + self.rotary_size) as f64).powf(-0.5));
        let out = self.settings(attention).scale(scale).try_forward_cached(q, &step.keys(layer)?)?;
        let values = cast(out.to_device(&device), to_values.dtype()).swap_dims(0, 1).matmul(to_values).swap_dims(0, 1);
        Ok(self.products().finish(&self.output, values.flatten(1, 2)))
    }

    /// q, k and v, as packs.
    #[track_caller]
    fn expanded(&self, x: Tensor<2>, positions: Tensor<1, Int>) -> [Tensor<3>; 3] {
        let Parts { plain_query, rotary_query, latent, rotary_key } = self.parts(x, positions);
        let shape = [latent.dims()[0], self.n_heads, self.plain_size + self.value_size];
        let [plain_key, v] = split(self.products().project(&self.key_value, latent).reshape(shape), self.plain_size);
        let rotary_key = rotary_key.expand(rotary_query.dims());
        [Tensor::cat(vec![plain_query, rotary_query], 2), Tensor::cat(vec![plain_key, rotary_key], 2), v]
    }

    #[track_caller]
    fn parts(&self, x: Tensor<2>, positions: Tensor<1, Int>) -> Parts {
        let [tokens, _] = x.dims();
        super::assert_channels("input", &x.dims(), ("d_model", self.d_model));
        super::assert_positions(tokens, &positions);
        let (products, x) = (self.products(), self.products().lower(x));
        let down = self.query_down.iter().fold(x.clone(), |x, projection| products.project(projection, x));
        let query = products.project(&self.query, self.query_norm.iter().fold(down, rms_norm));
        let shape = [tokens, self.n_heads, self.plain_size + self.rotary_size];
        let [plain_query, rotary_query] = split(query.reshape(shape), self.plain_size);
        let [latent, rotary_key] = split(products.project(&self.latent, x).unsqueeze_dim(1), self.latent_size);
        let rotary = Rotary::new(self.frequencies.clone()).interleaved(self.is_interleaved);
        let (rotary_query, rotary_key) = rotary.forward(rotary_query, rotary_key, positions);
        let latent = rms_norm(latent.squeeze_dim::<2>(1), &self.latent_norm).unsqueeze_dim(1);
        Parts { plain_query, rotary_query, latent, rotary_key }
    }
}

/// The `first` channels, and the others.
fn split(tensor: Tensor<3>, first: usize) -> [Tensor<3>; 2] {
    let others = tensor.dims()[2] - first;
    [tensor.clone().narrow(2, 0, first), tensor.narrow(2, first, others)]
}
