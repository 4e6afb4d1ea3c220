//! Burn's cross attention, fused.

use super::{
    autoregressive::Keys,
    heads::{Heads, report_min_float},
    masks::Masks,
    projection::Products,
};
use crate::{Attention, Precision};
use burn::{
    config::Config,
    module::{Initializer, Module},
    nn::{Dropout, DropoutConfig, Linear, LinearConfig},
    tensor::{Bool, Device, Tensor},
};

const NAME: &str = "`CrossAttention`";

/// The settings of a [`CrossAttention`]. It has the fields and defaults of Burn's, and loads its files.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct CrossAttentionConfig {
    /// The channels of the queries' input, and of the output.
    pub d_model: usize,
    /// The channels of the context.
    pub d_context: usize,
    /// The query heads.
    pub n_heads: usize,
    /// The key and value heads: a divisor of `n_heads`.
    pub n_heads_kv: usize,
    /// The channels of a head.
    pub d_head: usize,
    /// The probability that a weight is dropped in training.
    #[config(default = 0.1)]
    pub dropout: f64,
    /// As in [`MultiHeadAttentionConfig`](super::MultiHeadAttentionConfig).
    #[config(default = -1.0e4)]
    pub min_float: f64,
    /// Adds one to the softmax's sum, so that a head can attend to nothing.
    #[config(default = false)]
    pub quiet_softmax: bool,
}

impl CrossAttentionConfig {
    /// A module with new weights.
    ///
    /// # Panics
    ///
    /// If the key heads do not divide the query heads, a head has no channel, or the dropout is not from 0 to below 1.
    #[track_caller]
    pub fn init(&self, device: &Device) -> CrossAttention {
        super::assert_divides(("n_heads_kv", self.n_heads_kv), ("n_heads", self.n_heads));
        assert!(self.d_head > 0, "`d_head` is 0; pass 1 or more");
        report_min_float(NAME, self.min_float);
        let start = Initializer::KaimingUniform { gain: (self.d_head as f64).powf(-0.5), fan_out_only: false };
        let [wide, narrow] = [self.n_heads, self.n_heads_kv].map(|heads| heads * self.d_head);
        let sizes = [(self.d_model, wide), (self.d_context, narrow), (self.d_context, narrow), (wide, self.d_model)];
        let [query, key, value, output] =
            sizes.map(|(from, to)| LinearConfig::new(from, to).with_initializer(start.clone()).init(device));
        let dropout = DropoutConfig::new(self.dropout).init();
        CrossAttention {
            query,
            key,
            value,
            output,
            dropout,
            d_head: self.d_head,
            quiet_softmax: self.quiet_softmax,
            precision: None,
        }
    }
}

/// Attention to a context of another width, with grouped heads, which stands in for Burn's and loads its records. Burn's
/// fields are private, so a live one converts only through its record. It differs as
/// [`MultiHeadAttention`](super::MultiHeadAttention) does.
#[derive(Module, Debug)]
pub struct CrossAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    dropout: Dropout,
    d_head: usize,
    quiet_softmax: bool,
    #[module(skip)]
    precision: Option<Precision>,
}

/// The keys and values of one context, for [`CrossAttention::forward_cache`].
#[derive(Debug, Clone, Default)]
pub struct CrossAttentionCache(Keys);

impl CrossAttentionCache {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }
}

impl CrossAttention {
    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// `query` is `[B, Sq, d_model]` and `context` is `[B, Sk, d_context]`. `mask`, `[B, Sk]`, hides the keys where it is `true`.
    ///
    /// # Panics
    ///
    /// If the shapes do not fit the module or each other.
    #[track_caller]
    pub fn forward(&self, query: Tensor<3>, context: Tensor<3>, mask: Option<Tensor<2, Bool>>) -> Tensor<3> {
        self.forward_cache(query, context, mask, &mut CrossAttentionCache::new())
    }

    /// As [`forward`](Self::forward), with the masks, score rules and other settings of `attention`.
    #[track_caller]
    pub fn forward_with(&self, query: Tensor<3>, context: Tensor<3>, attention: &Attention) -> Tensor<3> {
        self.heads().attend(query, self.heads().keys([context.clone(), context]), attention)
    }

    /// As [`forward`](Self::forward). Only the first call projects the context, and later ones take its keys from `cache`.
    #[track_caller]
    pub fn forward_cache(
        &self,
        query: Tensor<3>,
        context: Tensor<3>,
        mask: Option<Tensor<2, Bool>>,
        cache: &mut CrossAttentionCache,
    ) -> Tensor<3> {
        let keys = cache.0.fixed(&self.heads(), [context.clone(), context]);
        self.heads().attend(query, keys, &Masks { padding: mask, ..Masks::default() }.into_attention())
    }

    fn heads(&self) -> Heads<'_> {
        Heads {
            name: NAME,
            projections: [&self.query, &self.key, &self.value, &self.output],
            key_setting: "d_context",
            dropout: &self.dropout,
            head_size: self.d_head,
            quiet_softmax: self.quiet_softmax,
            products: Products(self.precision),
        }
    }
}
