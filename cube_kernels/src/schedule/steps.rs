//! The tiles of columns that the mainloop of one work item visits.

use super::item::WorkItem;
use crate::{
    geometry::{Bounds, KeySource, Segment, Tiling},
    launch::{Binding, Buffer, DeviceTensor},
};
use cubecl::prelude::*;

/// A block-sparse mask, as in FlexAttention's `BlockMask`. For each row of tiles it has a count and then that many
/// entries: twice a tile's number, plus one if the mask hides a part of it. Absent for a band alone, and for a cache.
#[derive(CubeType, CubeLaunch)]
pub struct BlockLists {
    pub entries: Buffer,
    /// Zero if the mask is the same for all.
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
    /// Whether there is a mask beyond the band. Without lists it applies in every tile.
    #[cube(comptime)]
    pub has_mask_rule: bool,
}

impl BlockLists {
    /// `lists` is `[batch, heads, rows of tiles, 1 + columns of tiles]`.
    pub fn bind(entries: Binding, lists: &DeviceTensor) -> BlockListsLaunch {
        let stride = |axis: usize| if lists.shape[axis] == 1 { 0 } else { lists.strides[axis] };
        let [batch_stride, head_stride, row_stride] = [0, 1, 2].map(stride);
        BlockListsLaunch { entries, batch_stride, head_stride, row_stride, has_mask_rule: true }
    }

    pub fn absent(has_mask_rule: bool) -> BlockListsLaunch {
        BlockListsLaunch { entries: Binding::absent(), batch_stride: 0, head_stride: 0, row_stride: 0, has_mask_rule }
    }
}

#[cube]
impl BlockLists {
    /// Where an item's list starts. In a pack, only an item that [`has_list`] may ask.
    pub fn start(&self, item: WorkItem, #[comptime] tiling: Tiling) -> usize {
        let (segment, rows) = (item.segment, comptime!(tiling.rows as i32));
        let row = if comptime!(segment.source.is_varlen()) {
            // Whole tiles start at least a tile apart, and so do the ragged ends of sequences that have one.
            let is_ragged = (item.tile + 1) * rows > segment.rows(tiling.transposed);
            (segment.origin(tiling.transposed) / rows + item.tile) * 2 + select(is_ragged, 1i32, 0i32)
        } else {
            item.tile
        };
        segment.batch as usize * self.batch_stride
            + item.head as usize * self.head_stride
            + row as usize * self.row_stride
    }
}

/// A pack may hold a sequence for each token, so those shorter than a tile get no list.
#[cube]
pub fn has_list(segment: Segment, #[comptime] tiling: Tiling) -> bool {
    segment.rows(tiling.transposed) >= comptime!(tiling.rows as i32)
}

/// One iteration of a mainloop.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Step {
    pub tile: i32,
    /// Whether the mask may hide anything in it.
    pub partial: bool,
}

/// The tiles that a mainloop visits.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Steps {
    pub count: i32,
    first: i32,
    /// The tiles that the band does not cut.
    first_full: i32,
    end_full: i32,
    /// Where its list's entries start, or zero if it has none.
    list: usize,
    /// Whether it may lack a list although the mask has some.
    #[cube(comptime)]
    is_packed: bool,
    /// From one of the band's tiles to the next that it visits.
    stride: i32,
}

/// The tile of a column, or the first if the column is negative.
#[cube]
fn tile_of(column: i32, #[comptime] tiling: Tiling) -> i32 {
    (max(column, 0i32) as u32 / comptime!(tiling.columns as u32)) as i32
}

#[cube]
impl Steps {
    /// The tiles that the band reaches.
    pub fn of_band(bounds: Bounds, #[comptime] tiling: Tiling) -> Steps {
        let round_up = comptime!(tiling.columns as i32 - 1);
        let last_row = bounds.end_row - 1;
        let first_column = max(bounds.first_row + bounds.lowest, 0i32);
        let end_column = min(last_row + bounds.highest + 1, bounds.end_column);
        let any = bounds.first_row <= last_row && first_column < end_column && bounds.lowest <= bounds.highest;
        let first = tile_of(first_column + bounds.lead, tiling);
        // Missing queries are never stored, but missing keys would add to the gradient of q.
        let ragged = comptime!(tiling.transposed) && bounds.end_row - bounds.first_row < comptime!(tiling.rows as i32);
        let end_of_full = min(bounds.first_row + bounds.highest + 1, bounds.end_column) + bounds.lead;
        Steps {
            count: select(any, tile_of(end_column + bounds.lead + round_up, tiling) - first, 0i32),
            first,
            first_full: max(tile_of(last_row + bounds.lowest + bounds.lead + round_up, tiling), min(bounds.lead, 1i32)),
            end_full: select(ragged, 0i32, tile_of(end_of_full, tiling)),
            list: 0usize,
            is_packed: false,
            stride: 1i32,
        }
    }

    /// All the steps of `item`, which holds a query head unless its tile packs GQA.
    pub fn new(bounds: Bounds, lists: &BlockLists, item: WorkItem, #[comptime] tiling: Tiling) -> Steps {
        let (listed, source) = (lists.entries.is_bound(), comptime!(item.segment.source));
        let is_packed = comptime!(source == KeySource::Packed);
        if comptime!(listed && is_packed) {
            let band = Steps::of_band(bounds, tiling);
            let list = select(has_list(item.segment, tiling), lists.start(item, tiling) + 1, 0usize);
            let count = select(list > 0, lists.entries.load::<i32>(max(list, 1usize) - 1), band.count);
            Steps { count, first: band.first, first_full: 0i32, end_full: 0i32, list, is_packed, stride: 1i32 }
        } else if comptime!(listed) {
            let list = lists.start(item, tiling);
            let count = lists.entries.load::<i32>(list);
            Steps { count, first: 0i32, first_full: 0i32, end_full: 0i32, list: list + 1, is_packed, stride: 1i32 }
        } else if comptime!(source == KeySource::Cached) {
            let band = Steps::of_band(bounds, tiling);
            let (each, spare) = (band.count / item.splits, band.count % item.splits);
            let skipped = item.split * each + min(item.split, spare);
            band.some(lists, skipped, each + select(item.split < spare, 1i32, 0i32), 1i32)
        } else {
            Steps::of_band(bounds, tiling)
        }
    }

    /// Every `stride`-th tile of the band, from number `first` on.
    pub fn interleaved(
        bounds: Bounds,
        lists: &BlockLists,
        first: i32,
        stride: i32,
        #[comptime] tiling: Tiling,
    ) -> Steps {
        let band = Steps::of_band(bounds, tiling);
        band.some(lists, first, (band.count - first + stride - 1) / stride, stride)
    }

    /// Some of the tiles of a band.
    fn some(&self, lists: &BlockLists, skipped: i32, count: i32, stride: i32) -> Steps {
        let (first, first_full) = (self.first + skipped, self.first_full);
        let end_full = if comptime!(lists.has_mask_rule) { 0i32.runtime() } else { self.end_full };
        Steps { count, first, first_full, end_full, list: 0usize, is_packed: false, stride }
    }

    pub fn in_band(&self, index: i32) -> Step {
        let tile = self.first + index * self.stride;
        Step { tile, partial: tile < self.first_full || tile >= self.end_full }
    }

    pub fn at(&self, lists: &BlockLists, index: i32) -> Step {
        let listed = lists.entries.is_bound();
        if comptime!(listed) {
            let is_unlisted = comptime!(self.is_packed) && self.list == 0;
            let listed = lists.entries.load::<i32>(select(is_unlisted, 0usize, self.list + index as usize));
            let entry = select(is_unlisted, (self.first + index) * 2 + 1, listed);
            Step { tile: entry >> 1, partial: entry & 1 != 0 }
        } else {
            self.in_band(index)
        }
    }
}
