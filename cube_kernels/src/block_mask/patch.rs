//! What a mask rule does in one cell: by its bounds if they tell, and else pair by pair.

use crate::{
    algorithm::{Round, rounds_for},
    geometry::{CELL, Segment},
    rule::{Site, Use, keep_bounds},
    schedule::{HIDES, KEEPS},
    tile::Fragment,
};
use cubecl::prelude::*;

/// A unit evaluates a square of this side at a time, sharing its loads along rows and columns.
pub(super) const PATCH: usize = 8;
pub(super) const PATCHES: usize = (CELL / PATCH).pow(2);
/// The class of what the bounds leave open.
pub(super) const UNKNOWN: u32 = KEEPS | HIDES;

/// The class of so many `queries` and `keys` from `first` on, as far as the band and the rule's bounds tell. It is zero
/// outside the band.
#[cube]
pub(super) fn bounded_class(segment: Segment, site: &Site, first: (i32, i32), queries: i32, keys: i32) -> u32 {
    let (query, key) = first;
    let is_in_band = key + keys - 1 - query >= segment.lowest && key - query - queries < segment.highest;
    let mut class = 0u32;
    if is_in_band && key < site.key_limit(segment.keys) {
        let bounds = keep_bounds(&site.at(query, false).at(key, true), queries, keys);
        class = select(bounds.high == 1, KEEPS, 0u32) | select(bounds.low == 0, HIDES, 0u32);
    }
    class
}

/// A bit for each pair of a patch, and a byte for each of its rows.
#[derive(CubeType)]
pub(super) struct Patch {
    /// Set where the rule keeps a pair.
    pub kept: Array<u32>,
    /// Of the pairs that exist and lie in the band.
    pub class: u32,
}

/// A bit for each column of a patch that lies before `end`.
#[cube]
fn columns_before(end: i32) -> u32 {
    (1u32 << min(max(end, 0i32), comptime!(PATCH as i32)) as u32) - 1
}

#[cube]
impl Patch {
    /// Patch number `number` of the cell that starts at `first`.
    pub fn new(segment: Segment, site: &Site, first: (i32, i32), number: u32) -> Patch {
        let (fragment, side) = (comptime!(Fragment::dense(PATCH, PATCH, false)), comptime!(PATCH as u32));
        let (query, key) = (first.0 + (number / side * side) as i32, first.1 + (number % side * side) as i32);
        let here = site.at(query, false).at(key, true);
        let rounds = rounds_for(&here, comptime!(Use::Keep), fragment);
        let mut kept = Array::<u32>::new(2usize);
        kept[0usize] = 0u32;
        kept[1usize] = 0u32;
        if comptime!(rounds.is_loop()) {
            for number in 0..here.unknown(comptime!(rounds.count())) {
                let round = Round::new(&here, (query, key), number, rounds);
                set_kept(&mut kept, &round.site, round.row * side + round.column, rounds.each);
            }
        } else {
            set_kept(&mut kept, &here, 0u32, fragment);
        }

        let keys = site.key_limit(segment.keys);
        let mut class = 0u32;
        #[unroll]
        for row in 0..PATCH {
            let (own, bits) =
                (query + comptime!(row as i32), kept[comptime!(row / 4)] >> comptime!(row as u32 % 4 * 8));
            let start = own + segment.lowest - key;
            let end = select(own < segment.queries, min(own + segment.highest + 1, keys) - key, start);
            let counted = columns_before(end) & (columns_before(start) ^ u32::MAX);
            class |= select(counted & bits != 0, KEEPS, 0u32) | select(counted & (bits ^ u32::MAX) != 0, HIDES, 0u32);
        }
        Patch { kept, class }
    }
}

/// Evaluates the rows and columns of `block` from `site` on, whose first has bit number `first`.
#[cube]
fn set_kept(kept: &mut Array<u32>, site: &Site, first: u32, #[comptime] block: Fragment) {
    #[unroll]
    for row in 0..block.rows {
        #[unroll]
        for column in 0..block.columns {
            let number = first + comptime!((row * PATCH + column) as u32);
            let bit = select(site.keep(comptime!((row as i32, column as i32))), 1u32 << (number % 32), 0u32);
            kept[0usize] |= select(number < 32, bit, 0u32);
            kept[1usize] |= select(number < 32, 0u32, bit);
        }
    }
}

/// This unit's share of the class of the cell that starts at `first`, pair by pair.
#[cube]
pub(super) fn evaluated_class(segment: Segment, site: &Site, first: (i32, i32), #[comptime] units: usize) -> u32 {
    let mut class = 0u32;
    for number in range_stepped(UNIT_POS, comptime!(PATCHES as u32), comptime!(units as u32)) {
        class |= Patch::new(segment, site, first, number).class;
    }
    class
}

/// The union of all units' `shares`. They call it together.
#[cube]
pub(super) fn union(share: u32, #[comptime] units: usize) -> u32 {
    let mut shares = Shared::<[u32]>::new_slice(units);
    shares[UNIT_POS as usize] = share;
    sync_cube();
    let mut all = 0u32;
    #[unroll]
    for unit in 0..units {
        all |= shares[unit];
    }
    sync_cube();
    all
}
