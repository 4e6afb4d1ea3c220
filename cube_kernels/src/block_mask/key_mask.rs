//! Classifying tiles straight from a mask of the keys alone, such as padding. It is the same for every query, so one row
//! of it tells all, and no launch has to classify cells.

use super::patch::{PATCH, Patch};
use crate::{
    geometry::{Bounds, Segment, Tiling},
    rule::Site,
    schedule::{EVALUATES, HIDES, Steps},
};
use cubecl::prelude::*;

/// The class of this unit's tile, which is step `first + UNIT_POS` of the `band`, or zero if there is no such step. All
/// units call it together, and pass a barrier before they call it again.
///
/// Keys that lie outside the band can only make a tile seem to keep or to hide more, and either is safe.
#[cube]
pub(super) fn class_by_keys(
    segment: Segment,
    site: &Site,
    bounds: Bounds,
    band: Steps,
    first: i32,
    #[comptime] config: (Tiling, usize),
) -> u32 {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let patches = comptime!(tiling.orient(tiling.rows, tiling.columns).1.div_ceil(PATCH));
    let steps = min(band.count - first, comptime!(units as i32)) as usize;
    // Where rows are keys, all steps have the same.
    let tiles = if comptime!(tiling.transposed) { 1usize.runtime() } else { steps };
    let mut found = Shared::<[u32]>::new_slice(comptime!(units * patches));
    for number in range_stepped(UNIT_POS as usize, tiles * patches, units) {
        let first_key = if comptime!(tiling.transposed) {
            bounds.first_row
        } else {
            bounds.first_column(band.in_band(first + (number / patches) as i32).tile, tiling)
        };
        let key = first_key + (number % patches * PATCH) as i32;
        found[number] = Patch::new(segment.without_band(), site, (0i32, key), 0u32).class;
    }
    sync_cube();
    let own = min(UNIT_POS as usize, tiles - 1) * patches;
    let mut class = 0u32;
    #[unroll]
    for patch in 0..patches {
        class |= found[own + patch];
    }
    select((UNIT_POS as usize) < steps, class | select(class & HIDES != 0, EVALUATES, 0u32), 0u32)
}
