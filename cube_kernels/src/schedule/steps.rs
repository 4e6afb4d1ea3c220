//! The tiles of columns that the mainloop of one work item visits.

use super::{
    item::WorkItem,
    mask_bits::{EVALUATES, HIDES, MaskBits, MaskBitsLaunch},
};
use crate::{
    geometry::{Bounds, KeySource, Segment, Tiling},
    launch::{Binding, Buffer, DeviceTensor},
};
use cubecl::prelude::*;

/// A block-sparse mask, as in FlexAttention's `BlockMask`. For each row of tiles it has a count and then that many
/// entries, each a [`Step`]. A tile that packs GQA has a list for each of
/// its splits. Absent for a band alone, and where the lists would cost more than they save.
#[derive(CubeType, CubeLaunch)]
pub struct BlockLists {
    pub entries: Buffer,
    /// Zero if the mask is the same for all.
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
    pub bits: MaskBits,
    /// Whether there is a mask beyond the band. Without lists it applies in every tile.
    #[cube(comptime)]
    pub has_mask_rule: bool,
}

impl BlockLists {
    /// `lists` is `[batch, heads, rows of tiles, 1 + columns of tiles]`.
    pub fn bind(entries: Binding, lists: &DeviceTensor, bits: MaskBitsLaunch) -> BlockListsLaunch {
        let stride = |axis: usize| if lists.shape[axis] == 1 { 0 } else { lists.strides[axis] };
        let [batch_stride, head_stride, row_stride] = [0, 1, 2].map(stride);
        BlockListsLaunch { entries, batch_stride, head_stride, row_stride, bits, has_mask_rule: true }
    }

    pub fn absent(has_mask_rule: bool) -> BlockListsLaunch {
        BlockListsLaunch::new(Binding::absent(), 0, 0, 0, MaskBits::bind(None), has_mask_rule)
    }
}

#[cube]
impl BlockLists {
    /// Where an item's list starts. In a pack, only an item that [`has_list`] may ask.
    pub fn start(&self, item: WorkItem, #[comptime] tiling: Tiling) -> usize {
        let (segment, rows) = (item.segment, comptime!(tiling.rows as i32));
        let row = if comptime!(tiling.packs_gqa()) {
            item.entry as i32
        } else if comptime!(segment.source.is_varlen()) {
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
    comptime!(tiling.packs_gqa()) || segment.rows(tiling.transposed) >= comptime!(tiling.rows as i32)
}

/// One iteration of a mainloop.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Step {
    pub tile: i32,
    /// Whether the mask may hide anything in it.
    pub partial: bool,
    /// If so, whether the mask rule must be evaluated. The band and the mask's bits may do without it.
    pub evaluates: bool,
}

#[cube]
impl Step {
    /// Its entry in a block list, if the mask rule gives its tile this `class`.
    pub fn entry(&self, class: u32) -> i32 {
        self.tile * 4
            + select(class & EVALUATES != 0, 2i32, 0i32)
            + select(self.partial || class & HIDES != 0, 1i32, 0i32)
    }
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

    /// Every tile of columns, whether the band reaches it or not.
    pub fn every(bounds: Bounds, lists: &BlockLists, #[comptime] tiling: Tiling) -> Steps {
        let band = Steps::unlisted(bounds, lists, tiling);
        band.some(
            -band.first,
            tile_of(bounds.end_column + bounds.lead + comptime!(tiling.columns as i32 - 1), tiling),
            1i32,
        )
    }

    /// The tiles that the band reaches, in each of which a mask rule applies.
    fn unlisted(bounds: Bounds, lists: &BlockLists, #[comptime] tiling: Tiling) -> Steps {
        let band = Steps::of_band(bounds, tiling);
        let end_full = if comptime!(lists.has_mask_rule) { 0i32.runtime() } else { band.end_full };
        let (count, first, first_full) = (band.count, band.first, band.first_full);
        Steps { count, first, first_full, end_full, list: 0usize, is_packed: false, stride: 1i32 }
    }

    fn listed(bounds: Bounds, lists: &BlockLists, item: WorkItem, #[comptime] tiling: Tiling) -> Steps {
        let is_packed = comptime!(item.segment.source == KeySource::Packed && !tiling.packs_gqa());
        if comptime!(is_packed) {
            let band = Steps::of_band(bounds, tiling);
            let list = select(has_list(item.segment, tiling), lists.start(item, tiling) + 1, 0usize);
            let count = select(list > 0, lists.entries.load::<i32>(max(list, 1usize) - 1), band.count);
            Steps { count, first: band.first, first_full: 0i32, end_full: 0i32, list, is_packed, stride: 1i32 }
        } else {
            let list = lists.start(item, tiling);
            let count = lists.entries.load::<i32>(list);
            Steps { count, first: 0i32, first_full: 0i32, end_full: 0i32, list: list + 1, is_packed, stride: 1i32 }
        }
    }

    /// All the steps of `item`, which holds a query head unless its tile packs GQA.
    pub fn new(bounds: Bounds, lists: &BlockLists, item: WorkItem, #[comptime] tiling: Tiling) -> Steps {
        let is_listed = lists.entries.is_bound();
        if comptime!(!is_listed) {
            Steps::unlisted(bounds, lists, tiling).share(item, tiling)
        } else if comptime!(tiling.packs_gqa()) {
            Steps::listed(bounds, lists, item, tiling)
        } else {
            Steps::listed(bounds, lists, item, tiling).share(item, tiling)
        }
    }

    /// Those of a tile's steps that fall to one of its splits.
    pub fn share(&self, item: WorkItem, #[comptime] tiling: Tiling) -> Steps {
        if comptime!(tiling.is_split) {
            let (each, spare) = (self.count / item.splits, self.count % item.splits);
            let skipped = item.split * each + min(item.split, spare);
            self.some(skipped, each + select(item.split < spare, 1i32, 0i32), 1i32)
        } else {
            self.some(0i32, self.count, 1i32)
        }
    }

    /// The steps of one of the `warps` that share `item`. Without lists, the warps of all splits interleave their steps,
    /// since memory is faster when they read close to each other.
    pub fn of_warp(
        bounds: Bounds,
        lists: &BlockLists,
        item: WorkItem,
        warp: i32,
        #[comptime] warps: i32,
        #[comptime] tiling: Tiling,
    ) -> Steps {
        let is_listed = lists.entries.is_bound();
        if comptime!(is_listed) {
            Steps::listed(bounds, lists, item, tiling).every_nth(warp, warps)
        } else {
            Steps::unlisted(bounds, lists, tiling).every_nth(item.split * warps + warp, item.splits * warps)
        }
    }

    fn every_nth(&self, first: i32, stride: i32) -> Steps {
        self.some(first, (self.count - first + stride - 1) / stride, stride)
    }

    fn some(&self, skipped: i32, count: i32, stride: i32) -> Steps {
        let (first, first_full, end_full) = (self.first + skipped, self.first_full, self.end_full);
        // A split that has no step still reads its first entry, which must exist.
        let list = select(self.list > 0 && count > 0, self.list + skipped as usize, self.list);
        Steps { count, first, first_full, end_full, list, is_packed: comptime!(self.is_packed), stride }
    }

    pub fn in_band(&self, index: i32) -> Step {
        let tile = self.first + index * self.stride;
        Step { tile, partial: tile < self.first_full || tile >= self.end_full, evaluates: true }
    }

    pub fn at(&self, lists: &BlockLists, index: i32) -> Step {
        let listed = lists.entries.is_bound();
        if comptime!(listed) {
            let is_unlisted = comptime!(self.is_packed) && self.list == 0;
            let listed =
                lists.entries.load::<i32>(select(is_unlisted, 0usize, self.list + (index * self.stride) as usize));
            let entry = select(is_unlisted, (self.first + index) * 4 + 3, listed);
            Step { tile: entry >> 2, partial: entry & 1 != 0, evaluates: entry & 2 != 0 }
        } else {
            self.in_band(index)
        }
    }
}
