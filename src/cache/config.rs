//! The sizes of a cache, and checking them.

use super::{CacheError, KvCache, pages::Pages, pools::Pools};
use crate::{
    check::{check_page_size, check_size},
    plan::hardware,
};
use burn::{
    config::Config,
    tensor::{DType, Device},
};
use burn_flash_attention_kernels::{MAX_LENGTH, fp8::e4m3_words};
use std::sync::Arc;

/// Far more than any device has, and far less than would overflow a product of sizes.
const MOST_BYTES: u64 = 1 << 42;

/// A multiprocessor reads so many bytes in about the time that the further launches for shared prefixes take.
const SHARING_BYTES: usize = 512 << 10;

/// The sizes of a [`KvCache`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct KvCacheConfig {
    /// Attention layers. They share one set of page numbers.
    pub layers: usize,
    /// Key and value heads of a layer.
    pub key_heads: usize,
    /// Channels of a key.
    pub head_size: usize,
    /// Pages, for all sequences together.
    pub pages: usize,
    /// Tokens in a page: a power of two from 16 on.
    #[config(default = 16)]
    pub page_size: usize,
    /// Channels of a value, if not as many as of a key.
    pub value_size: Option<usize>,
    /// The most tokens of one sequence, if not all pages. Each step uploads a block table this wide.
    pub max_length: Option<usize>,
    /// The type of the keys and values.
    #[config(default = "DType::F32")]
    pub dtype: DType,
    /// The last keys that a query may see, its own included, if not all. Pages that no query of a step needs return to
    /// the pool. Every call's mask must then have a band within the window, such as `Mask::last_keys(window)`.
    pub window: Option<usize>,
    /// With a window, a sequence can be truncated or forked back to the furthest point at which one of its steps began,
    /// and so many tokens further.
    pub window_slack: Option<usize>,
    /// The values are so many first channels of the keys, as in multi-head latent attention, and take no memory of
    /// their own. Write such a cache with [`Step::write_keys`](super::Step::write_keys).
    pub values_in_keys: Option<usize>,
    /// With `true`, keys and values are stored as e4m3, with a scale for each head of each token: a little over a byte for
    /// a channel. They are still written and queried as `dtype`. A row with a magnitude above 57,344 is stored as NaN.
    pub fp8: Option<bool>,
}

impl KvCacheConfig {
    /// The channels of a layer's pool of keys, and of its pool of values if it has one.
    pub(super) fn pool_sizes(&self) -> impl Iterator<Item = usize> {
        let values = self.values_in_keys.is_none().then(|| self.value_size.unwrap_or(self.head_size));
        [self.head_size].into_iter().chain(values)
    }

    /// The elements of a row of each pool of a layer, and their type. The scales of an FP8 cache come last.
    pub(super) fn stored_rows(&self) -> (Vec<usize>, DType) {
        match self.fp8 {
            Some(true) => (self.pool_sizes().map(e4m3_words).chain([2]).collect(), DType::F32),
            _ => (self.pool_sizes().collect(), self.dtype),
        }
    }

    /// Allocates all the pages.
    pub fn init(&self, device: &Device) -> Result<KvCache, CacheError> {
        let sizes = [
            ("layers", Some(self.layers)),
            ("key_heads", Some(self.key_heads)),
            ("head_size", Some(self.head_size)),
            ("pages", Some(self.pages)),
            ("value_size", self.value_size),
            ("max_length", self.max_length),
            ("window", self.window),
            ("values_in_keys", self.values_in_keys),
        ];
        if let Some((setting, _)) = sizes.into_iter().find(|&(_, size)| size == Some(0)) {
            return Err(CacheError::InvalidSetting { setting, value: "0".into(), expected: "1 or more" });
        }
        if let (Some(slack), None) = (self.window_slack, self.window) {
            let expected = "a `window` with it, or leave it out";
            return Err(CacheError::InvalidSetting { setting: "window_slack", value: slack.to_string(), expected });
        }
        let misfits = |&size: &usize| size > self.head_size || self.value_size.is_some_and(|given| given != size);
        if let Some(size) = self.values_in_keys.filter(misfits) {
            let expected = "at most the `head_size`, and no other `value_size`";
            return Err(CacheError::InvalidSetting { setting: "values_in_keys", value: size.to_string(), expected });
        }
        if !self.dtype.is_float() {
            return Err(CacheError::InvalidSetting {
                setting: "dtype",
                value: format!("{:?}", self.dtype),
                expected: "a float type",
            });
        }
        check_page_size(self.page_size)?;
        let capacity = self.pages.saturating_mul(self.page_size);
        check_size("number of tokens in the cache", capacity)?;
        let (widths, stored) = self.stored_rows();
        let row = widths.into_iter().fold(0, usize::saturating_add);
        let factors = [self.layers, capacity, self.key_heads, row, stored.size()];
        let bytes = factors.into_iter().fold(1, |bytes: u64, factor| bytes.saturating_mul(factor as u64));
        if bytes > MOST_BYTES {
            let (setting, value) = ("size in bytes", format!("{bytes} or more"));
            return Err(CacheError::InvalidSetting { setting, value, expected: "sizes that come to at most 2^42" });
        }
        // With a window, the pages no longer keep positions within the kernels' integers.
        let max_length = self.max_length.unwrap_or(usize::MAX).min(self.window.map_or(usize::MAX, |_| MAX_LENGTH));
        let key_bytes = self.key_heads * row * stored.size();
        Ok(KvCache {
            captured: Default::default(),
            least_saving: hardware(device)?
                .map_or(usize::MAX, |card| (SHARING_BYTES * card.multiprocessors).div_ceil(key_bytes)),
            pools: Arc::new(Pools::new(self, &device.clone().without_autodiff())?),
            pages: Pages::new(self, max_length),
            window: self.window,
            table_width: max_length.min(capacity).div_ceil(self.page_size),
        })
    }
}
