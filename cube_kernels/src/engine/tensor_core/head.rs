//! What a unit of a backward kernel holds while it walks one query head.

use super::{
    lanes::{self, Warp},
    ptx::{self, Registers},
};
use crate::{
    algorithm::{CaptureGradients, Layout, Rows, Run, Segment, Statistics, Task},
    blocks::Span,
    launch::Real,
    rule::Site,
};
use cubecl::prelude::*;

/// The registers through which statistics are read. A kernel declares them.
pub fn statistic_pair() -> Registers {
    Registers::new("statistic", 2)
}

/// Clears the deltas of other sequences' queries in a `block` of statistics, since a weight of zero does
/// not cancel a NaN there. `unit` counts `queries` units or more, which must meet before they read it.
#[cube]
pub fn scrub_deltas(block: u32, columns: Run, unit: u32, #[comptime] queries: usize) {
    let is_foreign = unit < comptime!(queries as u32) && !columns.has(unit as i32);
    ptx::clear_shared_if(is_foreign, block + (comptime!(2 * queries as u32) + unit) * 4, 1usize);
}

#[derive(CubeType)]
pub struct Head {
    pub rows: Rows,
    pub captures: CaptureGradients,
    site: Site,
    /// If rows are queries, their maxima, log-sums and deltas.
    own: Sequence<Sequence<Real>>,
}

#[cube]
impl Head {
    /// `row` is the unit's first.
    pub fn new(
        task: &Task,
        statistics: &Statistics,
        segment: Segment,
        head: i32,
        span: Span,
        row: i32,
        #[comptime] layout: Layout,
    ) -> Head {
        let site = task.site::<Warp>(segment, head);
        let mut own = Sequence::<Sequence<Real>>::new();
        if comptime!(!layout.transposed) {
            let (saved, deltas) = statistics.load(task, segment, head, row, layout);
            own.push(saved.max);
            own.push(saved.log_sum);
            own.push(deltas);
        }
        let rows = Rows::new::<Warp>(task, &site, span, row, layout);
        Head { rows, captures: CaptureGradients::new(&site, true), site, own }
    }

    /// Statistic `which` of each of the unit's queries. If they are columns, they are in a `block` of
    /// `queries` in shared memory, of which the unit's warp has those from number `first` on.
    pub fn statistic(
        &self,
        block: u32,
        #[comptime] which: usize,
        #[comptime] queries: usize,
        first: u32,
    ) -> Sequence<Real> {
        let (layout, pair) = (comptime!(self.rows.layout), comptime!(statistic_pair()));
        let mut values = Sequence::<Real>::new();
        if comptime!(layout.transposed) {
            let own = block + (first + lanes::first_column() as u32) * 4;
            #[unroll]
            for octet in 0..comptime!(layout.columns / 2) {
                ptx::load_shared_pair(pair, own + comptime!(((which * queries + octet * 8) * 4) as u32));
                values.push(ptx::get::<Real>(pair, 0usize));
                values.push(ptx::get::<Real>(pair, 1usize));
            }
        } else {
            #[unroll]
            for r in 0..layout.rows {
                values.push(self.own[which][r]);
            }
        }
        values
    }

    pub fn close(&self) {
        self.captures.flush::<Warp>(&self.site);
    }
}
