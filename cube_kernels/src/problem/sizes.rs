//! The sizes and settings of one call, free of any tensor.

use super::{band::Band, fp8_rows::e4m3_words, hardware::Hardware};
use cubecl::ir::{ElemType, FloatKind};

/// No page has fewer keys, so an aligned range of so many lies in one.
pub const SMALLEST_PAGE: usize = 16;

/// A sequence with more queries has enough to do with each key, and reads its prefix itself.
pub const MOST_SHARING_QUERIES: usize = 16;

/// How the sequences of a call lie in its tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// Each batch entry is one.
    Dense,
    /// At most this many follow each other in the only batch entry.
    Packed(usize),
    /// The queries of this many are packed, and their keys are in a cache. There is no backward pass.
    Cached(usize),
}

/// What the operands of the products of f32 tensors may be rounded to. Sums are always kept in f32.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Precision {
    /// TF32, with 10 bits of mantissa and the range of f32, as in Burn's own matrix product.
    #[default]
    Tf32,
    /// No rounding, and so no tensor cores.
    Exact,
    /// bf16, with 7 bits of mantissa and the range of f32.
    Bf16,
    /// f16, with 10 bits of mantissa and a largest value of 65,504.
    F16,
    /// Eight bits, for tensors of f32, bf16 and f16 alike: integers for the scores, and e4m3 for the weights and values.
    /// Only the Hopper engine has it, for the forward pass of a batch. Any other call is an error.
    Fp8,
}

/// What a plan needs to know of a bias.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bias {
    /// The element type.
    pub dtype: ElemType,
    /// All batch entries read the same elements.
    pub is_shared: bool,
}

/// A validated call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Problem {
    /// How sequences lie in the tensors.
    pub arrangement: Arrangement,
    /// Whether a cache has a block table.
    pub is_paged: bool,
    /// Whether a cache gives up the pages behind a window, so that a sequence starts at any of its pages.
    pub has_window: bool,
    /// Whether a cache holds e4m3 codes and their [scales](crate::Inputs::scales), which stand for values of `dtype`.
    pub has_fp8_cache: bool,
    /// Batch entries of q.
    pub batch: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads: a divisor of `heads`.
    pub key_heads: usize,
    /// Rows of q.
    pub queries: usize,
    /// The most queries that one sequence can have. Only the choice of tiles depends on it.
    pub longest_queries: usize,
    /// Rows of k, or the most keys that a cache holds for one sequence.
    pub keys: usize,
    /// Channels of a query or key.
    pub head_size: usize,
    /// Channels of a value.
    pub value_size: usize,
    /// The element type of q, k, v and the output.
    pub dtype: ElemType,
    /// The factor on every dot product.
    pub scale: f64,
    /// The positions of the first query and the first key, if the call is a shard of a sequence. They are already a part
    /// of the band and the rule.
    pub position_offsets: Option<[usize; 2]>,
    /// The part of the mask that becomes loop bounds.
    pub band: Band,
    /// Unless it is `Fp8`, it applies only if `dtype` is f32.
    pub precision: Precision,
    /// A tensor with an element for each score of a dense call, which the rule's first pairwise load reads.
    pub bias: Option<Bias>,
    /// The factor on the weights that dropout leaves.
    pub survivor_scale: f64,
    /// Whether a backward pass will run.
    pub has_backward: bool,
    /// Gradients must be summed in a way that no order of the cubes changes.
    pub is_deterministic: bool,
    /// A row of the output must not depend on which other rows the call has.
    pub is_batch_invariant: bool,
}

/// So many sequences, all of these lengths.
#[derive(Debug, Clone, Copy)]
pub struct Lengths {
    pub sequences: usize,
    pub queries: usize,
    pub keys: usize,
}

impl Problem {
    /// The type in which scores, statistics and sums are kept.
    pub fn real(&self) -> ElemType {
        match self.dtype {
            ElemType::Float(FloatKind::F64) => self.dtype,
            _ => ElemType::Float(FloatKind::F32),
        }
    }

    /// The most sequences that there can be.
    pub fn sequences(&self) -> usize {
        match self.arrangement {
            Arrangement::Dense => self.batch,
            Arrangement::Packed(sequences) | Arrangement::Cached(sequences) => sequences,
        }
    }

    pub(crate) fn is_dense(&self) -> bool {
        self.arrangement == Arrangement::Dense
    }

    /// Whether the keys are in a cache.
    pub(crate) fn is_cached(&self) -> bool {
        matches!(self.arrangement, Arrangement::Cached(_))
    }

    /// Whether a block table may still list pages behind the band, which their owner has put to other use. A cache with a
    /// window or in FP8 is the crate's own, and lists only pages that hold the sequence.
    pub fn may_list_recycled_pages(&self) -> bool {
        self.is_paged && self.band.lowest > Band::ALL.lowest && !self.has_window && !self.has_fp8_cache
    }

    /// The number of sequences, and the queries and keys of one, as far as the host can tell: the means of a pack, and
    /// the most keys that a cache holds. A pack that has a sequence for each token has not been counted.
    pub(crate) fn typical(&self) -> Lengths {
        let is_uncounted = matches!(self.arrangement, Arrangement::Packed(sequences) if sequences >= self.queries);
        let sequences = if is_uncounted { 1 } else { self.sequences().max(1) };
        let [queries, keys] = [self.queries, self.keys].map(|tokens| tokens.div_ceil(sequences));
        match self.arrangement {
            Arrangement::Dense => Lengths { sequences, queries: self.queries, keys: self.keys },
            Arrangement::Packed(_) => Lengths { sequences, queries, keys },
            Arrangement::Cached(_) => Lengths { sequences, queries, keys: self.keys },
        }
    }

    /// What the forward kernel is chosen for. Batch invariance needs the same kernel for any lengths.
    pub(crate) fn for_forward(&self) -> Self {
        const LONG: usize = 1 << 20;
        let arrangement = if self.is_cached() { Arrangement::Cached(1) } else { Arrangement::Packed(1) };
        let lengths = Self { batch: 1, queries: LONG, longest_queries: LONG, keys: LONG, ..*self };
        let any = Self { arrangement, is_paged: true, band: Band::ALL, bias: None, ..lengths };
        if self.is_batch_invariant { any } else { *self }
    }

    /// The keys of a step, if they are fixed. A window moves a sequence's start by whole pages, and batch invariance
    /// needs steps that stay where they are.
    pub(crate) fn fixed_step(&self) -> Option<usize> {
        (self.is_batch_invariant && self.has_window).then_some(SMALLEST_PAGE)
    }

    /// The call that reads so many shared `prefixes` of this one's sequences, each for at most `longest_queries`.
    pub fn of_prefixes(&self, prefixes: usize, longest_queries: usize) -> Self {
        let queries = self.queries.min(self.sequences() * MOST_SHARING_QUERIES);
        Self { arrangement: Arrangement::Cached(prefixes), queries, longest_queries, band: Band::ALL, ..*self }
    }

    /// The elements of a row of k or v that hold so many `channels`.
    pub(crate) fn stored(&self, channels: usize) -> usize {
        if self.has_fp8_cache { e4m3_words(channels) } else { channels }
    }

    /// Query heads for each key head.
    pub(crate) fn group(&self) -> usize {
        self.heads / self.key_heads.max(1)
    }

    /// Whether there is no pair of a query and a key at all.
    pub fn is_empty(&self) -> bool {
        [self.batch, self.heads, self.queries, self.keys].contains(&0)
    }

    /// What the tiles of a small pack of short sequences are chosen for. Only the device knows its lengths, but it would be
    /// done soon even if it were one sequence, whatever the tiles.
    pub(crate) fn as_small_pack(&self, hardware: &Hardware) -> Option<Self> {
        const MOST_OPERATIONS: f64 = 1e10;
        const LONGEST_MEAN: usize = 128;
        let Lengths { sequences, queries, keys } = self.typical();
        let pairs = self.queries as f64 * self.keys as f64;
        let operations = 2.0 * pairs * (self.heads * (self.head_size + self.value_size)) as f64;
        let is_small = operations <= MOST_OPERATIONS && queries.max(keys) <= LONGEST_MEAN;
        // The smallest tiles are best for as long as they make no more than a wave or two.
        let is_tiny = sequences * self.heads * queries.div_ceil(32) <= 2 * hardware.multiprocessors;
        let likely =
            |mean: usize, all: usize| (3 * mean / 2).clamp(32, if is_tiny { 32 } else { LONGEST_MEAN }).min(all);
        let (queries, keys) = (likely(queries, self.queries), likely(keys, self.keys));
        let likely = Self { queries, longest_queries: queries, keys, ..*self };
        (is_small && matches!(self.arrangement, Arrangement::Packed(_))).then_some(likely)
    }

    /// The most keys of a typical sequence that its queries can see.
    pub(crate) fn reached_keys(&self) -> usize {
        let Lengths { queries, keys, .. } = self.typical();
        let (lowest, highest) = self.band.bounds(queries, keys);
        ((queries as i64 + i64::from(highest)).min(keys as i64) - i64::from(lowest).max(0)).max(0) as usize
    }

    /// The larger of the two head sizes.
    pub(crate) fn widest_head(&self) -> usize {
        self.head_size.max(self.value_size)
    }

    /// The shape of a tensor with one value per query.
    pub fn row_shape(&self) -> [usize; 3] {
        [self.batch, self.heads, self.queries]
    }

    /// The shape of the output.
    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.value_size]
    }

    /// The shape of [`Outputs::normalizer`](crate::Outputs::normalizer).
    pub fn normalizer_shape(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, 2]
    }
}
