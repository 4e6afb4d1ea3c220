//! Filling a block list with the tiles that a cube's units have classified side by side.

use crate::schedule::{BlockLists, KEEPS, Step};
use cubecl::prelude::*;

/// Adds each unit's `step` to the list at `start`, in the order of the units, if its `class` keeps anything. The list
/// has `count` entries, and this gives the new count. All units call it together.
#[cube]
pub(super) fn append_kept(
    lists: &BlockLists,
    start: usize,
    count: u32,
    step: Step,
    class: u32,
    #[comptime] units: usize,
) -> u32 {
    let mut listed = Shared::<[u32]>::new_slice(units);
    listed[UNIT_POS as usize] = class & KEEPS;
    sync_cube();
    let mut ahead = count;
    let mut all = count;
    #[unroll]
    for unit in 0..units {
        all += listed[unit];
        ahead += select(unit < UNIT_POS as usize, listed[unit], 0u32);
    }
    if class & KEEPS != 0 {
        lists.entries.store::<i32>(start + 1 + ahead as usize, step.entry(class));
    }
    sync_cube();
    all
}

/// Stores the `count` of the list at `start`.
#[cube]
pub(super) fn close_list(lists: &BlockLists, start: usize, count: u32) {
    if UNIT_POS == 0 {
        lists.entries.store::<u32>(start, count);
    }
}
