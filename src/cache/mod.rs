//! Keys and values that are kept from one call to the next.

mod error;
mod keys;
mod pages;
mod pools;
mod step;
mod writes;

pub use error::CacheError;
pub use keys::CachedKeys;
pub use pages::SequenceId;
pub use step::Step;

use crate::check::{check_page_size, check_size};
use burn::{
    config::Config,
    tensor::{DType, Device},
};
use pages::{Growth, Pages};
use pools::Pools;
use std::sync::Arc;
use step::Room;

/// Far more than any device has, and far less than would overflow a product of sizes.
const MOST_BYTES: u64 = 1 << 42;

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
}

impl KvCacheConfig {
    /// Allocates all the pages.
    pub fn init(&self, device: &Device) -> Result<KvCache, CacheError> {
        let sizes = [
            ("layers", Some(self.layers)),
            ("key_heads", Some(self.key_heads)),
            ("head_size", Some(self.head_size)),
            ("pages", Some(self.pages)),
            ("value_size", self.value_size),
            ("max_length", self.max_length),
        ];
        if let Some((setting, _)) = sizes.into_iter().find(|&(_, size)| size == Some(0)) {
            return Err(CacheError::InvalidSetting { setting, value: "0".into(), expected: "1 or more" });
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
        let channels = self.head_size.saturating_add(self.value_size.unwrap_or(self.head_size));
        let factors = [self.layers, capacity, self.key_heads, channels, self.dtype.size()];
        let bytes = factors.into_iter().fold(1, |bytes: u64, factor| bytes.saturating_mul(factor as u64));
        if bytes > MOST_BYTES {
            let (setting, value) = ("size in bytes", format!("{bytes} or more"));
            return Err(CacheError::InvalidSetting { setting, value, expected: "sizes that come to at most 2^42" });
        }
        let max_length = self.max_length.unwrap_or(usize::MAX);
        Ok(KvCache {
            pools: Arc::new(Pools::new(self, &device.clone().without_autodiff())?),
            pages: Pages::new(self.pages, self.page_size, max_length, self.layers),
            table_width: max_length.min(capacity).div_ceil(self.page_size),
        })
    }
}

/// A paged cache of keys and values for all layers of a model. It appends in place.
///
/// A step has two halves. [`reserve`](Self::reserve) runs on the host, hands out pages, and can fail. The
/// [`Step`] that it returns writes and reads on the device, and is safe to repeat.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Tensor};
/// # use burn_flash_attention::{Attention, KvCacheConfig, Mask};
/// # let device = Device::flex();
/// # let random = |shape: [usize; 3]| Tensor::<3>::random(shape, Distribution::Default, &device);
/// let mut cache = KvCacheConfig::new(1, 2, 32, 64).init(&device)?; // layers, key heads, head size, pages
/// let attn = Attention::new().mask(Mask::causal());
/// let (first, second) = (cache.open(), cache.open());
///
/// // Two prompts, and then a token for each.
/// for batch in [[(first, 20), (second, 7)], [(first, 1), (second, 1)]] {
///     let step = cache.reserve(&batch)?;
///     let tokens = batch[0].1 + batch[1].1;
///     step.write(0, random([tokens, 2, 32]), random([tokens, 2, 32]))?;
///     let out = attn.forward_cached(random([tokens, 8, 32]), &step.keys(0)?);
///     assert_eq!(out.dims(), [tokens, 8, 32]);
/// }
/// cache.free(first)?;
/// # Ok::<(), burn_flash_attention::CacheError>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    pools: Arc<Pools>,
    pages: Pages,
    table_width: usize,
}

impl KvCache {
    /// Starts a sequence with no tokens.
    pub fn open(&mut self) -> SequenceId {
        self.pages.open()
    }

    /// Starts a sequence with the first `prefix` tokens of another, which must have been written by now. The
    /// two share the prefix's whole pages. A page in which it ends is copied.
    ///
    /// To take tokens back, as after rejected speculation, fork the shorter sequence and free the longer.
    pub fn fork(&mut self, sequence: SequenceId, prefix: usize) -> Result<SequenceId, CacheError> {
        let (fork, copy) = self.pages.fork(sequence, prefix)?;
        copy.into_iter().for_each(|pages| self.pools.copy_page(pages));
        Ok(fork)
    }

    /// Ends a sequence, and frees those of its pages that no other shares. Steps that hold it, and their
    /// keys, refuse to write or read from then on, but a captured graph cannot: refill its step before the next replay.
    pub fn free(&mut self, sequence: SequenceId) -> Result<(), CacheError> {
        self.pages.release(sequence)
    }

    /// The tokens that have been reserved for a sequence.
    pub fn length(&self, sequence: SequenceId) -> Result<usize, CacheError> {
        self.pages.length(sequence)
    }

    /// The pages that no sequence has.
    pub fn free_pages(&self) -> usize {
        self.pages.free_count()
    }

    /// Lengthens each sequence of `batch` by its number of tokens: all of them, or on an error none.
    pub fn reserve(&mut self, batch: &[(SequenceId, usize)]) -> Result<Step, CacheError> {
        let growths = self.pages.plan(batch)?;
        let room = Room {
            sequences: batch.len(),
            tokens: tokens(&growths),
            pages: self.table_width,
            page_size: self.pages.size,
        };
        let step = Step::new(self.pools.clone(), &growths, room);
        self.pages.commit(growths, &step.writes());
        Ok(step)
    }

    /// As [`reserve`](Self::reserve), into the memory of an earlier step, so that a graph that was captured
    /// with that step replays for this batch.
    ///
    /// The batch may have fewer sequences and tokens than the step first had. The step still takes as many
    /// tokens; it ignores the spare ones, and their outputs are zeros.
    pub fn reserve_into(&mut self, step: &Step, batch: &[(SequenceId, usize)]) -> Result<(), CacheError> {
        if !Arc::ptr_eq(&step.pools, &self.pools) {
            return Err(CacheError::ForeignStep);
        }
        let growths = self.pages.plan(batch)?;
        let sizes = [("sequences", batch.len(), step.room.sequences), ("tokens", tokens(&growths), step.room.tokens)];
        if let Some((what, found, room)) = sizes.into_iter().find(|(_, found, room)| found > room) {
            return Err(CacheError::StepTooSmall { what, found, room });
        }
        step.refill(&growths)?;
        self.pages.commit(growths, &step.writes());
        Ok(())
    }
}

fn tokens(growths: &[Growth]) -> usize {
    growths.iter().map(|growth| growth.tokens.len()).sum()
}
