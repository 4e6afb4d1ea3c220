//! The columns that the rows of a tile can see.

use super::{
    segment::Segment,
    tiling::{CELL, Tiling},
};
use crate::rule::Site;
use cubecl::prelude::*;

/// The rows of one tile, and what the band and the ends of the sequences let them see.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Bounds {
    /// Negative where a tile is padded in front.
    pub first_row: i32,
    /// Short of a whole tile where the sequence ends.
    pub end_row: i32,
    pub end_column: i32,
    /// Bounds on `column - row`.
    pub lowest: i32,
    pub highest: i32,
    /// How far before the first column the first tile of columns starts. Where columns are the queries
    /// of a pack, their tiles are counted from the start of the pack, as are the blocks of the dQ accumulator.
    pub lead: i32,
}

#[cube]
impl Bounds {
    pub fn new(segment: Segment, site: &Site, tile: i32, #[comptime] tiling: Tiling) -> Bounds {
        let mut first_row = tile * comptime!(tiling.rows as i32);
        if comptime!(tiling.pads_in_front()) {
            let cells = comptime!((tiling.rows / CELL) as u32);
            first_row -= ((cells - 1 - (segment.queries - 1) as u32 / comptime!(CELL as u32) % cells)
                * comptime!(CELL as u32)) as i32;
        }
        let whole = first_row + comptime!(tiling.rows as i32);
        if comptime!(tiling.transposed) {
            Bounds {
                first_row,
                end_row: min(whole, site.key_limit(segment.keys)),
                end_column: segment.queries,
                lowest: -segment.highest,
                highest: -segment.lowest,
                lead: (segment.first_query as u32 % comptime!(tiling.columns as u32)) as i32,
            }
        } else {
            Bounds::of_queries(segment, site, first_row, whole)
        }
    }

    /// Of those of the queries `first..end` that exist.
    pub fn of_queries(segment: Segment, site: &Site, first: i32, end: i32) -> Bounds {
        Bounds {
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
