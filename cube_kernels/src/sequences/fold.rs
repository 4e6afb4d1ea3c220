//! Folding the query heads of one key head into one tile, so that a cache is read once for all of them.
//!
//! A *slot* is a few consecutive queries of one head. One unit holds it, so a rule still sees one head
//! and queries at fixed offsets. Slots are numbered head by head, and a tile is a run of them.

use crate::{
    algorithm::{Segment, Task},
    blocks::{Span, Tiling},
    rule::Site,
};
use cubecl::prelude::*;

/// The tiles of a kernel that reads a cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fold {
    /// In a tile.
    pub slots: usize,
    /// In a slot.
    pub queries: usize,
    /// In a step.
    pub keys: usize,
}

impl Fold {
    pub fn tiling(self) -> Tiling {
        Tiling { rows: self.slots * self.queries, columns: self.keys, transposed: false }
    }
}

/// The slots of one key head in a sequence that has `queries`.
#[cube]
pub(super) fn slot_count(queries: i32, group: i32, #[comptime] fold: Fold) -> i32 {
    (queries + comptime!(fold.queries as i32 - 1)) / comptime!(fold.queries as i32) * group
}

/// A query head, and the first of some queries. They may lie past the sequence's end.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Slot {
    pub head: i32,
    pub query: i32,
}

#[cube]
impl Slot {
    /// Number `place` of a tile.
    pub fn new(task: &Task, key_head: i32, tile: i32, place: u32, #[comptime] fold: Fold) -> Slot {
        let number = tile as u32 * comptime!(fold.slots as u32) + place;
        let run = number / task.group as u32;
        Slot {
            head: key_head * task.group + (number - run * task.group as u32) as i32,
            query: run as i32 * comptime!(fold.queries as i32),
        }
    }

    /// The queries that any slot of a tile has.
    pub fn span(task: &Task, segment: Segment, site: &Site, tile: i32, #[comptime] fold: Fold) -> Span {
        let first = Slot::new(task, 0i32, tile, 0u32, fold).query;
        let last = Slot::new(task, 0i32, tile, comptime!(fold.slots as u32 - 1), fold).query;
        Span::of_queries(segment, site, first, last + comptime!(fold.queries as i32))
    }
}
