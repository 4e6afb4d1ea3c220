//! The steps of one row of tiles.

use super::{CELL, Tiling};
use crate::{algorithm::Task, launch::Buffer, rule::Site};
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
}

#[cube]
impl Span {
    pub fn new(task: &Task, site: &Site, tile: i32, #[comptime] tiling: Tiling) -> Span {
        let keys = site.key_limit(task.keys);
        let mut first_row = tile * comptime!(tiling.rows as i32);
        if comptime!(tiling.pads_in_front()) {
            let cells = comptime!((tiling.rows / CELL) as u32);
            first_row -= ((cells - 1 - (task.queries - 1) as u32 / comptime!(CELL as u32) % cells)
                * comptime!(CELL as u32)) as i32;
        }
        let whole = first_row + comptime!(tiling.rows as i32);
        if comptime!(tiling.transposed) {
            Span {
                first_row,
                end_row: min(whole, keys),
                end_column: task.queries,
                lowest: -task.highest,
                highest: -task.lowest,
            }
        } else {
            Span {
                first_row,
                end_row: min(whole, task.queries),
                end_column: keys,
                lowest: task.lowest,
                highest: task.highest,
            }
        }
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
    pub fn start(&self, batch: i32, head: i32, tile: i32) -> usize {
        batch as usize * self.batch_stride + head as usize * self.head_stride + tile as usize * self.row_stride
    }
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
    list: usize,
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
        let first = tile_of(first_column, tiling);
        // Missing queries are never stored, but missing keys would add to the gradient of q.
        let ragged = comptime!(tiling.transposed) && span.end_row - span.first_row < comptime!(tiling.rows as i32);
        Walk {
            steps: select(any, tile_of(end_column + round_up, tiling) - first, 0i32),
            first,
            first_full: tile_of(last_row + span.lowest + round_up, tiling),
            end_full: select(ragged, 0i32, tile_of(min(span.first_row + span.highest + 1, span.end_column), tiling)),
            list: 0usize,
        }
    }

    pub fn new(span: Span, lists: &TileLists, batch: i32, head: i32, tile: i32, #[comptime] tiling: Tiling) -> Walk {
        let listed = lists.entries.is_bound();
        if comptime!(listed) {
            let list = lists.start(batch, head, tile);
            Walk { steps: lists.entries.load::<i32>(list), first: 0i32, first_full: 0i32, end_full: 0i32, list }
        } else {
            Walk::of_band(span, tiling)
        }
    }

    pub fn band_step(&self, index: i32) -> Step {
        let tile = self.first + index;
        Step { tile, partial: tile < self.first_full || tile >= self.end_full }
    }

    pub fn step(&self, lists: &TileLists, index: i32) -> Step {
        let listed = lists.entries.is_bound();
        if comptime!(listed) {
            let entry = lists.entries.load::<i32>(self.list + 1 + index as usize);
            Step { tile: entry >> 1, partial: entry & 1 != 0 }
        } else {
            self.band_step(index)
        }
    }
}
