//! Prefix sums and maxima over the units of one cube, each of which takes a range of a list.

use crate::launch::{Launcher, Spec};
use cubecl::prelude::*;

/// Where sums stop growing. Two of these add up within `i32`.
const SATURATED: i32 = (1 << 30) - 1;

impl Launcher<'_> {
    /// A launch of one cube, for a kernel that scans.
    pub(super) fn scanning(&self, name: &'static str) -> Spec {
        Spec { name, units: self.hardware.units_per_cube(256), cubes: 1 }
    }
}

/// How values that are not negative are combined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reduction {
    Sum,
    Max,
}

#[cube]
pub(super) fn reduce(a: i32, b: i32, #[comptime] how: Reduction) -> i32 {
    if comptime!(how == Reduction::Sum) { min(a + b, SATURATED) } else { max(a, b) }
}

/// This unit's range of a list of `len`: its first index, and one past its last.
#[cube]
pub(super) fn own_range(len: i32, #[comptime] units: usize) -> (i32, i32) {
    let each = (len + comptime!(units as i32 - 1)) / comptime!(units as i32);
    let first = min(UNIT_POS as i32 * each, len);
    (first, min(first + each, len))
}

/// The reduction over the units before this one, and that over all, for their [ranges](own_range) of a list of `len`. All
/// units call it together.
#[cube]
pub(super) fn scan(value: i32, len: i32, #[comptime] how: Reduction, #[comptime] units: usize) -> (i32, i32) {
    // Each level is a wait, and the units past these have no range.
    let (unit, busy) = (UNIT_POS as usize, min(max(len, 1i32) as usize, units));
    let mut totals = Shared::<[i32]>::new_slice(units);
    totals[unit] = value;
    sync_cube();
    let mut reach = 1usize;
    while reach < busy {
        let earlier = select(unit >= reach, totals[max(unit, reach) - reach], 0i32);
        sync_cube();
        totals[unit] = reduce(totals[unit], earlier, how);
        sync_cube();
        reach *= 2;
    }
    let before = select(unit > 0, totals[max(min(unit, busy), 1usize) - 1], 0i32);
    let all = totals[busy - 1];
    sync_cube();
    (before, all)
}
