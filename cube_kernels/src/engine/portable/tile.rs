//! The portable engine's loads and products.

use super::{
    dots::{Dots, RUN, zeros},
    plan::{PortablePlan, Shape},
};
use crate::{
    algorithm::load_e4m3,
    geometry::{Pages, RowRange},
    launch::{Real, View, real},
};
use cubecl::prelude::*;

/// An element of the row that lies `offset` past the first of `rows`, or zero if there is no such row. It has no branch,
/// so that many loads can be in flight. In an FP8 cache, `side` tells keys (0) from values.
#[cube]
fn element(view: &View, pages: &Pages, #[comptime] side: usize, rows: RowRange, offset: i32, channel: usize) -> Real {
    let (batch, row) = pages.locate(rows.batch, rows.row(offset));
    let is_fp8 = pages.is_fp8();
    if comptime!(is_fp8) {
        let scale = pages.scales.load(pages.scales.offset(batch, rows.head, row), side);
        select(
            rows.has(offset),
            load_e4m3(&view.buffer, view.offset(batch, rows.head, row), channel) * scale,
            real(0.0),
        )
    } else {
        masked_load(view, rows.has(offset) && pages.is_seen(rows, offset), view.offset(batch, rows.head, row), channel)
    }
}

#[cube]
fn masked_load(view: &View, exists: bool, offset: usize, channel: usize) -> Real {
    select(exists, view.load(select(exists, offset, 0usize), channel), real(0.0))
}

/// How many channels of `view` the part that starts at `first` has.
#[cube]
fn part_width(view: &View, first: usize, #[comptime] plan: PortablePlan) -> usize {
    min(max(view.channels, first) - first, plan.width)
}

/// One part of the channels of a unit's rows.
#[derive(CubeType)]
pub(super) struct RegisterTile {
    values: Array<Real>,
    #[cube(comptime)]
    plan: PortablePlan,
}

#[cube]
impl RegisterTile {
    pub fn zeros(#[comptime] plan: PortablePlan) -> RegisterTile {
        let mut values = Array::<Real>::new(comptime!(plan.rows * plan.width));
        for i in 0..comptime!(plan.rows * plan.width) {
            values[i] = real(0.0);
        }
        RegisterTile { values, plan }
    }

    /// The first part of some rows, which for most head sizes is the only one.
    pub fn first_part(view: &View, rows: RowRange, #[comptime] plan: PortablePlan) -> RegisterTile {
        let mut held = RegisterTile { values: Array::<Real>::new(comptime!(plan.rows * plan.width)), plan };
        held.load(view, rows, 0usize);
        held
    }

    fn load(&mut self, view: &View, rows: RowRange, first_channel: usize) {
        let plan = comptime!(self.plan);
        for channel in 0..part_width(view, first_channel, plan) {
            #[unroll]
            for r in 0..plan.rows {
                let offset = view.offset(rows.batch, rows.head, rows.row(comptime!(r as i32)));
                self.values[channel * plan.rows + r] =
                    masked_load(view, rows.has(comptime!(r as i32)), offset, first_channel + channel);
            }
        }
    }

    /// Writes the unit's row `r` times `factor`, as row `r` of `to`.
    pub fn store(&self, view: &View, to: RowRange, first_channel: usize, #[comptime] r: usize, factor: Real) {
        let offset = view.offset(to.batch, to.head, to.row(comptime!(r as i32)));
        for channel in 0..part_width(view, first_channel, self.plan) {
            view.store(offset, first_channel + channel, self.values[channel * self.plan.rows + r] * factor);
        }
    }
}

/// One part of the channels of a few columns, in shared memory. All units use it together.
#[derive(CubeType)]
pub(super) struct SharedTile {
    values: Shared<[Real]>,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl SharedTile {
    pub fn new(#[comptime] shape: Shape) -> SharedTile {
        SharedTile {
            values: Shared::<[Real]>::new_aligned_slice(comptime!(shape.plan.width * shape.plan.pitch()), 16usize),
            shape,
        }
    }

    fn fill(&mut self, view: &View, pages: &Pages, #[comptime] side: usize, columns: RowRange, first_channel: usize) {
        let plan = comptime!(self.shape.plan);
        // All units must be done with the last columns, and below, the new ones must be whole before any reads them.
        sync_cube();
        for channel in range_stepped(UNIT_POS as usize, part_width(view, first_channel, plan), plan.units) {
            #[unroll]
            for column in 0..plan.columns {
                self.values[channel * comptime!(plan.pitch()) + column] =
                    element(view, pages, side, columns, comptime!(column as i32), first_channel + channel);
            }
        }
        sync_cube();
    }

    /// The dot products of the unit's rows with some columns.
    pub fn products(
        &mut self,
        held: &mut RegisterTile,
        row_view: &View,
        rows: RowRange,
        column_view: &View,
        pages: &Pages,
        columns: RowRange,
    ) -> Array<Real> {
        let (plan, fragment) = (comptime!(self.shape.plan), comptime!(self.shape.fragment()));
        let mut dots = Dots::new(comptime!(fragment.len()));
        for part in range_stepped(0usize, row_view.channels, plan.width) {
            if row_view.channels > plan.width {
                held.load(row_view, rows, part);
            }
            self.fill(column_view, pages, 0usize, columns, part);
            let channels = part_width(row_view, part, plan);
            for run in range_stepped(0usize, channels, RUN) {
                let mut partial = zeros(comptime!(fragment.len()));
                for channel in run..min(run + RUN, channels) {
                    #[unroll]
                    for r in 0..plan.rows {
                        let own = held.values[channel * plan.rows + r];
                        #[unroll]
                        for c in 0..plan.columns {
                            let other = self.values[channel * comptime!(plan.pitch()) + c];
                            partial[comptime!(fragment.index(r, c))] += own * other;
                        }
                    }
                }
                dots.add(&partial);
            }
        }
        dots.totals
    }

    /// Multiplies each row of `sums` by its factor, and adds the columns with the row's `weights`.
    #[allow(clippy::too_many_arguments)]
    pub fn accumulate(
        &mut self,
        sums: &mut RegisterTile,
        factors: &Array<Real>,
        weights: &Array<Real>,
        view: &View,
        pages: &Pages,
        columns: RowRange,
        first_channel: usize,
    ) {
        let (plan, fragment) = (comptime!(self.shape.plan), comptime!(self.shape.fragment()));
        self.fill(view, pages, 1usize, columns, first_channel);
        for channel in 0..part_width(view, first_channel, plan) {
            #[unroll]
            for r in 0..plan.rows {
                // Summed apart from the long-running total, which would round each term away.
                let mut sum = real(0.0);
                #[unroll]
                for c in 0..plan.columns {
                    sum +=
                        weights[comptime!(fragment.index(r, c))] * self.values[channel * comptime!(plan.pitch()) + c];
                }
                let at = channel * plan.rows + r;
                sums.values[at] = sums.values[at] * factors[r] + sum;
            }
        }
    }
}
