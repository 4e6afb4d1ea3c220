//! The unit of work of every kernel.

use crate::{
    geometry::{Bounds, KernelParams, RowRange, Segment, Tiling},
    rule::Site,
};
use cubecl::prelude::*;

/// One tile of rows of one sequence, with all of its columns or one split of them.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct WorkItem {
    pub segment: Segment,
    /// A key head if the rows are keys or the tile packs GQA, and else a query head.
    pub head: i32,
    pub tile: i32,
    /// It has this one of `splits` equal shares of the tile's steps.
    pub split: i32,
    pub splits: i32,
    /// If there are several splits, the number of its partial result. Those of one tile are consecutive. In a backward
    /// kernel they take the place of heads.
    pub partial: i32,
    /// Its number among the items of its head, if the tile packs GQA.
    pub entry: u32,
}

/// The query head and the first query of one unit. The queries may lie past the sequence's end.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Slot {
    pub head: i32,
    pub query: i32,
}

/// With PackGQA, the slots of one key head in a sequence that has `queries`.
#[cube]
pub fn slot_count(queries: i32, group: i32, #[comptime] tiling: Tiling) -> i32 {
    let each = comptime!(tiling.slots().0 as i32);
    (queries + comptime!(each - 1)) / each * (group / comptime!(tiling.slot_heads as i32))
}

#[cube]
impl WorkItem {
    /// A tile with all its columns.
    pub fn whole(segment: Segment, head: i32, tile: i32) -> WorkItem {
        WorkItem { segment, head, tile, split: 0i32, splits: 1i32, partial: head, entry: 0u32 }
    }

    /// In a backward kernel, the query heads that it takes: the first, and one past the last. The splits of a tile of
    /// keys share out the heads of its group, and only if they outnumber those the steps of a head too.
    pub fn query_heads(&self, params: &KernelParams, #[comptime] tiling: Tiling) -> (i32, i32) {
        if comptime!(!tiling.transposed) {
            (self.head, self.head + 1)
        } else if comptime!(tiling.is_split) {
            let shares = min(self.splits, params.group) as u32;
            let each = (params.group as u32 / shares) as i32;
            let first = self.head * params.group + (self.split as u32 % shares) as i32 * each;
            (first, first + each)
        } else {
            (self.head * params.group, self.head * params.group + params.group)
        }
    }

    /// Its share of one of those heads.
    pub fn of_head(&self, params: &KernelParams, head: i32, #[comptime] tiling: Tiling) -> WorkItem {
        let (segment, tile, partial, entry) = (self.segment, self.tile, self.partial, self.entry);
        if comptime!(tiling.transposed && tiling.is_split) {
            let shares = min(self.splits, params.group) as u32;
            let (split, splits) = ((self.split as u32 / shares) as i32, (self.splits as u32 / shares) as i32);
            WorkItem { segment, head, tile, split, splits, partial, entry }
        } else {
            WorkItem { segment, head, tile, split: self.split, splits: self.splits, partial, entry }
        }
    }

    /// Slot number `index` of a tile that packs GQA; consecutive slots have the same queries of consecutive heads.
    /// Any other tile has one head, and leaves it to the engine which queries a unit holds.
    pub fn slot(&self, params: &KernelParams, index: u32, #[comptime] tiling: Tiling) -> Slot {
        if comptime!(tiling.packs_gqa()) {
            let number =
                (self.tile as u32 * comptime!(tiling.slots().1 as u32) + index) * comptime!(tiling.slot_heads as u32);
            let block = number / params.group as u32;
            let head = self.head * params.group + (number - block * params.group as u32) as i32;
            Slot { head, query: block as i32 * comptime!(tiling.slots().0 as i32) }
        } else {
            Slot { head: self.head, query: 0i32 }
        }
    }

    /// `site` is the rule for any query head that meets the tile.
    pub fn bounds(&self, params: &KernelParams, site: &Site, #[comptime] tiling: Tiling) -> Bounds {
        if comptime!(tiling.packs_gqa()) {
            let first = self.slot(params, 0u32, tiling).query;
            let last = self.slot(params, comptime!(tiling.slots().1 as u32 - 1), tiling).query;
            Bounds::of_queries(self.segment, site, first, last + comptime!(tiling.slots().0 as i32))
        } else {
            Bounds::new(self.segment, site, self.tile, tiling)
        }
    }

    /// The columns of tile number `tile`, for an item that holds a query head.
    pub fn columns(&self, params: &KernelParams, bounds: Bounds, tile: i32, #[comptime] tiling: Tiling) -> RowRange {
        let (first, head) = (bounds.first_column(tile, tiling), params.column_head(self.head, tiling.transposed));
        self.segment.range(comptime!(!tiling.transposed), head, first, bounds.end_column)
    }

    /// All the keys that a forward kernel may read for it.
    pub fn keys(&self, params: &KernelParams, bounds: Bounds, #[comptime] tiling: Tiling) -> RowRange {
        let head = if comptime!(tiling.packs_gqa()) { self.head } else { params.column_head(self.head, false) };
        self.segment.range(true, head, 0i32, bounds.end_column)
    }
}
