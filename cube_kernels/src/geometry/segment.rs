//! One sequence of a call: where it lies in the tensors, and which diagonals it keeps.

use crate::problem::Band;
use cubecl::prelude::*;

/// The number of the tokens that lie before a pack's first sequence, or after its last.
pub const NO_SEQUENCE: i32 = -1;

/// Where a kernel finds the keys of a sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum KeySource {
    /// In the sequence's batch entry.
    Dense,
    /// In a range of the rows of the only batch entry.
    Packed,
    /// In the sequence's batch entry of a cache, or in the pages that its row of the block table names.
    Cached,
}

impl KeySource {
    /// Whether lengths come from the device, and the queries around a sequence belong to others.
    pub fn is_varlen(self) -> bool {
        self != Self::Dense
    }
}

/// A sequence. Its queries and keys are counted from its own start.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Segment {
    /// What rules see as the batch entry.
    pub number: i32,
    /// The batch entry of q.
    pub batch: i32,
    /// The row of q at which it starts.
    pub first_query: i32,
    pub queries: i32,
    /// The row of k at which it starts.
    pub first_key: i32,
    pub keys: i32,
    /// The band: bounds on `key - query`.
    pub lowest: i32,
    pub highest: i32,
    #[cube(comptime)]
    pub source: KeySource,
}

/// Consecutive rows of one head. Those outside `0..end` must read as zeros, whatever the memory holds.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct RowRange {
    pub batch: i32,
    pub head: i32,
    /// The tensor's row at which the sequence starts.
    pub origin: i32,
    pub first: i32,
    pub end: i32,
    /// In a cache, the first key that the band lets any query see. It may be negative.
    pub first_seen: i32,
    /// Whether `first` can be negative.
    #[cube(comptime)]
    pub may_start_early: bool,
}

#[cube]
impl Segment {
    /// The same sequence, with every diagonal kept.
    pub fn without_band(&self) -> Segment {
        Segment {
            number: self.number,
            batch: self.batch,
            first_query: self.first_query,
            queries: self.queries,
            first_key: self.first_key,
            keys: self.keys,
            lowest: comptime!(Band::ALL.lowest).runtime(),
            highest: comptime!(Band::ALL.highest).runtime(),
            source: comptime!(self.source),
        }
    }

    /// Its keys, or its queries.
    pub fn rows(&self, #[comptime] of_keys: bool) -> i32 {
        if of_keys { self.keys } else { self.queries }
    }

    /// The row of k, or of q, at which it starts.
    pub fn origin(&self, #[comptime] of_keys: bool) -> i32 {
        if of_keys { self.first_key } else { self.first_query }
    }

    /// Its keys, or its queries, from `first` on. Those from `end` on may not be read.
    pub fn range(&self, #[comptime] of_keys: bool, head: i32, first: i32, end: i32) -> RowRange {
        let may_start_early = comptime!(self.source.is_varlen() && !of_keys);
        if comptime!(of_keys && self.source == KeySource::Cached) {
            RowRange { batch: self.number, head, origin: 0i32, first, end, first_seen: self.lowest, may_start_early }
        } else {
            RowRange {
                batch: self.batch,
                head,
                origin: self.origin(of_keys),
                first,
                end,
                first_seen: 0i32,
                may_start_early,
            }
        }
    }
}

#[cube]
impl RowRange {
    /// Rows that belong to no sequence.
    pub fn plain(batch: i32, head: i32, first: i32, end: i32) -> RowRange {
        RowRange { batch, head, origin: 0i32, first, end, first_seen: 0i32, may_start_early: false }
    }

    /// The same rows, from another one on.
    pub fn from(&self, first: i32) -> RowRange {
        self.moved(self.batch, first)
    }

    /// The same, in batch entry `batch`.
    pub fn moved(&self, batch: i32, first: i32) -> RowRange {
        let (first_seen, may_start_early) = (self.first_seen, comptime!(self.may_start_early));
        RowRange { batch, head: self.head, origin: self.origin, first, end: self.end, first_seen, may_start_early }
    }

    /// The tensor's row that lies `offset` past the first.
    pub fn row(&self, offset: i32) -> i32 {
        self.origin + self.first + offset
    }

    /// Whether the row that lies `offset` past the first belongs to the sequence.
    pub fn has(&self, offset: i32) -> bool {
        let row = self.first + offset;
        row < self.end && (comptime!(!self.may_start_early) || row >= 0)
    }

    /// Whether a tile of `rows` rows reaches outside the sequence.
    pub fn is_cut(&self, #[comptime] rows: usize) -> bool {
        !self.has(0i32) || !self.has(comptime!(rows as i32 - 1))
    }
}
