//! The steps of one row of tiles.

use super::{CELL, Tiling};
use crate::{
    algorithm::{Item, Segment},
    launch::Buffer,
    rule::Site,
};
use cubecl::prelude::*;

/// The rows of one tile, and what the band and the ends of the sequences let them see.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Span {
    /// Negative where a tile is padded in front.
    pub first_row: i32,
    /// Short of a whole tile where the sequence ends.
    pub end_row: i32,
    pub end_column: i32,
    /// Bounds on `column - row`.
    pub lowest: i32,
    pub highest: i32,
    /// How far before the first column the first tile of columns starts. Where columns are the queries
    /// of a pack, their tiles are in line with the pack, and so with the blocks of sums for its queries.
    pub lead: i32,
}

#[cube]
impl Span {
    pub fn new(segment: Segment, site: &Site, tile: i32, #[comptime] tiling: Tiling) -> Span {
        let mut first_row = tile * comptime!(tiling.rows as i32);
        if comptime!(tiling.pads_in_front()) {
            let cells = comptime!((tiling.rows / CELL) as u32);
            first_row -= ((cells - 1 - (segment.queries - 1) as u32 / comptime!(CELL as u32) % cells)
                * comptime!(CELL as u32)) as i32;
        }
        let whole = first_row + comptime!(tiling.rows as i32);
        if comptime!(tiling.transposed) {
            Span {
                first_row,
                end_row: min(whole, site.key_limit(segment.keys)),
                end_column: segment.queries,
                lowest: -segment.highest,
                highest: -segment.lowest,
                lead: (segment.first_query as u32 % comptime!(tiling.columns as u32)) as i32,
            }
        } else {
            Span::of_queries(segment, site, first_row, whole)
        }
    }

    /// Of those of the queries `first..end` that exist.
    pub fn of_queries(segment: Segment, site: &Site, first: i32, end: i32) -> Span {
        Span {
            first_row: first,
            end_row: min(end, segment.queries),
            end_column: site.key_limit(segment.keys),
            lowest: segment.lowest,
            highest: segment.highest,
            lead: 0i32,
        }
    }

    /// Where a tile of columns starts.
    pub fn first_column(&self, tile: i32, #[comptime] tiling: Tiling) -> i32 {
        tile * comptime!(tiling.columns as i32) - self.lead
    }
}

/// For each row of tiles, a count and then that many entries: twice a tile's number, plus one if it
/// is partial. Absent if the mask is only a band.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct TileLists {
    pub entries: Buffer,
    /// Zero if the mask is the same for all.
    pub batch_stride: usize,
    pub head_stride: usize,
    pub row_stride: usize,
}

#[cube]
impl TileLists {
    /// Where an item's list starts. In a pack, only an item that [`has_list`] may ask.
    pub fn start(&self, item: Item, #[comptime] tiling: Tiling) -> usize {
        let (segment, rows) = (item.segment, comptime!(tiling.rows as i32));
        let row = if comptime!(segment.is_packed) {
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
pub(super) fn has_list(segment: Segment, #[comptime] tiling: Tiling) -> bool {
    segment.rows(tiling.transposed) >= comptime!(tiling.rows as i32)
}

/// One step of a [`Walk`].
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Step {
    pub tile: i32,
    /// Whether the mask may hide anything in it.
    pub partial: bool,
}

/// The tiles that one row of tiles visits.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Walk {
    pub steps: i32,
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
impl Walk {
    /// The tiles that the band reaches.
    pub fn of_band(span: Span, #[comptime] tiling: Tiling) -> Walk {
        let round_up = comptime!(tiling.columns as i32 - 1);
        let last_row = span.end_row - 1;
        let first_column = max(span.first_row + span.lowest, 0i32);
        let end_column = min(last_row + span.highest + 1, span.end_column);
        let any = span.first_row <= last_row && first_column < end_column && span.lowest <= span.highest;
        let first = tile_of(first_column + span.lead, tiling);
        // Missing queries are never stored, but missing keys would add to the gradient of q.
        let ragged = comptime!(tiling.transposed) && span.end_row - span.first_row < comptime!(tiling.rows as i32);
        let end_of_full = min(span.first_row + span.highest + 1, span.end_column) + span.lead;
        Walk {
            steps: select(any, tile_of(end_column + span.lead + round_up, tiling) - first, 0i32),
            first,
            first_full: max(tile_of(last_row + span.lowest + span.lead + round_up, tiling), min(span.lead, 1i32)),
            end_full: select(ragged, 0i32, tile_of(end_of_full, tiling)),
            list: 0usize,
            is_packed: false,
            stride: 1i32,
        }
    }

    /// `item` holds a query head.
    pub fn new(span: Span, lists: &TileLists, item: Item, #[comptime] tiling: Tiling) -> Walk {
        let (listed, is_packed) = (lists.entries.is_bound(), comptime!(item.segment.is_packed));
        if comptime!(listed && is_packed) {
            let band = Walk::of_band(span, tiling);
            let list = select(has_list(item.segment, tiling), lists.start(item, tiling) + 1, 0usize);
            let steps = select(list > 0, lists.entries.load::<i32>(max(list, 1usize) - 1), band.steps);
            Walk { steps, first: band.first, first_full: 0i32, end_full: 0i32, list, is_packed, stride: 1i32 }
        } else if comptime!(listed) {
            let list = lists.start(item, tiling);
            let steps = lists.entries.load::<i32>(list);
            Walk { steps, first: 0i32, first_full: 0i32, end_full: 0i32, list: list + 1, is_packed, stride: 1i32 }
        } else {
            Walk::of_band(span, tiling)
        }
    }

    /// Some of the band's tiles. With no lists, a mask rule applies in all of them.
    fn share_of(band: Walk, site: &Site, skipped: i32, steps: i32, stride: i32) -> Walk {
        Walk {
            steps,
            first: band.first + skipped,
            first_full: band.first_full,
            end_full: if site.has_keep() { 0i32.runtime() } else { band.end_full },
            list: 0usize,
            is_packed: false,
            stride,
        }
    }

    /// One of `parts` equal runs of the band's tiles.
    pub fn part(span: Span, site: &Site, part: i32, parts: i32, #[comptime] tiling: Tiling) -> Walk {
        let band = Walk::of_band(span, tiling);
        let (each, spare) = (band.steps / parts, band.steps % parts);
        Walk::share_of(band, site, part * each + min(part, spare), each + select(part < spare, 1i32, 0i32), 1i32)
    }

    /// Every `turns`-th tile of the band, from number `turn` on.
    pub fn in_turn(span: Span, site: &Site, turn: i32, turns: i32, #[comptime] tiling: Tiling) -> Walk {
        let band = Walk::of_band(span, tiling);
        Walk::share_of(band, site, turn, (band.steps - turn + turns - 1) / turns, turns)
    }

    pub fn band_step(&self, index: i32) -> Step {
        let tile = self.first + index * self.stride;
        Step { tile, partial: tile < self.first_full || tile >= self.end_full }
    }

    pub fn step(&self, lists: &TileLists, index: i32) -> Step {
        let listed = lists.entries.is_bound();
        if comptime!(listed) {
            let is_unlisted = comptime!(self.is_packed) && self.list == 0;
            let listed = lists.entries.load::<i32>(select(is_unlisted, 0usize, self.list + index as usize));
            let entry = select(is_unlisted, (self.first + index) * 2 + 1, listed);
            Step { tile: entry >> 1, partial: entry & 1 != 0 }
        } else {
            self.band_step(index)
        }
    }
}
