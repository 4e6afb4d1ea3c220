//! One sequence of a call: where it lies in the tensors, and which diagonals it keeps.

use super::Task;
use cubecl::prelude::*;

/// The number of the tokens that lie before a pack's first sequence, or after its last.
pub(crate) const NO_SEQUENCE: i32 = -1;

/// A sequence. Its queries and keys are counted from its own start.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Segment {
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
    /// Whether the rows around it belong to other sequences.
    #[cube(comptime)]
    pub is_packed: bool,
}

/// A run of one head's rows. Those outside `0..end` must read as zeros, whatever the memory holds.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Run {
    pub batch: i32,
    pub head: i32,
    /// The tensor's row at which the sequence starts.
    pub origin: i32,
    pub first: i32,
    pub end: i32,
    /// Whether `first` can be negative.
    #[cube(comptime)]
    pub may_start_early: bool,
}

#[cube]
impl Segment {
    pub fn dense(task: &Task, batch: i32) -> Segment {
        Segment {
            number: batch,
            batch,
            first_query: 0i32,
            queries: task.queries,
            first_key: 0i32,
            keys: task.keys,
            lowest: task.lowest,
            highest: task.highest,
            is_packed: false,
        }
    }

    /// `queries` and `keys` each hold a first row and a count.
    pub fn packed(task: &Task, number: i32, queries: (i32, i32), keys: (i32, i32)) -> Segment {
        let offset = keys.1 - queries.1;
        Segment {
            number,
            batch: 0i32,
            first_query: queries.0,
            queries: queries.1,
            first_key: keys.0,
            keys: keys.1,
            lowest: task.lowest + offset,
            highest: min(task.highest + offset, task.ceiling),
            is_packed: true,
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

    pub fn run(&self, #[comptime] of_keys: bool, head: i32, first: i32, end: i32) -> Run {
        let may_start_early = comptime!(self.is_packed && !of_keys);
        Run { batch: self.batch, head, origin: self.origin(of_keys), first, end, may_start_early }
    }

    /// Its first `end` keys in a cache, where each sequence has a batch entry or a row of the block table.
    pub fn cached_keys(&self, head: i32, end: i32) -> Run {
        Run { batch: self.number, head, origin: 0i32, first: 0i32, end, may_start_early: false }
    }
}

#[cube]
impl Run {
    /// The same rows, from another one on.
    pub fn from(&self, first: i32) -> Run {
        let may_start_early = comptime!(self.may_start_early);
        Run { batch: self.batch, head: self.head, origin: self.origin, first, end: self.end, may_start_early }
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
